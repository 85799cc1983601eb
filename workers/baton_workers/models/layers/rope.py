"""The table of rotary angles, with the long-context scalings that checkpoints ask for."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class RopeSpec:
    kind: str  # "default", "linear", "yarn" or "llama3"
    dim: int
    theta: float
    interleaved: bool
    factor: float = 1.0
    trained_positions: int = 0
    # Pairs that turn fewer than `slow` times over the trained positions are stretched, and those above `fast` are not.
    slow: float = 0.0
    fast: float = 0.0
    truncate: bool = True
    attention_factor: float = 0.0  # this and the next two are 0 when the config has none
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


def cos_sin(rope: RopeSpec, positions: int) -> torch.Tensor:
    """float32 [positions, dim]. The angles are rounded to float32, as they were in training."""
    speeds = 1 / rope.theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    stretch = _stretch(rope, speeds)
    speeds = speeds / rope.factor * stretch + speeds * (1 - stretch)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), speeds).double()
    return (torch.cat((angles.cos(), angles.sin()), 1) * _amplitude(rope)).float()


def softmax_gain(rope: RopeSpec) -> float:
    """What an MLA model multiplies its softmax scale by, to make up for the stretch."""
    return _mscale(rope, rope.mscale_all_dim) ** 2


def _stretch(rope: RopeSpec, speeds: torch.Tensor) -> torch.Tensor:
    """For each pair, from 0 (it keeps its speed) to 1 (it is slowed by the whole factor)."""
    if rope.kind == "llama3":
        turns = rope.trained_positions * speeds / math.tau
        return ((rope.fast - turns) / (rope.fast - rope.slow)).clamp(0, 1)
    if rope.kind == "yarn":
        first, last = (
            rope.dim / 2 * math.log(rope.trained_positions / (turns * math.tau), rope.theta)
            for turns in (rope.fast, rope.slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.dim - 1)
        return ((torch.arange(len(speeds)) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.full_like(speeds, rope.kind == "linear")


def _amplitude(rope: RopeSpec) -> float:
    if rope.kind != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _mscale(rope, rope.mscale) / _mscale(rope, rope.mscale_all_dim)
    return _mscale(rope, 1.0)


def _mscale(rope: RopeSpec, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))
