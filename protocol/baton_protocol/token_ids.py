"""A prompt's token ids in bulk: as a client's JSON array, and as padded standard base64 of little-endian int32."""

import re

import msgspec
import numpy as np
import pybase64
from numpy.typing import ArrayLike, NDArray

from baton_protocol.errors import ApiError

FIELD = "prompt_token_ids_b64"
WIRE_TYPE = np.dtype("<i4")

_WHITESPACE = b" \t\r\n"
_LONG_ARRAY = re.compile(rb'"prompt"\s*+:\s*+(?=\[[\d,\s]{2048})')  # a shorter one is parsed as quickly with the body
_PLACEHOLDER = b"[2147483647]"
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_WORD_BYTES = 8


def split_prompt_array(raw: bytes) -> tuple[NDArray[np.int32] | None, bytes]:
    """Take a long prompt of token ids out of a completion request, so that its ids never become Python objects.

    Returns the ids, and the body with a prompt of one token. For any other body, including an invalid one, it returns
    None and the body.
    """
    if not (key := _LONG_ARRAY.search(raw)) or (end := raw.find(b"]", key.end())) < 0:
        return None, raw
    rest = raw[: key.end()] + _PLACEHOLDER + raw[end + 1 :]
    try:  # The key that was found may be a nested one, or a later "prompt" may override it.
        is_prompt = rest.count(_PLACEHOLDER) == 1 and bytes(_RAW_FIELDS.decode(rest)["prompt"]) == _PLACEHOLDER
    except (msgspec.DecodeError, ValueError, KeyError, RecursionError):
        return None, raw
    ids = _parse_array(raw[key.end() : end + 1]) if is_prompt else None
    return (None, raw) if ids is None else (ids, rest)


def _is_digit(text: bytes) -> NDArray[np.bool_]:
    return np.frombuffer(text, np.uint8) - ord("0") < 10  # the subtraction wraps around


def _parse_array(array: bytes) -> NDArray[np.int32] | None:
    """Parse a JSON array of whole numbers of up to eight digits, or return None if `array` is anything else."""
    is_digit = _is_digit(array)
    count = np.count_nonzero(is_digit[1:] > is_digit[:-1])
    if any(space in array for space in _WHITESPACE):
        array = array.translate(None, _WHITESPACE)
        is_digit = _is_digit(array)
    commas = np.count_nonzero(np.frombuffer(array, np.uint8) == ord(","))
    if count != commas + 1 or len(array) != np.count_nonzero(is_digit) + commas + len("[]"):
        return None
    delimiters = np.flatnonzero(~is_digit)
    digits = np.diff(delimiters) - 1
    if not 1 <= digits.min() <= digits.max() <= _WORD_BYTES:
        return None
    # Each number is read as one little-endian word, whose digits are then merged in pairs, three times over.
    words = np.ndarray(len(array), "<u8", array + bytes(_WORD_BYTES), offset=1, strides=1)[delimiters[:-1]]
    if np.any((words.astype(np.uint8) == ord("0")) & (digits > 1)):  # JSON allows no leading zero
        return None
    words <<= (8 * (_WORD_BYTES - digits)).view(np.uint64)
    for width, mask in (1, 0x0F0F0F0F0F0F0F0F), (2, 0x00FF00FF00FF00FF), (4, 0x0000FFFF0000FFFF):
        words &= mask
        words *= (10**width << 8 * width) + 1
        words >>= 8 * width
    return words.astype(np.int32)


def encode_ids(ids: ArrayLike) -> str:
    return pybase64.b64encode_as_string(np.asarray(ids, dtype=WIRE_TYPE).tobytes())


def decode_ids(text: str) -> NDArray[np.int32]:
    try:
        data = pybase64.b64decode_as_bytearray(text, validate=True)
    except ValueError:
        raise ApiError(400, f"{FIELD} is not padded standard base64", param=FIELD) from None
    if len(data) % WIRE_TYPE.itemsize:
        raise ApiError(400, f"{FIELD} has {len(data)} bytes, which is not a whole number of int32", param=FIELD)
    return np.frombuffer(data, dtype=WIRE_TYPE).astype(np.int32, copy=False)


def checked_ids(ids: ArrayLike, vocab_size: int, param: str) -> NDArray[np.int32]:
    """Return the ids as an array. Raises a 400 that names the first id outside the vocabulary."""
    array = np.asarray(ids)
    if array.size and not 0 <= array.min() <= array.max() < vocab_size:
        invalid = array[(array < 0) | (array >= vocab_size)][0]
        raise ApiError(400, f"{param} has token id {invalid}, outside the vocabulary of {vocab_size}", param=param)
    return array.astype(np.int32, copy=False)
