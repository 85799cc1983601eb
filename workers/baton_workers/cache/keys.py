"""Names for cached content. A page's key is the hash of the salt and of every token up to the page's end."""

import hashlib

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 64
KEY_CHARACTERS = 32  # 128 bits: a collision, which would serve another prompt's pages, is out of reach


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _hash(salt: str, tokens: NDArray[np.int32]) -> "hashlib._Hash":
    state = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    state.update(np.ascontiguousarray(tokens).data)
    return state


def digest(salt: str, tokens: NDArray[np.int32]) -> str:
    return _hash(salt, tokens).hexdigest()[:KEY_CHARACTERS]


def page_keys(salt: str, tokens: NDArray[np.int32], first: int = 0) -> list[str]:
    """The keys of the full pages of `tokens`, from page `first` on."""
    state = _hash(salt, tokens[: first * PAGE_TOKENS])
    keys = []
    for start in range(first * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        state.update(tokens[start : start + PAGE_TOKENS].tobytes())
        keys.append(state.hexdigest()[:KEY_CHARACTERS])
    return keys
