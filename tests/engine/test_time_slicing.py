"""The real engine loop and time slicer, on a mock GPU that runs asynchronously in virtual time."""

import itertools
import math
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from baton_workers.engine.interface import DrainState
from baton_workers.engine.loop import EngineLoop
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, StepPlan
from baton_workers.engine.time_slicing import GraphCost, TimeSlicer
from tests.engine.simulation import PLAIN_POOLS, WINDOWED_POOLS, SimClient, SimDevice, SimWorker, job

LAUNCH_SECONDS = 0.0005  # the host's time to launch a layer or a graph
TOKEN_SECONDS = 0.55e-6  # for each prefill token in each layer
DECODE_SECONDS = 0.0004  # for each layer


class VirtualGpu:
    """Implements `Runner`. Work queues up behind earlier work, and only waiting for it moves the host's clock."""

    def __init__(self, worker, layers):
        self.worker, self.layers = worker, layers
        self.now = self.free_at = self.busy_seconds = 0.0
        self.decode_ends, self.plans = [], []

    def _enqueue(self, plan, layers):
        seconds = layers * max(DECODE_SECONDS, TOKEN_SECONDS * plan.shape.tokens)
        self.now += LAUNCH_SECONDS
        self.free_at = max(self.free_at, self.now) + seconds
        self.busy_seconds += seconds

    def launch(self, plan):
        self.plans.append(plan)
        if plan.pausable:
            self._paused, self._layers_left = plan, self.layers
        else:
            self._enqueue(plan, self.layers)
            self._launched = plan

    def run_layer(self):
        self._enqueue(self._paused, 1)
        self._layers_left -= 1
        self._launched = self._paused
        return not self._layers_left

    def sample(self, masks):
        plan, end = self._launched, self.free_at
        if plan.decode_slots:
            self.decode_ends.append(end)

        def results():
            self.now = max(self.now, end)
            return self.worker.compute(plan)

        return results

    def start_timer(self):
        gpu, start = self, max(self.now, self.free_at)

        class Timer:
            def stop(self):
                self.end = gpu.free_at

            def seconds(self):
                gpu.now = max(gpu.now, self.end)
                return self.end - start

        return Timer()


class Neighbour:
    """Implements `GpuLock` beside a decode worker, which runs a step at each handover unless it is idle."""

    def __init__(self, gpu, allowed_seconds):
        self.gpu, self.allowed_seconds, self.slices = gpu, allowed_seconds, []
        self._granted_at = 0.0

    def acquire(self, slice_seconds, meanwhile):
        gpu = self.gpu
        if self.allowed_seconds is not None:
            self.slices.append(gpu.free_at - self._granted_at)
            self._granted_at = gpu.now = gpu.free_at = max(gpu.now, gpu.free_at) + gpu.layers * DECODE_SECONDS
            meanwhile()
        return self.allowed_seconds

    def release(self):
        pass


def engine_loop(gpu, target_itl_ms=None, lock=None):
    worker = gpu.worker

    def deliver(_):
        for seq_id in worker.device.manager.preemptions.take_unsent(worker.name):
            worker.scheduler.preempt(seq_id)

    graph_cost = GraphCost(2048, 0, gpu.layers * TOKEN_SECONDS)
    slicer = TimeSlicer(target_itl_ms, graph_cost, lock, lambda *values: list(values), gpu.start_timer)
    inbox = SimpleNamespace(deliver=deliver, drain_state=DrainState.SERVING)
    return EngineLoop(inbox, worker.scheduler, gpu, worker.dispatch, None, slicer)


def prefill_beside_a_stream(layers, prompts, target_itl_ms=None, streams=1):
    worker = SimWorker("both", SimDevice(1000), max_tokens=8192, max_sequences=8)
    loop = engine_loop(gpu := VirtualGpu(worker, layers), target_itl_ms)
    clients = [SimClient([job([1, 2, 3], 1000)], worker) for _ in range(streams)]
    for _ in range(6):
        loop.step()
    gpu.plans.clear()
    for index, length in enumerate(prompts):
        clients.append(SimClient([job([index] * length, 1)], worker))
    while not all(client.done for client in clients[streams:]):
        loop.step()
    assert all(client.is_right for client in clients[streams:])
    return gpu


@pytest.mark.parametrize(
    ("layers", "target_itl_ms", "itl_ms"),
    [(20, None, 35), (61, None, 4 * 61 * 0.4), (20, 20, 20), (61, 60, 60)],
)
def test_the_itl_comes_within_a_layer_of_its_target_and_the_gpu_never_idles(layers, target_itl_ms, itl_ms):
    gpu = prefill_beside_a_stream(layers, [20_000, 8000, 1500, 300], target_itl_ms)
    longest_ms = 1000 * max(later - earlier for earlier, later in itertools.pairwise(gpu.decode_ends))
    assert itl_ms - 1000 * 8192 * TOKEN_SECONDS < longest_ms < itl_ms + 1e-6
    assert gpu.free_at - gpu.busy_seconds == pytest.approx(LAUNCH_SECONDS)


