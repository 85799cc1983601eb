"""Which CUDA graphs a step replays. The mock GPU's graphs run nothing, and only record their replays."""

import contextlib
from unittest import mock

import msgspec
import numpy as np
import pytest

from baton_runtime.settings.commands import WorkerSettings
from baton_workers.capacity.sizing import Capacity
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, StepPlan
from baton_workers.models.families import family_of
from baton_workers.runner.startup import capture_graphs
from baton_workers.runner.warm_up import WarmUp
from tests.compiling.test_architectures import V4, V32, V41

fake_gpu = pytest.importorskip("testkit.fake_gpu")


@contextlib.contextmanager
def captured(config):
    """Yields the runner, the model's depth, the memory pool of each replayed graph, and the kernels run eagerly."""
    replayed, launched, settings, family = [], [], WorkerSettings(cluster_secret="x"), family_of(config)

    def capture(graph, pool, **_):
        graph.replay = lambda: replayed.append(pool)
        return contextlib.nullcontext()

    with (
        fake_gpu.pretend(fake_gpu.GPUS["sm_90"]),
        mock.patch("triton.runtime.JITFunction.run", lambda kernel, *_, **__: launched.append(kernel)),
        mock.patch.multiple("torch.cuda", CUDAGraph=mock.Mock, graph=capture, graph_pool_handle=object),
        mock.patch("baton_workers.runner.graphs.CAPTURE_SIZES", (128, 2048)),
    ):
        runner, _, capacity = fake_gpu.load_runner(family, settings)
        capture_graphs(settings, runner, capacity, contextlib.nullcontext, family.captures_full_budget)
        launched.clear()
        yield runner, len(family.layers), replayed, launched


def prefill(tokens, needed_windows=(), pausable=False):
    chunk = Chunk(0, 0, np.zeros(tokens, np.int32), True, 0, NO_TOKENS, needed_windows)
    return StepPlan([], [], [], [chunk], tokens, pausable=pausable)


def test_a_paused_step_replays_a_graph_for_each_layer_and_decode_steps_use_other_memory():
    with captured(V32) as (runner, layers, replayed, launched):
        runner.launch(prefill(1500, pausable=True))
        while not runner.run_layer():
            runner.launch(StepPlan([], [], [1, 2], [], 100))
    assert len(replayed) == 2 * layers - 1 and not launched
    assert len(set(replayed[::2])) == len(set(replayed[1::2])) == 1 and replayed[0] is not replayed[1]


@pytest.mark.parametrize(("config", "largest"), [(V32, 2048), (V4, 4096), (V41, 2048)], ids=["v32", "v4", "v41"])
def test_a_step_runs_eagerly_only_if_it_is_too_large_for_the_familys_graphs_or_skips_layers(config, largest):
    with captured(config) as (runner, layers, replayed, launched):
        for plan, graphs in [
            (prefill(128), 1),
            (prefill(129), layers),
            (prefill(largest), layers),
            *([(prefill(largest + 1), 0)] if config is not V4 else []),
            *([(prefill(1500, needed_windows=((1400, 1500),)), 0)] if config is V41 else []),
        ]:
            replayed.clear()
            launched.clear()
            runner.launch(plan)
            assert (len(replayed), bool(launched)) == (graphs, not graphs)


@pytest.mark.parametrize(("config", "has_sampled_rows"), [(V32, True), (V41, False)], ids=["v32", "v41"])
def test_the_last_piece_runs_all_tokens_only_if_the_step_needs_them(config, has_sampled_rows):
    def has_all_hidden(**changes):
        plan = prefill(500)
        plan.chunks[0] = msgspec.structs.replace(plan.chunks[0], **changes)
        return runner._launch_forward(plan).has_all_hidden

    with captured(config) as (runner, _, _, launched):
        assert has_all_hidden() != has_sampled_rows
        assert not has_all_hidden(do_sample=False)
        assert has_all_hidden(do_sample=False, targets=np.zeros(500, np.int32))
        assert not launched


@pytest.mark.parametrize(("max_model_len", "budget"), [(8192, 8192), (2048, 8192), (2048, 4000), (1000, 2500)])
def test_the_warm_up_runs_a_step_that_is_too_large_for_a_graph_if_a_user_can(max_model_len, budget):
    runner, capacity = mock.Mock(), Capacity(100, 8, max_model_len, budget, max_num_seqs=16)
    WarmUp(runner, [], [], capacity, contextlib.nullcontext).compile_kernels(graph_tokens=2048)
    plans = [call.args[0] for call in runner.launch.call_args_list]
    assert 2048 < max(plan.shape.tokens for plan in plans) <= budget
    assert all(len(chunk.targets) for plan in plans for chunk in plan.chunks), "so that the last layer runs in full"
    assert all(plan.max_seq_len <= max_model_len for plan in plans)
