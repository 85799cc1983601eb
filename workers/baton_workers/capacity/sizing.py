"""How a device's memory is divided between weights, activations and the KV cache.

Everything here is computed from the model's config, before anything is allocated. There is no profiling run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from baton_kernels.arithmetic import ceil_div
from baton_kernels.spec import Limits
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache.pools import Pool, block_tokens
from baton_workers.models.interface import Family, Placement
from baton_workers.runner.outputs import PROMPT_LOGITS_TILE, processed_logits_bytes
from baton_workers.runner.slot_state import PROCESSOR_BYTES

GIB = 2**30
BYTES_PER_LOGIT = 5 * 4  # float32 logits, and the copies made by CUDA graphs, penalties and logprobs
WINDOWS_PER_SEQUENCE = 2  # its current sliding window, and a cached one at which a later prompt can hit
DRAFT_STEPS = 3  # A sequence has pages for the drafts of two steps in flight, and for those that the drafter writes.
WINDOWS_PER_CHUNK = 6  # before a prefill chunk, after it, and at the four blocks where a later prompt may branch off


class ModelTooLargeError(StartupError):
    """The model leaves no memory for even one page of KV cache."""


@dataclass(frozen=True)
class DeviceDefaults:
    prefill_step_tokens: int  # the token budget of a prefill worker, and of a colocated one with time slicing
    mixed_step_tokens: int  # the token budget of any other worker, where a long step raises every stream's ITL
    max_graph_tokens: int  # the largest step in a CUDA graph, unless `Family.captures_full_budget`
    max_num_seqs: int
    memory_utilization: float
    overhead_bytes: int  # for each worker's libraries, graphs and page tables
    max_cache_bytes: float
    time_slicing: bool  # whether it is on without --target-itl-ms


GPU_DEFAULTS = DeviceDefaults(8192, 2048, 2048, 128, 0.94, 2 * GIB, float("inf"), time_slicing=True)
# A laptop has other uses for its memory. Its workers run side by side on different cores, so they need no time slices.
CPU_DEFAULTS = DeviceDefaults(1024, 256, 0, 32, 0.9, GIB // 4, 2 * GIB, time_slicing=False)


def device_defaults(device: torch.device) -> DeviceDefaults:
    return CPU_DEFAULTS if device.type == "cpu" else GPU_DEFAULTS


def uses_time_slicing(settings: WorkerSettings, defaults: DeviceDefaults) -> bool:
    return defaults.time_slicing or settings.target_itl_ms is not None


@dataclass(frozen=True)
class Capacity:
    """The sizes that a worker runs with, once defaults and the available memory have been applied to its flags."""

    vocab_size: int
    num_pages: int  # in blocks of tokens, as `--num-pages` counts them
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_query_len: int = 1  # the most tokens of one sequence in a decode step: its last token and its drafts
    processed_logprobs: bool = False  # computing them takes memory


@dataclass(frozen=True)
class ModelCosts:
    """What a model needs on one device."""

    vocab_size: int
    max_positions: int
    weight_bytes: int  # of one rank
    pools: Sequence[Pool]
    step_bytes: Callable[[Capacity], int]  # the peak memory of one step
    shared_weight_bytes: int = 0  # the part of `weight_bytes` that the device's workers map from a single copy


def kernel_limits(settings: WorkerSettings, capacity: Capacity) -> Limits:
    decode_tokens, logits_bytes = (
        capacity.max_num_seqs * capacity.max_query_len,
        int(settings.indexer_logits_mb * 2**20),
    )
    return Limits(capacity.max_num_batched_tokens, decode_tokens, capacity.max_model_len, logits_bytes)


def model_costs(settings: WorkerSettings, family: Family, placement: Placement) -> ModelCosts:
    return ModelCosts(
        vocab_size=family.vocab_size,
        max_positions=family.max_positions,
        weight_bytes=family.weight_bytes(placement),
        pools=family.pools(placement),
        step_bytes=lambda capacity: family.step_bytes(placement, kernel_limits(settings, capacity)),
        shared_weight_bytes=family.shared_weight_bytes(placement),
    )


def plan_model(
    settings: WorkerSettings, family: Family, placement: Placement, device_bytes: int, ranks_per_device: int = 1
) -> tuple[Capacity, tuple[int, ...]]:
    defaults = device_defaults(placement.device)
    return plan_memory(settings, model_costs(settings, family, placement), device_bytes, ranks_per_device, defaults)


def plan_memory(
    settings: WorkerSettings, costs: ModelCosts, device_bytes: int, ranks_per_device: int, defaults: DeviceDefaults
) -> tuple[Capacity, tuple[int, ...]]:
    """Return the worker's capacity and the number of pages in each pool.

    Memory is planned for a prefill worker's step whatever the role, so workers that share a cache agree on its size.
    """
    if settings.enforce_eager and settings.workers_per_device == 1:  # another worker on the GPU may have graphs
        defaults = replace(defaults, max_graph_tokens=0)
    max_model_len = settings.max_model_len or costs.max_positions
    if max_model_len > costs.max_positions:
        raise StartupError(f"--max-model-len {max_model_len} is more than the model's {costs.max_positions} positions")
    num_drafts = settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0
    capacity = Capacity(
        vocab_size=costs.vocab_size,
        num_pages=0,
        max_model_len=max_model_len,
        max_num_batched_tokens=settings.max_num_batched_tokens or defaults.prefill_step_tokens,
        max_num_seqs=settings.max_num_seqs or defaults.max_num_seqs,
        max_query_len=1 + num_drafts,
        processed_logprobs=settings.logprobs_mode == "processed_logprobs",
    )

    def pool_pages(blocks: int) -> tuple[int, ...]:
        cached_tokens, workers = blocks * block_tokens(costs.pools), settings.workers_per_device
        return tuple(
            pool.pages_for(cached_tokens) if pool.window is None else workers * _window_pool_pages(pool, capacity)
            for pool in costs.pools
        )

    def cache_bytes(blocks: int) -> int:
        return sum(pages * pool.page_bytes for pages, pool in zip(pool_pages(blocks), costs.pools, strict=True))

    processes = ranks_per_device * settings.workers_per_device
    private_weights = costs.weight_bytes - costs.shared_weight_bytes
    weights = ranks_per_device * costs.shared_weight_bytes + processes * private_weights
    needed = weights + processes * working_bytes(costs, capacity, defaults) + cache_bytes(0)
    usable = int(device_bytes * (settings.gpu_memory_utilization or defaults.memory_utilization))
    free, block_bytes = usable - needed, cache_bytes(1) - cache_bytes(0)
    if free < block_bytes:
        raise ModelTooLargeError(
            f"the model does not fit: {weights / GIB:.1f} GiB of weights take {needed / GIB:.1f} GiB"
            f" with their working memory, and may use {usable / GIB:.1f} GiB of the device"
        )
    max_pages = free // block_bytes
    pages = settings.num_pages or int(min(free, defaults.max_cache_bytes)) // block_bytes
    if pages > max_pages:
        raise StartupError(f"--num-pages {pages} does not fit: the memory beside the model holds {max_pages} pages")
    long_steps = settings.role == "prefill" or (settings.role == "both" and uses_time_slicing(settings, defaults))
    role_tokens = defaults.prefill_step_tokens if long_steps else defaults.mixed_step_tokens
    step_tokens = settings.max_num_batched_tokens or role_tokens
    return replace(capacity, num_pages=pages, max_num_batched_tokens=step_tokens), pool_pages(pages)


def require_host_memory(settings: WorkerSettings, weight_bytes: int, total_bytes: int) -> None:
    """Check the weights that stay in host memory. Dummy ones are cut short, so they always fit."""
    needed = weight_bytes + settings.host_cache_gb * GIB
    if weight_bytes and settings.load_format != "dummy" and needed > total_bytes:
        beside = f", and --host-cache-gb {settings.host_cache_gb:g} more" if settings.host_cache_gb else ""
        raise StartupError(
            f"the model's embedding tables need {weight_bytes / GIB:.1f} GiB of host memory{beside},"
            f" but this host or container has {total_bytes / GIB:.1f} GiB"
        )


def fit_to_cache(settings: WorkerSettings, capacity: Capacity, pages: int, page_tokens: int) -> Capacity:
    """Adopt the cache's actual size, and cap the context length so that one sequence always fits and can finish."""
    if (needed := ceil_div(settings.max_model_len or 0, page_tokens)) > pages:
        raise StartupError(f"--max-model-len {settings.max_model_len} needs {needed} pages, and the cache has {pages}")
    return replace(capacity, num_pages=pages, max_model_len=min(capacity.max_model_len, pages * page_tokens))


