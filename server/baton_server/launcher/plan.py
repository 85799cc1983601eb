"""Decides which processes `baton serve` starts, and assigns their GPUs and ports."""

import ctypes
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton_runtime import network
from baton_runtime.errors import StartupError
from baton_runtime.network import LOOPBACK
from baton_runtime.settings.base import Settings
from baton_runtime.settings.cache import CacheOptions
from baton_runtime.settings.commands import CacheSettings, RouterSettings, ServeSettings, WorkerSettings
from baton_runtime.settings.model import ModelSettings
from baton_runtime.settings.parallel import WorkerLayout
from baton_runtime.settings.router import RouterOptions
from baton_runtime.settings.telemetry import TelemetrySettings

CUDA_SUCCESS = 0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchPlan:
    router: RouterSettings
    workers: list[WorkerSettings]
    caches: list[CacheSettings]


def count_gpus() -> int:
    """Ask the CUDA driver, which honours CUDA_VISIBLE_DEVICES, because importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) != CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(count)) != CUDA_SUCCESS:
        return 0
    return count.value


def assign_gpus(ranks: list[int], gpus: int) -> list[tuple[int, ...]]:
    """Assign consecutive GPUs to workers, given each worker's number of ranks.

    If there are too few GPUs, they are split into groups of the largest worker's size, which are assigned round-robin.
    """
    if not gpus:
        return [()] * len(ranks)
    largest = max(ranks)
    if sum(ranks) <= gpus:
        starts = [sum(ranks[:index]) for index in range(len(ranks))]
    elif largest <= gpus:
        groups = gpus // largest
        starts = [(index % groups) * largest for index in range(len(ranks))]
    else:
        raise StartupError(f"a worker of {largest} ranks needs as many GPUs, and there are {gpus}")
    return [tuple(range(start, start + count)) for start, count in zip(starts, ranks, strict=True)]


def select_workers(settings: ServeSettings, gpus: int) -> list[WorkerLayout]:
    """The default is a prefill and a decode worker, unless they have several ranks and would share their GPUs.

    One worker then leaves more memory for the KV cache, and needs no handover, which has been timed only on one GPU.
    """
    tp_size, dp_size = settings.tensor_parallel_size, settings.data_parallel_size
    ranks = tp_size * dp_size
    if settings.has_layout_flags or ranks == 1 or not ranks <= gpus < 2 * ranks:
        return settings.workers
    log.info("%d GPUs fit only one worker of %d ranks, so it runs both prefill and decode", gpus, ranks)
    return [WorkerLayout("both", tp_size, dp_size)]


def make_plan(settings: ServeSettings, gpus: int, reserve: Callable[[str, int], int]) -> LaunchPlan:
    """`reserve(host, port)` reserves a port, or a free one if `port` is 0, and returns its number."""
    common_fields = ("cluster_secret", *TelemetrySettings.model_fields)

    def passed_on(kind: type[Settings]) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in (*kind.model_fields, *common_fields)}

    router_port = reserve(settings.host, settings.port)  # Only the router listens on --host.
    if settings.metrics_port:
        reserve(settings.host, settings.metrics_port)
    dp_ranks: list[dict[str, Any]] = []  # Each DP rank is started and supervised as a worker process of its own.
    placed: list[tuple[int, ...]] = []  # the GPUs of each DP rank
    sizes_on: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)  # the TP and DP sizes of each GPU's workers
    layouts = select_workers(settings, gpus)
    sizes = [tp_size * dp_size for _, tp_size, dp_size in layouts]
    for (role, tp_size, dp_size), own_gpus in zip(layouts, assign_gpus(sizes, gpus), strict=True):
        layout = {"role": role, "tensor_parallel_size": tp_size, "data_parallel_size": dp_size}
        rendezvous = {"master_port": reserve(LOOPBACK, 0)} if dp_size > 1 else {}
        for gpu in own_gpus:
            sizes_on[gpu].add((tp_size, dp_size))
        for dp_rank in range(dp_size):
            dp_ranks.append(layout | rendezvous | {"data_parallel_rank": dp_rank})
            placed.append(own_gpus[dp_rank * tp_size : (dp_rank + 1) * tp_size])
    groups = list(dict.fromkeys(placed))  # Workers on the same GPUs share a cache process.
    for gpu in range(gpus):
        if len(sizes_on[gpu]) > 1 and not settings.num_pages:  # A cache would take the other worker's memory too.
            raise StartupError(f"workers of unequal size would keep their own weights on GPU {gpu}; give --num-pages")
    caches = {group: CacheSettings(**passed_on(CacheOptions), port=reserve(LOOPBACK, 0)) for group in groups}
    first_gpus = [group[0] if group else None for group in placed]
    # Only DP rank 0 takes the GPU lock, and those of overlapping workers start at the same GPU. If they have different
    # caches, the first is the arbiter for all.
    arbiters = [placed[first_gpus.index(first_gpu)] for first_gpu in first_gpus]
    workers_on = Counter(gpu for group in placed for gpu in group)
    workers = [
        WorkerSettings(
            **passed_on(ModelSettings) | overrides,
            port=reserve(LOOPBACK, 0),
            cache=f"{LOOPBACK}:{caches[group].port}",
            gpu_arbiter=None if arbiter == group else f"{LOOPBACK}:{caches[arbiter].port}",
            gpus=list(group),
            workers_per_device=max((workers_on[gpu] for gpu in group), default=len(placed)),
        )
        for overrides, group, arbiter in zip(dp_ranks, placed, arbiters, strict=True)
    ]
    urls = [network.http_url(worker.host, worker.port) for worker in workers]
    router = RouterSettings(**passed_on(RouterOptions) | {"port": router_port}, worker=urls)
    return LaunchPlan(router, workers, list(caches.values()))
