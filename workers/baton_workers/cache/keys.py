"""Names for cached content. A block's key is the hash of the salt and of every token up to the block's end."""

import hashlib

import numpy as np
from numpy.typing import NDArray

KEY_CHARACTERS = 32  # 128 bits: a collision, which would serve another prompt's pages, is out of reach


def _hash(salt: str, tokens: NDArray[np.int32]) -> "hashlib._Hash":
    state = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    state.update(np.ascontiguousarray(tokens).data)
    return state


def digest(salt: str, tokens: NDArray[np.int32]) -> str:
    return _hash(salt, tokens).hexdigest()[:KEY_CHARACTERS]


def block_keys(salt: str, tokens: NDArray[np.int32], block_tokens: int, first: int = 0) -> list[str]:
    """The keys of the full blocks of `tokens`, from block `first` on."""
    state = _hash(salt, tokens[: first * block_tokens])
    keys = []
    for block in range(first, len(tokens) // block_tokens):
        state.update(tokens[block * block_tokens : (block + 1) * block_tokens].tobytes())
        keys.append(state.hexdigest()[:KEY_CHARACTERS])
    return keys
