"""From logits to tokens and log-probabilities, on the device."""

import numpy as np
import torch

from baton_workers.engine.interface import Logprob
from baton_workers.engine.step import Chunk, Shaping
from baton_workers.runner.copies import upload


def draw_arrays(chunks: list[Chunk]) -> list[np.ndarray]:
    """The fields of a `Draw` for chunks that end in one."""
    temperature, top_k, top_p, min_p, seed, _ = zip(*(chunk.choose for chunk in chunks if chunk.choose), strict=True)
    position = [chunk.start + len(chunk.tokens) for chunk in chunks]
    kinds = (np.float32, np.int32, np.float32, np.float32, np.int64, np.int32)
    return list(map(np.array, (temperature, top_k, top_p, min_p, seed, position), kinds))


def shape(logits: torch.Tensor, shapings: dict[int, Shaping]) -> None:
    """Apply each row's penalties, biases and mask in place, with a few launches however many rows there are."""
    device, vocabulary, flat = logits.device, logits.shape[1], logits.view(-1)

    def places(tokens: dict[int, list[int]]) -> np.ndarray:
        return np.concatenate([np.array(ids, np.int64) + row * vocabulary for row, ids in tokens.items()])

    if repeated := {row: shaping.repeated for row, shaping in shapings.items() if shaping.repeated}:
        penalties = np.repeat([shapings[row].repetition_penalty for row in repeated], list(map(len, repeated.values())))
        index, penalty = upload(device, places(repeated), penalties.astype(np.float32))
        flat[index] = torch.where(flat[index] > 0, flat[index] / penalty, flat[index] * penalty)
    if biased := {row: shaping.biased for row, shaping in shapings.items() if shaping.biased}:
        biases = np.concatenate([shapings[row].biases for row in biased], dtype=np.float32)
        flat.index_add_(0, *upload(device, places(biased), biases))
    if masks := {row: shaping.mask for row, shaping in shapings.items() if shaping.mask is not None}:
        width = -(-vocabulary // 8)
        joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
        rows, bits = upload(device, np.array(list(masks), np.int64), np.frombuffer(joined, np.uint8))
        allowed = (bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
        logits[rows] = logits[rows].masked_fill(allowed.view(len(masks), -1)[:, :vocabulary] == 0, -torch.inf)


def score(logprobs: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> list[torch.Tensor]:
    """The three tensors that `read_scores` takes, as lists."""
    best = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return [logprobs.gather(1, tokens.long()[:, None])[:, 0], best.indices, best.values]


def read_scores(own: list[float], ids: list[list[int]], values: list[list[float]]) -> list[Logprob]:
    return [Logprob(value, list(zip(*top, strict=True))) for value, *top in zip(own, ids, values, strict=True)]