def require_window_pages(capacity: Capacity, pools: Sequence[Pool], pages: Sequence[int]) -> None:
    """Check the sliding-window pools, which another worker may have sized for a smaller token budget."""
    for pool, total in zip(pools, pages, strict=True):
        if pool.window is not None and total < _chunk_pages(pool, capacity):
            raise StartupError(
                f"the cache's pool of {pool.name} is too small for steps of {capacity.max_num_batched_tokens} tokens:"
                " give all its workers the same --max-num-batched-tokens"
            )


def working_bytes(costs: ModelCosts, capacity: Capacity, defaults: DeviceDefaults) -> int:
    """The memory that one rank needs besides its weights and the KV cache."""
    step, tokens, sequences = costs.step_bytes(capacity), capacity.max_num_batched_tokens, capacity.max_num_seqs
    samples = sequences * capacity.max_query_len
    graph_tokens = min(defaults.max_graph_tokens, tokens)  # CUDA graphs have their own memory pools
    if graph_tokens:  # `overhead_bytes` covers the decode graphs' pool only for a batch of the default size.
        graph_tokens += max(min(samples, tokens) - defaults.max_num_seqs, 0)
    graphs = step * graph_tokens // tokens
    logit_rows = max(samples, PROMPT_LOGITS_TILE)
    sampling = costs.vocab_size * (BYTES_PER_LOGIT * logit_rows + PROCESSOR_BYTES * sequences)
    if capacity.processed_logprobs:
        sampling += processed_logits_bytes(samples, costs.vocab_size)
    ngram_history = 4 * sequences * capacity.max_model_len if capacity.max_query_len > 1 else 0
    return step + graphs + sampling + ngram_history + defaults.overhead_bytes


def _window_pool_pages(pool: Pool, capacity: Capacity) -> int:
    """The pages of a windowed pool that one worker needs, for its sequences and for two prefill chunks in flight."""
    sequences, num_drafts = capacity.max_num_seqs, capacity.max_query_len - 1
    draft_pages = pool.pages_for(sequences * DRAFT_STEPS * num_drafts)
    return sequences * WINDOWS_PER_SEQUENCE * pool.window_pages + draft_pages + 2 * _chunk_pages(pool, capacity)


def _chunk_pages(pool: Pool, capacity: Capacity) -> int:
    """The most pages of a sliding-window pool that one sequence uses during a step."""
    return WINDOWS_PER_CHUNK * pool.window_pages + pool.scratch_for(pool.pages_for(capacity.max_num_batched_tokens))
