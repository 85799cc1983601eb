"""The ways to deploy a model on a number of GPUs: which of them fit, and which one to recommend."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from baton_kernels.gemm.interface import WEIGHT_BLOCK
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache.pools import block_tokens
from baton_workers.capacity import sizing
from baton_workers.models.families import family_of
from baton_workers.models.interface import Family, Placement
from baton_workers.parallel.groups import Groups

TP_SIZES = (1, 2, 4, 8)  # the tensor-parallel sizes that fit in one host
GPUS_PER_HOST = max(TP_SIZES)
GPU_COUNTS = (*TP_SIZES, 16, 32, 64)  # those that advice may name
AMPLE_CACHE_TOKENS = 500_000  # about 32 sequences of 16k tokens. A larger cache does not make a layout better.
FP8_QUANTIZATION = {"quant_method": "fp8", "weight_block_size": [WEIGHT_BLOCK, WEIGHT_BLOCK]}


class Deployment(NamedTuple):
    name: str
    tp_size: int
    dp_size: int
    caches: int
    role_flags: str
    workers_per_device: int = 1
    subcommand: str = "serve"

    @property
    def flags(self) -> str:
        return f"-tp {self.tp_size} " + (f"-dp {self.dp_size} " if self.dp_size > 1 else "") + self.role_flags


def deployments(gpus: int, family: Family, tp_size: int | None = None, dp_size: int | None = None) -> list[Deployment]:
    """A `tp_size` or a `dp_size` selects the deployments of that size. Otherwise DP is tried only for an MoE model."""
    has_experts = any(entry.routed for entry in family.manifest(Groups()).values())
    hosts, spare = divmod(gpus, GPUS_PER_HOST)
    if gpus > GPUS_PER_HOST and (spare or not has_experts):
        raise StartupError(f"--gpus {gpus}: only an MoE model can span hosts, and each has {GPUS_PER_HOST} GPUs")
    found: list[Deployment] = []
    for tp in [tp_size] if tp_size else TP_SIZES:
        most = gpus // tp
        if gpus <= GPUS_PER_HOST:
            for dp in [dp_size] if dp_size else sorted({1, max(most, 1) if has_experts else 1}):
                found += _on_one_host(tp, dp, workers=most // dp)
        elif tp in TP_SIZES and dp_size in (None, most):
            node_flags = f"--nnodes {hosts} --node-rank NODE --master-addr HOST_0 --host ADDRESS"
            node_flags += " --router http://HOST_0:8000"
            found.append(Deployment(f"on {hosts} hosts", tp, most, most, node_flags, subcommand="worker"))
    if not found:
        sizes = " ".join(f"{flag} {size}" for flag, size in (("-tp", tp_size), ("-dp", dp_size)) if size)
        raise StartupError(
            f"no layout of {gpus} GPUs has {sizes}: a worker takes TP times DP GPUs, with its TP ranks on one host"
        )
    return found


def _on_one_host(tp_size: int, dp_size: int, workers: int) -> Iterator[Deployment]:
    """`workers` is how many workers of this size can have GPUs of their own."""
    caches = workers * dp_size
    if workers > 1:
        role_flags = f"--prefill {workers // 2} --decode {workers - workers // 2}"
        yield Deployment("separate GPUs", tp_size, dp_size, caches, role_flags)
    if workers == 1:
        yield Deployment("sharing GPUs", tp_size, dp_size, caches, "--prefill 1 --decode 1", workers_per_device=2)
    if workers:
        yield Deployment("colocated", tp_size, dp_size, caches, f"--colocated {workers}")


def cache_tokens(
    worker: WorkerSettings, candidates: list[Deployment], family: Family, placement: Placement, device_bytes: int
) -> dict[Deployment, int]:
    """The tokens in each KV cache of the candidates that fit. If none does, raises the last one's error."""
    fitting, failures = {}, []
    for deployment in candidates:
        settings = worker.model_copy(update={"workers_per_device": deployment.workers_per_device})
        groups = Groups.tensor_parallel(0, deployment.tp_size, worker.enable_expert_parallel, deployment.dp_size)
        placed = replace(placement, groups=groups)
        try:
            capacity, _ = sizing.plan_model(settings, family, placed, device_bytes)
            page_tokens = block_tokens(family.pools(placed))
            pages = sizing.fit_to_cache(settings, capacity, capacity.num_pages, page_tokens).num_pages
            fitting[deployment] = pages * page_tokens
        except StartupError as error:
            failures.append(error)
    if not fitting:
        raise failures[-1]
    return fitting


def recommend(fitting: dict[Deployment, int]) -> Deployment:
    """The deployment with the least communication between GPUs that has an ample KV cache, or else the largest cache.

    Among equals the first wins, which is the disaggregated one. But like `baton serve`, this avoids workers of several
    ranks on the same GPUs.
    """

    def cost(deployment: Deployment) -> tuple[bool, int, int, int]:
        ranks = deployment.tp_size * deployment.dp_size
        shortfall = max(AMPLE_CACHE_TOKENS - fitting[deployment], 0)
        return ranks > 1 and deployment.workers_per_device > 1, shortfall, ranks, deployment.dp_size

    return min(fitting, key=cost)


def what_would_fit(
    worker: WorkerSettings, config: dict[str, Any], placement: Placement, device_bytes: int, gpus: int
) -> str:
    """Advice for a model that does not fit as it was laid out on `gpus` GPUs.

    It tries other layouts of those GPUs, then more of one host's GPUs, then fp8 weights, and then more hosts.
    """
    if placement.device.type == "cpu":
        return "choose a smaller model, or a GPU"
    variants = {"it": config}
    if not config.get("quantization_config"):
        example = "" if Path(worker.model).exists() else f", such as {worker.model}-FP8 if there is one,"
        variants[f"an fp8 checkpoint{example}"] = config | {"quantization_config": FP8_QUANTIZATION}
    counts = sorted({gpus, *(count for count in GPU_COUNTS if count > gpus)})
    attempts = sorted(itertools.product(variants, counts), key=lambda attempt: max(attempt[1], GPUS_PER_HOST))
    for name, count in attempts:
        with suppress(StartupError, ValueError):
            family = family_of(variants[name], worker.drafter, worker.index_topk)
            best = recommend(cache_tokens(worker, deployments(count, family), family, placement, device_bytes))
            where = "one such GPU" if count == 1 else f"{count} such GPUs"
            return f"{name} fits {where} as `baton {best.subcommand} MODEL {best.flags}`"
    return f"nor does it fit {counts[-1]} such GPUs in any layout: it needs larger ones"
