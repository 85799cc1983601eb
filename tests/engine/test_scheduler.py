import random
from dataclasses import replace

import pytest

from baton_protocol.errors import ApiError
from baton_workers.engine import scheduler
from tests.engine.simulation import ONE_KIND, VOCABULARY, WITH_TAILS, Device, Worker, expected, job


class Request:
    """A job taken through a prefill worker and then a decode worker, as the router would."""

    def __init__(self, job, prefill, decode):
        self.job, self.decode, self.tokens = job, decode, []
        self.lease, self.done, self.aborted = None, False, False
        self.worker, self.sequence = prefill, prefill.submit(replace(job, hand_off=True), self.receive)

    def receive(self, output):
        self.tokens.append(output.token)
        self.lease, self.done = output.lease, output.finish in ("stop", "length")

    def hand_off(self):
        second = replace(self.job, generated=tuple(self.tokens), lease=self.lease)
        self.lease, self.worker, self.sequence = None, self.decode, self.decode.submit(second, self.receive)

    def abort(self):
        self.worker.scheduler.abort(self.sequence.number)
        self.worker.scheduler.end_leases(self.job.request_id)
        self.lease, self.done, self.aborted = None, True, True


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("pools", "width"), [(ONE_KIND, 1), (ONE_KIND, 3), (WITH_TAILS, 1), (WITH_TAILS, 3)])
def test_any_interleaving_in_a_tight_cache_gives_the_right_tokens_and_leaks_nothing(pools, width, seed):
    chance = random.Random(seed)
    device = Device(chance.choice([6, 9, 14]), pools)
    workers = [Worker(name, device, chance.choice([3, 50, 200]), chance.randint(1, 5), width) for name in "pqde"]
    stems = [chance.choices(range(VOCABULARY), k=200) for _ in range(3)]
    requests = []
    for _ in range(200_000):
        active = [request for request in requests if not request.done]
        if len(requests) == 20 and not active:
            break
        if len(requests) < 20 and chance.random() < 0.05:
            prompt = chance.choice(stems)[: chance.choice([1, 63, 64, 65, 128, 190])]
            new = job(
                prompt,
                chance.choice([1, 2, 70, 150]),
                request_id=str(len(requests)),
                stop_tokens=frozenset(chance.choice([[], [], [3]])),
            )
            requests.append(Request(new, chance.choice(workers[:2]), chance.choice(workers[2:])))
        if active and (request := chance.choice(active)):
            if chance.random() < 0.001:
                request.abort()
            elif request.lease:
                if chance.random() < 0.1:
                    request.worker.scheduler.abort(request.sequence.number)
                request.hand_off()
        worker = chance.choice(workers)
        chance.choice([worker.launch, worker.complete])()
    assert all(request.done for request in requests), "deadlock"
    for request in requests:
        assert request.tokens == expected(request.job)[: len(request.tokens) if request.aborted else None]
    for worker in workers:
        worker.run(2)
    assert (device.pages_in_use, device.ledger.holds, device.ledger.leases) == (0, {}, {})


def computed(worker):
    return [[1] * len(plan.decode_rows) + [len(chunk.tokens) for chunk in plan.chunks] for plan in worker.plans]


def test_the_decode_worker_does_not_compute_an_adopted_prompt():
    device = Device(8)
    prefill, decode = Worker("p", device), Worker("d", device)
    request = Request(job(range(150), 3), prefill, decode)
    prefill.run()
    request.hand_off()
    decode.run()
    assert (computed(prefill), computed(decode)) == ([[64], [64], [22]], [[1], [1]])
    assert request.tokens == expected(request.job)


def test_a_full_cache_preempts_the_youngest_and_both_finish():
    worker, outputs = Worker("d", Device(4)), ([], [])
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
def test_a_twin_waits_for_the_first_ones_pages_and_reports_them_as_cached(length, fields, cached):
    worker, outputs = Worker("p", Device(16), max_tokens=512), []
    worker.submit(job(range(length), 1), outputs.append)
    worker.submit(job(range(length), 1, **fields), outputs.append)
    worker.run()
    assert [output.cached_tokens for output in outputs] == [0, cached]


def test_an_adopted_sequence_is_not_passed_by_later_arrivals():
    device = Device(16)
    prefill, decode = Worker("p", device), Worker("d", device, max_sequences=1)
    request = Request(job(range(70), 2), prefill, decode)
    prefill.run()
    request.hand_off()
    decode.submit(job([1, 2, 3]), lambda _: None)
    decode.run(1)
    assert request.done


@pytest.mark.parametrize("choices", [1, 3])
def test_a_short_prompt_does_not_wait_for_the_whole_of_a_long_one(choices):
    worker = Worker("p", Device(16))
    for _ in range(choices):
        worker.submit(job([1] * 500, 1), lambda _: None)
    worker.run(1)
    worker.submit(job([2] * 10, 1), lambda _: None)
    worker.run(1)
    assert computed(worker) == [[64], [10, 54]]


def test_choices_that_do_not_fit_together_do_not_wait_for_their_own_leases(monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", -1)
    worker, outputs = Worker("p", Device(4)), []
    for token in range(3):
        worker.submit(job([token] * 150, hand_off=True), outputs.append)
    worker.run()
    assert [output.finish for output in outputs] == ["hand_off"] * 3


def test_a_failing_grammar_ends_its_own_job_only():
    class Broken:
        def allowed(self):
            raise ApiError(400, "too complex")

    device, failed, fine = Device(8), [], []
    worker = Worker("d", device)
    worker.submit(job([1, 2]), failed.append).constraint = Broken()
    worker.submit(job([3, 4]), fine.append)
    worker.run()
    assert [error.status for error in failed] == [400]
    assert [output.token for output in fine] == expected(job([3, 4]))
    assert device.pages_in_use == 0


def test_an_abort_that_crosses_the_handoff_ends_the_lease():
    device, outputs = Device(8), []
    worker = Worker("p", device)
    sequence = worker.submit(job(range(70), hand_off=True), outputs.append)
    worker.run()
    assert (outputs[0].finish, device.pages_in_use) == ("hand_off", 2)
    worker.scheduler.abort(sequence.number)
    assert device.pages_in_use == 0
