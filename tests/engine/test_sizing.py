import pytest

from baton_runtime.errors import StartupError
from baton_runtime.settings import WorkerSettings
from baton_workers.engine.sizing import GIB, GPU, Costs, fit_context, plan

COSTS = Costs(vocabulary=1000, max_positions=160_000, weights=30 * GIB, page=3 << 20, step=lambda s: s.tokens << 18)


def sizes(**flags):
    settings = WorkerSettings(cluster_secret="x", **flags)
    planned = plan(settings, COSTS, 80 * GIB, 1, GPU)
    return fit_context(settings, planned, planned.pages)


def test_workers_that_share_a_device_agree_on_pages_that_fit_beside_all_their_weights():
    prefill, decode = (sizes(role=role, workers_per_device=2) for role in ("prefill", "decode"))
    assert prefill.pages == decode.pages
    assert prefill.tokens > decode.tokens
    assert 5 * GIB < prefill.pages * COSTS.page < 80 * GIB - 2 * (COSTS.weights + COSTS.step(prefill))


def test_the_default_context_shrinks_to_the_cache():
    assert (sizes().context, sizes(num_pages=10).context) == (160_000, 640)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workers_per_device": 3}, "does not fit: 3 x 30.0 GiB of weights"),
        ({"num_pages": 10**6}, "--num-pages 1000000 does not fit"),
        ({"max_model_len": 160_001}, "more than the model's 160000"),
        ({"max_model_len": 641, "num_pages": 10}, "needs 11 pages, and the cache has 10"),
    ],
)
def test_what_cannot_fit_stops_the_start(flags, message):
    with pytest.raises(StartupError, match=message):
        sizes(**flags)
