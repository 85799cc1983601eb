"""Building one rank: size it, join its cache, load the model and warm it up."""

import importlib
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil
import torch

from baton_kernels.spec import Limits, UnsupportedError
from baton_kernels.workspace import Workspace
from baton_protocol.cluster import PROTOCOL_VERSION, Fingerprint
from baton_runtime import lifetime
from baton_runtime.errors import StartupError
from baton_runtime.settings import WorkerSettings
from baton_workers.cache import memory
from baton_workers.cache.client import CacheClient, CacheError
from baton_workers.engine import sizing
from baton_workers.engine.paging import Paging
from baton_workers.engine.runner import ModelRunner
from baton_workers.models.families import read_family
from baton_workers.models.interface import LoadOptions, Placement
from baton_workers.models.loading import checkpoint
from baton_workers.parallel.groups import Groups

log = logging.getLogger(__name__)

CACHE_WAIT_SECONDS = 60
TRITON_RELEASE = "3.6"  # Gluon is experimental, and 3.7 already lacks a word that the kernels use
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


class Rank(NamedTuple):
    runner: ModelRunner
    cache: CacheClient
    sizes: sizing.Sizes
    fingerprint: Fingerprint


def die(reason: str, code: int = 1) -> NoReturn:
    """A worker that has lost a part cannot be mended. Its requests move elsewhere, and its pages go back."""
    log.error("stopping: %s", reason)
    os._exit(code)


def rank_devices(settings: WorkerSettings) -> list[int]:
    """Each rank's GPU, or `memory.CPU`."""
    ranks = settings.tensor_parallel_size
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return [memory.CPU] * ranks
    gpus, present = settings.gpus or list(range(ranks)), torch.cuda.device_count()
    if len(gpus) != ranks:
        raise StartupError(f"--gpus names {len(gpus)} GPUs for a --tensor-parallel-size of {ranks}")
    if missing := [gpu for gpu in gpus if not 0 <= gpu < present]:
        raise StartupError(f"GPU {missing[0]} is wanted, and torch sees {present} GPUs")
    return gpus


def require_triton() -> None:
    try:
        found = importlib.import_module("triton").__version__
    except ImportError:
        found = "none"
    if not found.startswith(f"{TRITON_RELEASE}."):
        raise StartupError(
            f"the GPU kernels need Triton {TRITON_RELEASE}, and {found} is installed:"
            " install Baton's `gpu` extra, or pass --device cpu"
        )


def build(settings: WorkerSettings, folder: Path, rank: int, owner: str) -> Rank:
    """`owner` names the worker to its cache, and is the same on every rank."""
    lifetime.keep_freed_memory()
    try:
        return _build(settings, folder, rank, owner)
    except UnsupportedError as error:
        raise StartupError(str(error)) from None
    except torch.OutOfMemoryError:
        raise StartupError("the GPU ran out of memory while loading: free it, or lower --num-pages") from None


def _build(settings: WorkerSettings, folder: Path, rank: int, owner: str) -> Rank:
    devices = rank_devices(settings)
    on_gpu = devices[rank] != memory.CPU
    if on_gpu:
        require_triton()
    device = torch.device("cuda", devices[rank]) if on_gpu else torch.device("cpu")
    dtype = getattr(torch, settings.dtype) if settings.dtype != "auto" else torch.bfloat16 if on_gpu else torch.float32
    family, groups = read_family(folder), Groups.tensor_parallel(rank, len(devices))
    placement = Placement(device, dtype, settings.kv_cache_dtype, settings.kv_cache_scale, groups)
    pools = family.pools(placement)
    page_bytes = (pools[0].page_bytes, sum(pool.page_bytes for pool in pools[1:]))
    row_bytes = (pools[0].row_bytes, sum(pool.row_bytes for pool in pools[1:]))

    def limits(sizes: sizing.Sizes) -> Limits:
        return Limits(sizes.tokens, sizes.sequences, sizes.context, int(settings.indexer_logits_mb * 2**20))

    def step_bytes(sizes: sizing.Sizes) -> int:
        return family.step_bytes(placement, limits(sizes))

    weights = family.weight_bytes(placement)
    costs = sizing.Costs(family.vocab_size, family.max_positions, weights, sum(page_bytes), step_bytes)
    budget = sizing.GPU if on_gpu else sizing.CPU
    sizes = sizing.plan(settings, costs, _memory(device), max(map(devices.count, devices)), budget)

    fingerprint = _fingerprint(settings, folder, placement, row_bytes)
    wanted = memory.Shape(fingerprint=fingerprint, pages=sizes.pages, page_bytes=page_bytes, devices=sorted({*devices}))
    cache, offer = _join(settings, owner, wanted)
    sizes = sizing.fit_context(settings, sizes, offer.shape.pages)
    try:
        region = memory.Region(devices[rank], offer.shape.size, offer.handles[wanted.devices.index(devices[rank])])
    except OSError as error:
        raise StartupError(f"cannot map the pages of the cache at {settings.cache}: {error}") from None

    workspace = Workspace(device)
    options = LoadOptions(placement, limits(sizes), workspace, settings.decode_backend, settings.prefill_backend)
    model = family.load(None if settings.load_format == "dummy" else folder, options)
    workspace.lock()
    runner = ModelRunner(model, Paging(region, offer.shape, pools, sizes), sizes)
    if on_gpu:
        log.info("compiling kernels")
    runner.warm_up()
    # The torch twins wait for the device, and so does gloo, which joins ranks that share a GPU.
    if on_gpu and settings.role != "prefill" and settings.decode_backend != "torch" and len({*devices}) == len(devices):
        runner.capture_graphs()
    return Rank(runner, cache, sizes, fingerprint)


def _memory(device: torch.device) -> int:
    """All of it rather than what is free, since the workers that share it start at the same time."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = CONTAINER_MEMORY.read_text().strip() if CONTAINER_MEMORY.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def _fingerprint(
    settings: WorkerSettings, folder: Path, placement: Placement, row_bytes: tuple[int, int]
) -> Fingerprint:
    scale = f" scaled by {placement.cache_scale}" if placement.cache_kind == "fp8-plain" else ""
    return {
        "protocol version": str(PROTOCOL_VERSION),
        "model": checkpoint.identity(folder) + (" with dummy weights" if settings.load_format == "dummy" else ""),
        "dtype": str(placement.dtype).removeprefix("torch."),
        "cache layout": f"{placement.cache_kind}{scale} ({row_bytes[0]} + {row_bytes[1]} bytes a row)",
        "device": placement.device.type,
    }


def _join(settings: WorkerSettings, owner: str, wanted: memory.Shape) -> tuple[CacheClient, memory.Offer]:
    address, deadline = settings.cache or "", time.monotonic() + CACHE_WAIT_SECONDS
    while True:
        try:
            cache = CacheClient(address, settings.cluster_secret, owner)
            offer = cache.join(wanted)
            break
        except CacheError as error:
            raise StartupError(f"the cache at {address} refused this worker: {error}") from None
        except (ValueError, OverflowError):
            raise StartupError(f"--cache {address!r} is not HOST:PORT") from None
        except OSError as error:
            if time.monotonic() > deadline:
                die(f"no cache answers at {address}: {error}")
            time.sleep(0.05)
    if offer.machine != memory.machine():
        raise StartupError(f"the cache at {address} must share this worker's host and its PID namespace")
    cache.closed.add_done_callback(lambda _: die("the cache has gone"))
    return cache, offer
