"""Which device a rank runs on, and what that device has."""

import importlib
from pathlib import Path

import psutil
import torch

from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache import memory
from baton_workers.models.interface import Placement
from baton_workers.parallel.groups import Groups

TRITON_RELEASE = "3.6"  # Gluon is experimental, and 3.7 already lacks a word that the kernels use
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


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


def use_device(settings: WorkerSettings, rank: int) -> list[int]:
    """Make this rank's device the thread's own. Returns every rank's."""
    devices = rank_devices(settings)
    if devices[rank] != memory.CPU:
        require_triton()
        torch.cuda.set_device(devices[rank])
    return devices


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


def placement_on(settings: WorkerSettings, gpu: int, groups: Groups) -> Placement:
    if gpu == memory.CPU:
        device, usual_dtype = torch.device("cpu"), torch.float32
    else:
        device, usual_dtype = torch.device("cuda", gpu), torch.bfloat16
    dtype = usual_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    return Placement(device, dtype, settings.kv_cache_dtype, settings.kv_cache_scale, groups)


def total_memory(device: torch.device) -> int:
    """All of it rather than what is free, since the workers that share it start at the same time."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = CONTAINER_MEMORY.read_text().strip() if CONTAINER_MEMORY.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total
