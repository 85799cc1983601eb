from dataclasses import replace

import pytest

from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache.pools import Pool, Window
from baton_workers.capacity.sizing import (
    CPU_DEFAULTS,
    GIB,
    GPU_DEFAULTS,
    ModelCosts,
    fit_to_cache,
    plan_memory,
    require_window_pages,
)

POOL = Pool("rows", layers=(0, 1, 2), row_bytes=1 << 14, page_rows=64)
COSTS = ModelCosts(
    vocab_size=1000,
    max_positions=160_000,
    weight_bytes=30 * GIB,
    pools=[POOL],
    step_bytes=lambda c: c.max_num_batched_tokens << 18,
)


def capacity(**flags):
    settings = WorkerSettings(cluster_secret="x", **flags)
    planned, _ = plan_memory(settings, COSTS, 80 * GIB, 1, GPU_DEFAULTS)
    return fit_to_cache(settings, planned, planned.num_pages, POOL.page_tokens)


def test_workers_that_share_a_device_agree_on_pages_that_fit_beside_all_their_weights():
    prefill, decode = (capacity(role=role, workers_per_device=2) for role in ("prefill", "decode"))
    assert prefill.num_pages == decode.num_pages
    assert prefill.max_num_batched_tokens > decode.max_num_batched_tokens
    assert (
        5 * GIB < prefill.num_pages * POOL.page_bytes < 80 * GIB - 2 * (COSTS.weight_bytes + COSTS.step_bytes(prefill))
    )


def test_a_colocated_worker_takes_long_steps_only_if_they_can_pause():
    def step_tokens(defaults, **flags):
        settings = WorkerSettings(cluster_secret="x", role="both", **flags)
        return plan_memory(settings, COSTS, 80 * GIB, 1, defaults)[0].max_num_batched_tokens

    assert step_tokens(GPU_DEFAULTS) == 8192
    assert (step_tokens(CPU_DEFAULTS), step_tokens(CPU_DEFAULTS, target_itl_ms=200)) == (256, 1024)


def test_weights_that_the_workers_share_count_once():
    settings = WorkerSettings(cluster_secret="x", workers_per_device=3)
    planned, _ = plan_memory(settings, replace(COSTS, shared_weight_bytes=29 * GIB), 80 * GIB, 1, GPU_DEFAULTS)
    assert 20 * GIB < planned.num_pages * POOL.page_bytes < (80 - 32) * GIB


def test_enforce_eager_gives_the_graphs_memory_to_a_cache_that_no_other_worker_shares():
    assert capacity(enforce_eager=True).num_pages > capacity().num_pages
    assert capacity(enforce_eager=True, workers_per_device=2).num_pages == capacity(workers_per_device=2).num_pages


def test_the_decode_graphs_of_a_large_batch_take_their_memory_from_the_cache():
    graph_bytes = (2048 - 128) << 18
    assert (capacity().num_pages - capacity(max_num_seqs=2048).num_pages) * POOL.page_bytes > graph_bytes


def test_processed_logprobs_take_their_memory_from_the_cache():
    assert capacity(logprobs_mode="processed_logprobs").num_pages < capacity().num_pages


def test_the_default_context_shrinks_to_the_cache():
    assert (capacity().max_model_len, capacity(num_pages=10).max_model_len) == (160_000, 640)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workers_per_device": 3}, "does not fit: 90.0 GiB of weights"),
        ({"num_pages": 10**6}, "--num-pages 1000000 does not fit"),
        ({"max_model_len": 160_001}, "more than the model's 160000"),
        ({"max_model_len": 641, "num_pages": 10}, "needs 11 pages, and the cache has 10"),
    ],
)
def test_what_cannot_fit_fails_at_startup(flags, message):
    with pytest.raises(StartupError, match=message):
        capacity(**flags)


def test_full_context_pools_grow_with_the_cache_and_a_window_pool_with_the_batch():
    entries = Pool("entries", (0,), row_bytes=584, page_rows=64, row_tokens=4)
    window = Pool("window", (0,), row_bytes=584, page_rows=64, window=Window(lookback=127))
    costs = replace(COSTS, pools=[POOL, entries, window])

    def pages(**flags):
        return plan_memory(WorkerSettings(cluster_secret="x", **flags), costs, 80 * GIB, 1, GPU_DEFAULTS)[1]

    small, large, wide = pages(num_pages=10), pages(num_pages=20), pages(num_pages=10, max_num_seqs=256)
    assert (small[:2], large[:2], wide[:2]) == ((40, 10), (80, 20), (40, 10))
    assert 128 * 3 + 8192 // 64 <= small[2] == large[2] < wide[2]


def test_a_state_pool_has_pages_for_the_drafts_of_every_sequence():
    state = Pool("state", (0,), row_bytes=4096, page_rows=8, window=Window(lookback=4, step=4))

    def pages(**flags):
        settings = WorkerSettings(cluster_secret="x", max_num_seqs=128, **flags)
        return plan_memory(settings, replace(COSTS, pools=[POOL, state]), 80 * GIB, 1, GPU_DEFAULTS)[1][1]

    # Two steps in flight verify five drafts each, and DSpark writes five more positions.
    assert pages(speculative_config='{"method": "dspark"}') - pages() == 128 * 15 // 8


def test_what_a_step_adds_to_a_window_pool_does_not_grow_with_the_layers():
    def added_bytes(layers):
        state = Pool("state", tuple(range(layers)), row_bytes=4096, page_rows=8, window=Window(step=128))
        small, large = (
            plan_memory(
                WorkerSettings(cluster_secret="x", max_num_batched_tokens=tokens), costs, 80 * GIB, 1, GPU_DEFAULTS
            )[1][1]
            for costs in [replace(COSTS, pools=[POOL, state])]
            for tokens in (1024, 9216)
        )
        return (large - small) * state.page_bytes

    assert added_bytes(1) == added_bytes(32) == 2 * 8192 * 4096


def test_a_cache_whose_window_pools_could_never_hold_a_step_is_refused():
    window = Pool("window", (0, 1), row_bytes=584, page_rows=64, window=Window(lookback=127))
    require_window_pages(capacity(role="prefill"), [POOL, window], [1, 82])
    with pytest.raises(StartupError, match="pool of window is too small for steps of 8192 tokens"):
        require_window_pages(capacity(role="prefill"), [POOL, window], [1, 81])
