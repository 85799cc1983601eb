"""Which processes `baton serve` starts, on which GPUs and ports."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton_runtime import lifetime
from baton_runtime.errors import StartupError
from baton_runtime.lifetime import LOOPBACK
from baton_runtime.settings import (
    CacheSettings,
    GatewaySettings,
    LeaseSettings,
    ModelSettings,
    RouterSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
)


@dataclass(frozen=True)
class Plan:
    router: RouterSettings
    workers: list[WorkerSettings]
    caches: list[CacheSettings]


def count_gpus() -> int:
    """Ask the driver, which honours CUDA_VISIBLE_DEVICES. Importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def place(ranks: list[int], gpus: int) -> list[tuple[int, ...]]:
    """Each worker's GPUs, handed out in order. With too few, workers take turns over groups of the widest's size."""
    if not gpus:
        return [()] * len(ranks)
    if sum(ranks) <= gpus:
        starts = [sum(ranks[:index]) for index in range(len(ranks))]
    elif max(ranks) <= gpus:
        starts = [index % (gpus // max(ranks)) * max(ranks) for index in range(len(ranks))]
    else:
        raise StartupError(f"a tensor-parallel size of {max(ranks)} needs as many GPUs, and there are {gpus}")
    return [tuple(range(start, start + count)) for start, count in zip(starts, ranks, strict=True)]


def make_plan(settings: ServeSettings, gpus: int, reserve: Callable[[str, int], int]) -> Plan:
    """`reserve(host, port)` holds a port, or a free one for 0, and returns its number."""

    def passed_on(kind: type[Settings]) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in (*kind.model_fields, "cluster_secret")}

    router_port = reserve(settings.host, settings.port)  # only the router listens on --host
    placed = place([ranks for _, ranks in settings.workers], gpus)
    shared = [gpu for gpu in range(gpus) if len({group for group in placed if gpu in group}) > 1]
    if shared and not settings.num_pages:  # each cache would size itself to all of the free memory
        raise StartupError(f"workers of unequal size would keep two caches on GPU {shared[0]}; give --num-pages")
    caches = {
        group: CacheSettings(**passed_on(LeaseSettings), port=reserve(LOOPBACK, 0)) for group in dict.fromkeys(placed)
    }
    workers = [
        WorkerSettings(
            **passed_on(ModelSettings) | {"tensor_parallel_size": ranks},
            role=role,
            port=reserve(LOOPBACK, 0),
            cache=f"{LOOPBACK}:{caches[group].port}",
            gpus=list(group),
            workers_per_device=sum(other[:1] == group[:1] for other in placed),
        )
        for (role, ranks), group in zip(settings.workers, placed, strict=True)
    ]
    urls = [lifetime.http_url(worker.host, worker.port) for worker in workers]
    router = RouterSettings(**passed_on(GatewaySettings) | {"port": router_port}, worker=urls)
    return Plan(router, workers, list(caches.values()))
