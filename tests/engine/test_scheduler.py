"""The scheduler gives the right tokens and leaks no pages, under preemption, handoffs and aborts."""

import hashlib
import random
from types import SimpleNamespace

import pytest

from baton_protocol.errors import ApiError
from baton_workers.cache import keys
from baton_workers.engine import scheduler
from tests.engine.simulation import (
    PLAIN_POOLS,
    VOCABULARY,
    WINDOWED_POOLS,
    SimClient,
    SimDevice,
    SimWorker,
    expected,
    job,
)


def disturb(request, rng):
    roll = rng.random()
    if roll < 0.001:
        request.abort()
    elif request.can_hand_off:
        if roll < 0.1:  # A lease is lost.
            request.worker.scheduler.abort(rng.choice(request.sequences).seq_id)
        request.hand_off()
    elif roll < 0.005:
        request.suspend()
    elif roll < 0.1:
        request.resume()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("pools", "query_len"), [(PLAIN_POOLS, 1), (PLAIN_POOLS, 3), (WINDOWED_POOLS, 1), (WINDOWED_POOLS, 3)]
)
def test_any_interleaving_in_a_tight_cache_gives_the_right_tokens_and_leaks_nothing(
    pools, query_len, seed, monkeypatch
):
    """Time stands still, so no deadlock is broken by a deadline."""
    monkeypatch.setattr(scheduler, "SUSPEND_SECONDS", 0)
    rng = random.Random(seed)
    device = SimDevice(rng.choice([6, 9, 14]), pools, host_pages=30 * (seed % 2))
    workers = [SimWorker(name, device, rng.choice([3, 50, 200]), rng.randint(1, 5), query_len) for name in "pqde"]
    prefixes = [rng.choices(range(VOCABULARY), k=200) for _ in range(3)]
    requests = []
    for _ in range(200_000):
        active = [request for request in requests if not request.done]
        if len(requests) == 20 and not active:
            break
        if len(requests) < 20 and rng.random() < 0.05:
            prompts = [rng.choice(prefixes)[: rng.choice([1, 63, 64, 65, 128, 190])] for _ in range(2)]
            fields = {
                "stop_tokens": frozenset(rng.choice([[], [], [3]])),
                "priority": rng.choice([0, 0, -1, 1]),
                "prompt_logprobs": rng.random() < 0.2,
            }
            count, max_tokens = rng.choice([1, 1, 1, 2, 5]), rng.choice([1, 2, 70, 150])
            jobs = [job(rng.choice(prompts), max_tokens, **fields) for _ in range(count)]
            requests.append(SimClient(jobs, rng.choice(workers[:2]), rng.choice(workers[2:])))
        if active:
            disturb(rng.choice(active), rng)
        if rng.random() < 0.05:
            device.copy(succeeds=rng.random() < 0.8)
        worker = rng.choice(workers)
        rng.choice([worker.launch, worker.complete])()
    assert all(request.done for request in requests), "deadlock"
    for request in requests:
        assert request.is_right
        if request.jobs[0].prompt_logprobs and not request.aborted:
            assert request.prompt_logprobs == [one.prompt[1:].tolist() for one in request.jobs]
    for worker in workers:
        worker.run(2)
    while device.manager.host.loads:
        device.copy()
    assert (device.pages_in_use, device.manager.allocations, device.manager.leases) == (0, {}, {})


def test_the_decode_worker_does_not_compute_a_claimed_prompt():
    device = SimDevice(8)
    prefill, decode = SimWorker("p", device), SimWorker("d", device)
    request = SimClient([job(range(150), 3)], prefill, decode)
    prefill.run()
    request.hand_off()
    decode.run()
    assert (prefill.computed, decode.computed) == ([[64], [64], [22]], [[1], [1]])
    assert request.is_right


@pytest.mark.parametrize("pools", [PLAIN_POOLS, WINDOWED_POOLS])
@pytest.mark.parametrize(("succeeds", "computed"), [(True, 44), (False, 300)])
def test_steps_continue_while_a_prefix_loads_from_host_memory(pools, succeeds, computed):
    device = SimDevice(9, pools, host_pages=40)
    worker = SimWorker("w", device, max_tokens=512)
    for first in range(4):
        SimClient([job([first] * 300, 1)], worker)
        worker.run(3)
        device.copy()
    stream, returning = SimClient([job([5], 40)], worker), SimClient([job([0] * 300, 1)], worker)
    worker.plans.clear()
    worker.run(10)
    assert (len(stream.tokens[0]), returning.tokens) == (10, [[]])
    device.copy(succeeds)
    worker.run(40)
    assert returning.done and stream.is_right and returning.is_right
    assert sum(len(chunk.tokens) for plan in worker.plans for chunk in plan.chunks) == 1 + computed


