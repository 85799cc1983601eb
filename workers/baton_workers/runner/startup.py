"""Starting one rank: plan its memory, join the cache, load the model, capture CUDA graphs and warm up."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from baton_kernels.spec import UnsupportedError
from baton_kernels.workspace import Workspace
from baton_protocol.cluster import PROTOCOL_VERSION, Fingerprint
from baton_runtime import processes
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_runtime.settings.engine import SpeculativeConfig
from baton_workers.cache.client import CacheClient
from baton_workers.cache.memory import regions
from baton_workers.cache.pools import Pool, block_tokens
from baton_workers.capacity import layouts, sizing
from baton_workers.engine.time_slicing import GraphCost
from baton_workers.models.families import read_family
from baton_workers.models.interface import BlockDraftingModel, DraftingModel, Family, LoadOptions, Model, Placement
from baton_workers.models.loading import checkpoint, configs
from baton_workers.models.loading.version import Version
from baton_workers.parallel.groups import Group, Groups
from baton_workers.runner.cache_memory import CacheWeightStore, join_cache, map_pools
from baton_workers.runner.devices import (
    has_fp8,
    rank_devices,
    require_fp8,
    select_placement,
    select_policy,
    total_memory,
)
from baton_workers.runner.drafts.dspark import DSparkDrafter
from baton_workers.runner.drafts.interface import Drafter
from baton_workers.runner.drafts.mtp import MtpDrafter
from baton_workers.runner.drafts.ngram import NgramDrafter
from baton_workers.runner.gpu_sharing import GpuSharing
from baton_workers.runner.graphs import Exclusive
from baton_workers.runner.runner import ModelRunner
from baton_workers.runner.slot_state import SlotState
from baton_workers.runner.tables import PageTables
from baton_workers.runner.warm_up import WarmUp

log = logging.getLogger(__name__)

BUILT_IN_BACKENDS = ("auto", "baton")
DRAFTER_CONFIGS = {"dspark": '{"method": "dspark"}', "mtp": '{"method": "mtp", "num_speculative_tokens": 3}'}


class Rank(NamedTuple):
    runner: ModelRunner
    family: Family
    placement: Placement
    model: Model
    cache: CacheClient
    capacity: sizing.Capacity
    geometry: regions.Geometry
    sharing: GpuSharing
    graph_cost: GraphCost


def build(
    settings: WorkerSettings, version: Version, groups: Groups, owner: str, on_cache_lost: Callable[[], object]
) -> Rank:
    """`owner` identifies the worker to the cache process, and is the same on all its ranks."""
    processes.keep_freed_memory()
    try:
        return _build(settings, version, groups, owner, on_cache_lost)
    except UnsupportedError as error:
        raise StartupError(str(error)) from None
    except torch.OutOfMemoryError:
        raise StartupError("the GPU ran out of memory while loading: free it, or lower --num-pages") from None


def _build(
    settings: WorkerSettings, version: Version, groups: Groups, owner: str, on_cache_lost: Callable[[], object]
) -> Rank:
    folder = Path(version.folder)
    devices = rank_devices(settings)
    device_index = devices[groups.world.rank % len(devices)]  # each DP rank has consecutive global ranks
    device = torch.device("cpu") if device_index == regions.CPU else torch.device("cuda", device_index)
    groups = replace(groups, expert_parallel=settings.enable_expert_parallel)
    placement = replace(select_placement(settings, device, has_fp8(device)), groups=groups)
    policy = select_policy(settings, device)
    read = partial(read_family, folder, settings.drafter, settings.index_topk, settings.hf_overrides)
    ranks_per_device = max(map(devices.count, devices))
    with version.unchanged():
        family = read()
        require_fp8(family, placement, has_fp8(device))
        pools = family.pools(placement)
        capacity, pool_pages = _plan(settings, folder, family, placement, ranks_per_device)
        if settings.load_format != "dummy":  # the long download comes after every check that does not need it
            checkpoint.fetch_weights(settings, folder)
            version = version.with_weights()
            if (downloaded := read()).config != family.config:  # only the weights may tell the experts' format
                family = downloaded
                capacity, pool_pages = _plan(settings, folder, family, placement, ranks_per_device)

    if family.unused_drafter and not settings.speculative_config and groups.world.rank == 0:
        flag = f"--speculative-config '{DRAFTER_CONFIGS[family.unused_drafter]}'"
        log.info("the checkpoint has a drafter for speculative decoding: to use it, give every worker %s", flag)
    fingerprint = _fingerprint(settings, version, placement, pools)
    _require_same_checkpoint(groups.world, fingerprint["model"])
    device_names = sorted(set(map(regions.device_name, devices)))
    wanted = regions.Geometry(fingerprint, pools, pool_pages, device_names, version.source)
    cache, handle = join_cache(settings, owner, wanted, version)
    cache.closed.add_done_callback(lambda _: on_cache_lost())
    geometry = handle.geometry
    capacity = sizing.fit_to_cache(settings, capacity, geometry.blocks, block_tokens(pools))
    sizing.require_window_pages(capacity, pools, geometry.pages)
    pool_memory = map_pools(device_index, handle)

    workspace = Workspace(device)
    weight_store = CacheWeightStore(cache, device_index, _shard_name(groups), version)
    options = LoadOptions(placement, sizing.kernel_limits(settings, capacity), workspace, policy, weight_store)
    gib = family.weight_bytes(placement) / sizing.GIB
    log.info("loading %.1f GiB of weights: version %s of %s", gib, version.digest, settings.model)
    with version.unchanged():
        model = family.load(None if settings.load_format == "dummy" else folder, options)
    workspace.lock()
    runner = create_runner(settings, model, pools, pool_memory, capacity, placement)
    sharing = GpuSharing(settings, device, groups.world, owner, on_cache_lost)
    groups.world.barrier()  # otherwise the fastest rank would wait for the others inside a collective kernel
    exclusive, graph_cost = partial(sharing.exclusive, model), GraphCost()
    warm_up = WarmUp(runner, pools, geometry.pages, capacity, exclusive)
    if device.type == "cuda":
        log.info("compiling kernels")
        graph_tokens = capture_graphs(settings, runner, capacity, exclusive, family.captures_full_budget)
        warm_up.compile_kernels(graph_tokens)
        graph_cost = warm_up.measure_graphs(min(graph_tokens, sizing.GPU_DEFAULTS.max_graph_tokens))
    else:
        warm_up.run_chunk(0, 1)
    return Rank(runner, family, placement, model, cache, capacity, geometry, sharing, graph_cost)


def create_runner(
    settings: WorkerSettings,
    model: Model,
    pools: Sequence[Pool],
    pool_memory: Sequence[torch.Tensor],
    capacity: sizing.Capacity,
    placement: Placement,
) -> ModelRunner:
    max_model_len, speculation = capacity.max_model_len, settings.speculative_config
    num_slots = capacity.max_num_seqs + 1  # the last one is for padding tokens
    tables = PageTables(pools, pool_memory, num_slots, max_model_len, capacity.max_num_batched_tokens)
    state = SlotState(capacity.max_num_seqs, capacity.max_query_len, capacity.vocab_size, placement.device)
    drafter = _create_drafter(speculation, model, tables, state, max_model_len) if speculation else None
    return ModelRunner(model, tables, state, drafter, capacity, placement.groups.tensor)


def capture_graphs(
    settings: WorkerSettings,
    runner: ModelRunner,
    capacity: sizing.Capacity,
    exclusive: Exclusive,
    full_budget: bool = False,
) -> int:
    """Capture the CUDA graphs that the settings allow. Returns the largest step with prefill that they cover.

    With `full_budget` that is the token budget. No step then runs eagerly, so the graphs take an eager step's memory.
    """
    if settings.enforce_eager or settings.decode_backend == "torch":  # the reference implementations synchronize
        return 0
    graph_tokens = 0
    # In a graph, prefill tokens use the decode backend. That must not override an explicit library backend.
    if settings.decode_backend in BUILT_IN_BACKENDS and settings.prefill_backend in BUILT_IN_BACKENDS:
        budget = capacity.max_num_batched_tokens
        graph_tokens = budget if full_budget else min(sizing.GPU_DEFAULTS.max_graph_tokens, budget)
    runner.capture_graphs(graph_tokens, exclusive)
    return graph_tokens


def _create_drafter(
    config: SpeculativeConfig, model: Model, tables: PageTables, state: SlotState, max_model_len: int
) -> Drafter:
    if config.method == "ngram":
        return NgramDrafter(state, max_model_len, range(config.prompt_lookup_min, config.prompt_lookup_max + 1))
    if config.method == "dspark":
        assert isinstance(model, BlockDraftingModel), "the model was loaded with its DSpark drafter"
        if config.num_speculative_tokens > (block_size := model.block_drafter.block_size):
            log.warning("num_speculative_tokens is lowered to %d, the size of this drafter's block", block_size)
        return DSparkDrafter(model, tables, state, max_model_len, ranks_drafts=config.enable_adaptive_verification)
    assert isinstance(model, DraftingModel), "the model was loaded with its MTP layer"
    return MtpDrafter(model, tables, state, max_model_len)


def _plan(
    settings: WorkerSettings, folder: Path, family: Family, placement: Placement, ranks_per_device: int
) -> tuple[sizing.Capacity, tuple[int, ...]]:
    sizing.require_host_memory(settings, family.host_bytes(placement), total_memory(torch.device("cpu")))
    total = total_memory(placement.device)
    try:
        return sizing.plan_model(settings, family, placement, total, ranks_per_device)
    except sizing.ModelTooLargeError as error:
        config = configs.read_config(folder, settings.hf_overrides)
        gpus = settings.tensor_parallel_size * settings.data_parallel_size
        raise StartupError(f"{error}; {layouts.what_would_fit(settings, config, placement, total, gpus)}") from None


def _shard_name(groups: Groups) -> str:
    """A name that is equal for ranks that load the same shard of the weights."""
    return str([(group.rank, group.size) for group in (groups.tensor, groups.experts)] + [groups.expert_parallel])


def _require_same_checkpoint(ranks: Group, model: str) -> None:
    """Each DP rank reads its own copy of the checkpoint, but tokens pass through the experts of all of them."""
    if ranks.size > 1:
        own = torch.tensor([list(hashlib.sha256(model.encode()).digest())])
        if others := (ranks.all_gather_rows(own) != own).any(1).nonzero().flatten().tolist():
            processes.die(f"ranks {others} have another version of the checkpoint than {model}, which this rank has")


def _parallel_layout(placement: Placement) -> str:
    """The layout on which a deterministic worker's results depend, because it decides which sums cross ranks."""
    groups = placement.groups
    expert_parallel = " --enable-expert-parallel" if groups.expert_parallel else ""
    return f"given with -tp {groups.tensor.size} -dp {groups.data.size}{expert_parallel}"


def _fingerprint(
    settings: WorkerSettings, version: Version, placement: Placement, pools: tuple[Pool, ...]
) -> Fingerprint:
    scale = f" scaled by {placement.cache_scale or 'layer'}" if placement.cache_kind == "fp8-plain" else ""
    row_bytes = " + ".join(str(pool.row_bytes) for pool in pools)
    return {
        "protocol version": str(PROTOCOL_VERSION),
        "model": version.digest + (" with dummy weights" if settings.load_format == "dummy" else ""),
        "dtype": str(placement.dtype).removeprefix("torch."),
        "cache layout": f"{placement.cache_kind}{scale} ({row_bytes} bytes a row)",
        "--index-topk": str(settings.index_topk or "not given"),
        "--hf-overrides": json.dumps(settings.hf_overrides, sort_keys=True) if settings.hf_overrides else "not given",
        "--logprobs-mode": settings.logprobs_mode,
        "--deterministic": _parallel_layout(placement) if settings.deterministic else "not given",
        "drafter in the cache": settings.drafter or "none",
        "device": placement.device.type,
    }
