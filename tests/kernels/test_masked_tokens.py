"""Which tokens of a step V4's masked attention takes. No GPU is needed."""

import pytest
import torch

from baton_kernels.batch import Batch

masked = pytest.importorskip("baton_kernels.attention.compressed.masked")


def test_only_whole_query_tiles_of_consecutive_tokens_are_taken():
    tiles = {  # of (sequence, position) pairs
        ((0, 0), (0, 1)): True,
        ((1, 2), (1, 4)): False,
        ((1, 5), (2, 6)): False,
        ((2, -1), (2, 0)): False,
        ((2, 7), (2, 8)): True,
        ((2, 8), (2, 9)): False,  # It reaches `max_position`.
        ((0, 2),): False,
    }
    sequences, positions = torch.tensor([token for tile in tiles for token in tile], dtype=torch.int32).T.contiguous()
    is_taken = masked.taken_tokens(Batch(positions, sequences, 64), tile_tokens=2, max_position=9)
    assert is_taken.tolist() == [expected for tile, expected in tiles.items() for _ in tile]