def test_a_full_cache_preempts_the_youngest_and_both_finish():
    worker, outputs = SimWorker("d", SimDevice(4)), ([], [])
    jobs = [job([token] * 60, 120) for token in (1, 2)]
    for one, sink in zip(jobs, outputs, strict=True):
        worker.submit(one, sink.append)
    worker.run(400)
    assert worker.preemptions > 0
    assert [[output.token for output in sink] for sink in outputs] == [expected(one) for one in jobs]


@pytest.mark.parametrize(
    ("length", "fields", "cached"),
    [(130, {}, 128), (128, {}, 64), (130, {"cache_salt": "other"}, 0), (130, {"prompt_logprobs": True}, 0)],
)
def test_a_duplicate_prompt_waits_for_the_first_ones_pages_and_reports_them_as_cached(length, fields, cached):
    worker, outputs = SimWorker("p", SimDevice(16), max_tokens=512), []
    worker.submit(job(range(length), 1), outputs.append)
    worker.submit(job(range(length), 1, **fields), outputs.append)
    worker.run()
    assert [output.cached_tokens for output in outputs] == [0, cached]


def test_a_claimed_sequence_is_not_overtaken_by_later_arrivals():
    device = SimDevice(16)
    prefill, decode = SimWorker("p", device), SimWorker("d", device, max_sequences=1)
    request = SimClient([job(range(70), 2)], prefill, decode)
    prefill.run()
    request.hand_off()
    decode.submit(job([1, 2, 3]), lambda _: None)
    decode.run(1)
    assert request.done


def test_a_failing_grammar_ends_its_own_job_only():
    class Broken:
        def token_bitmasks(self, drafts):
            raise ApiError(400, "too complex")

    device, failed, fine = SimDevice(8), [], []
    worker = SimWorker("d", device)
    worker.submit(job([1, 2]), failed.append).constraint = Broken()
    worker.submit(job([3, 4]), fine.append)
    worker.run()
    assert [error.status for error in failed] == [400]
    assert [output.token for output in fine] == expected(job([3, 4]))
    assert device.pages_in_use == 0


def test_an_abort_that_races_with_the_handoff_ends_the_lease():
    device, outputs = SimDevice(8), []
    worker = SimWorker("p", device)
    sequence = worker.submit(job(range(70), hand_off=True), outputs.append)
    worker.run()
    assert (outputs[0].finish, device.pages_in_use) == ("hand_off", 2)
    worker.scheduler.abort(sequence.seq_id)
    assert device.pages_in_use == 0


@pytest.mark.parametrize("prompt_len", [10, 640])
def test_a_running_sequence_hashes_each_token_once_and_its_blocks_are_found_later(prompt_len, monkeypatch):
    hashed_bytes = 0

    class CountingSha256:
        def __init__(self, data=b""):
            self._state = hashlib.sha256(data)
            self.digest, self.hexdigest = self._state.digest, self._state.hexdigest

        def update(self, data):
            nonlocal hashed_bytes
            hashed_bytes += memoryview(data).nbytes
            self._state.update(data)

    monkeypatch.setattr(keys, "hashlib", SimpleNamespace(sha256=CountingSha256))
    worker, outputs = SimWorker("w", SimDevice(32)), []
    worker.submit(first := job(range(prompt_len), 1281 - prompt_len), outputs.append)
    worker.launch()
    hashed_bytes = 0  # Admission has hashed the prompt to look it up.
    worker.run(1300)
    assert hashed_bytes == 1280 * first.prompt.itemsize
    worker.submit(job([*first.prompt, *(output.token for output in outputs)], 1), outputs.append)
    worker.run(2)
    assert outputs[-1].cached_tokens == 1280


def test_a_sequence_that_loses_its_slot_to_a_loading_prompt_leaves_the_step():
    device = SimDevice(9, host_pages=40)
    worker = SimWorker("w", device, max_tokens=512, max_sequences=2)
    for first in range(4):
        SimClient([job([first] * 300, 1)], worker)
        worker.run(3)
        device.copy()
    choices = SimClient([job([5], 40, request_id="two choices") for _ in range(2)], worker)
    worker.run(3)
    returning = SimClient([job([0] * 300, 1)], worker)
    worker.run(1)
    assert worker.preemptions == 1 and worker.computed[-1] == [1]
    device.copy()
    worker.run(100)
    assert returning.done and choices.is_right and returning.is_right
