"""Block keys for prefix caching. A block's key hashes the cache salt and every token that the block's KV depends on."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton_workers.cache.pools import Pool, block_tokens

KEY_CHARACTERS = 32  # 128 bits: a collision, which would serve another prompt's pages, is infeasible


class PrefixHash:
    """The running hash of a sequence's tokens, with which each longer prefix costs only its new tokens."""

    def __init__(self, salt: str) -> None:
        self._state = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
        self._num_hashed = 0

    def keys_of(self, tokens: NDArray[np.int32], ends: Iterable[int]) -> list[str]:
        """The key of `tokens[:end]` for each of `ends`. Each prefix must extend the one before, across calls too."""
        state, view, keys = self._state, tokens.data, []
        for end in ends:
            state.update(view[self._num_hashed : end])
            self._num_hashed = end
            keys.append(state.hexdigest()[:KEY_CHARACTERS])
        return keys


def hash_prompt(salt: str, tokens: NDArray[np.int32]) -> str:
    return PrefixHash(salt).keys_of(tokens, [len(tokens)])[0]


class BlockHasher(Struct, frozen=True):
    """Splits a sequence into blocks, the unit of prefix caching, and computes their keys."""

    tokens: int  # the block size
    lookahead: int = 0  # how many tokens after a block its KV depends on, as an MTP layer's does

    @classmethod
    def of(cls, pools: Sequence[Pool]) -> "BlockHasher":
        return cls(block_tokens(pools), max(pool.lookahead for pool in pools))

    def keys(self, salt: str, tokens: NDArray[np.int32], end: int, first: int = 0) -> list[str]:
        """The keys of the full blocks before position `end`, from block `first` on. `tokens` includes the lookahead."""
        return self.next_keys(PrefixHash(salt), tokens, end, first)

    def next_keys(self, prefix: PrefixHash, tokens: NDArray[np.int32], end: int, first: int) -> list[str]:
        """Like `keys`, but continues from `prefix`, which must not have gone past block `first`."""
        first_end = (first + 1) * self.tokens + self.lookahead
        return prefix.keys_of(tokens, range(first_end, end + self.lookahead + 1, self.tokens))
