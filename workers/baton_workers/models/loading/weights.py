"""Where a rank's tensors come from: a checkpoint's shards, or a seeded generator."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from baton_kernels.dense.interface import WEIGHT_BLOCK, Weight
from baton_runtime.errors import StartupError
from baton_workers.models.interface import Placement
from baton_workers.models.loading.checkpoint import weight_files
from baton_workers.models.loading.manifest import EMBEDDING, HEAD, Entry, blocks

FP8 = torch.float8_e4m3fn
SCALE_SUFFIX = "_scale_inv"
DUMMY_PIECE = 1 << 24  # values drawn at one time
DUMMY_FP8_SPREAD = 32.0  # far from both ends of e4m3's range


def pad_to_blocks(weight: Weight, dim: int) -> Weight:
    """Complete the last fp8 block along `dim` with zeros, so that another matrix can follow it."""
    missing = -weight.values.shape[dim] % WEIGHT_BLOCK
    if weight.scales is None or not missing:
        return weight
    padding = (0, 0, 0, missing) if dim == 0 else (0, missing)
    return Weight(torch.nn.functional.pad(weight.values.view(torch.uint8), padding).view(FP8), weight.scales)


def join_rows(weights: Sequence[Weight]) -> Weight:
    """One matrix from several that are all fp8, in whole blocks but for the last, or all not."""
    scales = [weight.scales for weight in weights if weight.scales is not None]
    return Weight(torch.cat([weight.values for weight in weights]), torch.cat(scales) if scales else None)


class Weights(ABC):
    """Hands out the rank's part of each tensor in the manifest, on the device."""

    def __init__(self, entries: dict[str, Entry], fp8: bool, placement: Placement) -> None:
        self.entries, self.fp8, self.device, self.dtype = entries, fp8, placement.device, placement.dtype
        self.on_read: Callable[[int], Any] = lambda values: None

    def matrix(self, name: str) -> Weight:
        entry = self.entries[name]
        self.on_read(entry.held_values)
        return self._read(name, entry, torch.float32 if entry.held_as == "float32" else self.dtype)

    def tensor(self, name: str) -> torch.Tensor:
        return self.matrix(name).values

    @abstractmethod
    def _read(self, name: str, entry: Entry, dtype: torch.dtype) -> Weight: ...


class DummyWeights(Weights):
    """Matrices keep their input's variance, so activations stay sane. Unbiased routers use the experts evenly."""

    def _read(self, name: str, entry: Entry, dtype: torch.dtype) -> Weight:
        shape = entry.held_shape
        if len(shape) == 1:
            return Weight(torch.full(shape, name.endswith("weight"), dtype=dtype, device=self.device))
        spread = 1.0 if name == EMBEDDING else entry.shape[1] ** -0.5
        scales = None
        if self.fp8 and entry.held_as == "matrix":
            scales = torch.full(tuple(map(blocks, shape)), spread / DUMMY_FP8_SPREAD, device=self.device)
            spread, dtype = DUMMY_FP8_SPREAD, FP8
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{name} {entry.ranges}".encode()))
        values = torch.empty(shape, dtype=dtype, device=self.device)
        for piece in values.view(-1).split(DUMMY_PIECE):
            piece.copy_(torch.empty(piece.shape, device=self.device).normal_(0, spread, generator=generator))
        return Weight(values, scales)


class CheckpointWeights(Weights):
    """Checks every name and shape before it reads the first value. Names that start with one of `skipped` are left."""

    def __init__(
        self, folder: Path, skipped: tuple[str, ...], entries: dict[str, Entry], fp8: bool, placement: Placement
    ) -> None:
        super().__init__(entries, fp8, placement)
        self.stored: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                reason = error if path.exists() else "there is no such file"
                raise StartupError(f"cannot read the weights in {path}: {reason}") from error
            self.stored.update((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
        if faults := self._faults(skipped):
            more = f" (and {len(faults) - 1} more faults)" if len(faults) > 1 else ""
            raise StartupError(f"the checkpoint in {folder} does not match its config: {faults[0]}{more}")

    def _faults(self, skipped: tuple[str, ...]) -> list[str]:
        faults = []
        shapes = {name: entry.shape for name, entry in self.entries.items()}
        quantised: dict[str, bool] = {}  # by MLP, whose matrices are joined and stacked
        for name, entry in self.entries.items():
            if name not in self.stored:
                continue
            dtype = self.stored[name].get_dtype()
            fp8 = dtype == "F8_E4M3" and len(entry.shape) == 2
            if fp8:
                shapes[name + SCALE_SUFFIX] = tuple(map(blocks, entry.shape))
            if fp8 and not self.fp8:
                faults.append(f"{name} is fp8, but there is no quantization_config")
            elif not fp8 and dtype not in ("BF16", "F16", "F32"):
                faults.append(f"{name} has the unsupported type {dtype}")
            mlp = re.match(r".*\.mlp\.(experts\.|shared_experts\.|(?=\w+_proj))", name)
            if mlp and quantised.setdefault(mlp[0], fp8) != fp8:
                faults.append(f"{name} is not quantised like the matrices beside it")
        for name, shape in shapes.items():
            if name not in self.stored:
                faults.append(f"{name} is missing")
            elif (found := tuple(self.stored[name].get_shape())) != shape:
                faults.append(f"{name} has shape {list(found)}, not {list(shape)}")
        for name in self.stored:
            # A tied head and RoPE's frequencies are copies of what we have already.
            if not (name in shapes or name == HEAD or name.startswith(skipped) or name.endswith("rotary_emb.inv_freq")):
                faults.append(f"{name} is unexpected")
        return faults

    def _read(self, name: str, entry: Entry, dtype: torch.dtype) -> Weight:
        values = self._slice(name, entry.dim, entry.ranges)
        if values.dtype != FP8:
            return Weight(values.to(dtype))
        if entry.held_as == "matrix":
            parts = [range(part.start // WEIGHT_BLOCK, blocks(part.stop)) for part in entry.ranges]
            return Weight(values, self._slice(name + SCALE_SUFFIX, entry.dim, parts).float())
        (rows,) = entry.ranges  # what is not held as a matrix is only ever cut by rows
        scales = self.stored[name + SCALE_SUFFIX][:].to(self.device, torch.float32)
        scales = scales.repeat_interleave(WEIGHT_BLOCK, 0)[rows.start : rows.stop].repeat_interleave(WEIGHT_BLOCK, 1)
        return Weight((values.float() * scales[:, : values.shape[1]]).to(dtype))

    def _slice(self, name: str, dim: int, parts: Sequence[range]) -> torch.Tensor:
        """A copy, so that the model does not depend on the file."""
        pieces = [self.stored[name][(slice(None),) * dim + (slice(part.start, part.stop),)] for part in parts]
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
        return whole.to(self.device, copy=True, memory_format=torch.contiguous_format)