def test_a_target_below_a_decode_step_still_lets_prefill_run_a_layer_at_a_time():
    gpu = prefill_beside_a_stream(20, [8000], target_itl_ms=1)
    assert [plan.pausable for plan in gpu.plans[:21]] == [False, True] + [False] * 19


@pytest.mark.parametrize(
    ("tokens", "target_itl_ms", "streams", "pauses"),
    [(2000, None, 1, False), (2000, 20, 1, True), (100, 1, 1, False), (8000, None, 1, True), (8000, 1, 0, False)],
)
def test_a_step_pauses_only_if_it_would_delay_a_stream_beyond_the_target(tokens, target_itl_ms, streams, pauses):
    gpu = prefill_beside_a_stream(20, [tokens], target_itl_ms, streams)
    (prefill,) = [plan for plan in gpu.plans if plan.chunks]
    assert prefill.pausable == pauses
    assert len(prefill.decode_slots) == (0 if pauses else streams)


def test_without_prefill_few_decode_steps_are_timed_and_the_slices_still_follow_them():
    worker = SimWorker("both", SimDevice(1000), max_tokens=8192)
    gpu = VirtualGpu(worker, layers=20)
    gpu.start_timer = mock.Mock(wraps=gpu.start_timer)
    loop = engine_loop(gpu)
    SimClient([job([1, 2, 3], 1000)], worker)
    for step in range(160):
        gpu.layers = 20 if step < 80 else 61  # as if the batch had grown
        loop.step()
    assert gpu.start_timer.call_count < 160 / 10
    assert loop._slicer._own_slice_seconds() == pytest.approx(3 * 61 * DECODE_SECONDS)


def prefill_beside_a_worker(allowed_seconds, prompts):
    worker = SimWorker("prefill", SimDevice(1000), max_tokens=8192)
    gpu = VirtualGpu(worker, layers=61)
    loop = engine_loop(gpu, lock=(neighbour := Neighbour(gpu, allowed_seconds)))
    for index, length in enumerate(prompts):
        client = SimClient([job([index] * length, 1)], worker)
        while not client.done:
            loop.step()
    return gpu, neighbour.slices


@pytest.mark.parametrize(("allowed_seconds", "graph_pauses"), [(0.02, True), (0.075, False)])
def test_a_prefill_worker_keeps_to_the_time_slice_that_the_waiting_worker_allows(allowed_seconds, graph_pauses):
    gpu, slices = prefill_beside_a_worker(allowed_seconds, [16_384, 2000])
    assert allowed_seconds - 8192 * TOKEN_SECONDS < max(slices) < allowed_seconds + LAUNCH_SECONDS
    assert [plan.pausable for plan in gpu.plans] == [True, True, graph_pauses]


def test_beside_an_idle_worker_a_prefill_keeps_its_graph_and_the_gpu_never_idles():
    gpu, _ = prefill_beside_a_worker(None, [2 * 8192 + 2000])
    assert [plan.pausable for plan in gpu.plans] == [True, True, False]
    assert gpu.free_at - gpu.busy_seconds == pytest.approx(LAUNCH_SECONDS)


def test_the_cost_of_a_graph_is_predicted_from_three_measurements():
    def true_seconds(start, count):
        return 0.01 + count * (1e-5 + start * 4e-10)

    def predicted(*chunks):
        made = [Chunk(0, start, np.zeros(count, np.int32), True, 0, NO_TOKENS) for start, count in chunks]
        return GraphCost.measure(2048, 132_000, true_seconds).seconds(StepPlan([], [], [], made, 1))

    assert predicted((96_000, 1500)) == pytest.approx(true_seconds(96_000, 1500))
    assert predicted((0, 500), (50_000, 500)) == pytest.approx(true_seconds(0, 500) + true_seconds(50_000, 500) - 0.01)
    assert predicted((0, 2049)) == math.inf


@pytest.mark.parametrize("pools", [PLAIN_POOLS, WINDOWED_POOLS], ids=["plain", "windowed"])
@pytest.mark.parametrize("seed", range(6))
def test_aborts_and_preemptions_between_the_layers_of_a_step_change_no_token_and_leak_no_page(seed, pools):
    generator, device = random.Random(seed), SimDevice(14, pools)
    worker = SimWorker("both", device, max_tokens=300, max_sequences=4, query_len=1 + seed % 3)
    gpu, clients = VirtualGpu(worker, layers=4), []
    loop = engine_loop(gpu, target_itl_ms=1)
    for iteration in range(20_000):
        device.now += 0.01
        running = [client for client in clients if not client.done]
        if len(clients) == 40 and not running:
            break
        if len(clients) < 40 and len(running) < 6 and generator.random() < 0.3:
            prompt = generator.choices(range(50), k=generator.choice([5, 140, 200, 450]))
            clients.append(SimClient([job(prompt, generator.randint(1, 70))], worker))
        if running and iteration % 23 == 0:
            generator.choice(running).abort()
        loop.step()
    for _ in range(6):
        loop.step()
    assert all(client.done and client.is_right for client in clients)
    assert sum(plan.pausable for plan in gpu.plans) > 3
    assert device.pages_in_use == 0
