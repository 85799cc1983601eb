"""The fairness bounds that docs/operations.md states, in steps of the simulation."""

import itertools
import math
import random
from collections import Counter

import pytest
from msgspec import msgpack

from baton_workers.cache.keys import BlockHasher
from baton_workers.cache.messages import ClaimedLease, RequestTag
from baton_workers.cache.paging.allocator import Allocator
from baton_workers.engine.scheduler import SUSPEND_SECONDS
from baton_workers.engine.sequence import PRIORITY_SECONDS, priority_offset, sequences_of
from tests.engine.simulation import (
    PLAIN_POOLS,
    STEP_SECONDS,
    VOCABULARY,
    WINDOWED_POOLS,
    SimClient,
    SimDevice,
    SimWorker,
    expected,
    job,
)

BUDGET = 512
IN_FLIGHT = 2  # the steps between planning a step and reading its tokens

_seeds = itertools.count()


def fresh(length, max_tokens=1, **fields):
    """A job whose prompt shares no page with any other."""
    return job(random.Random(next(_seeds)).choices(range(VOCABULARY), k=length), max_tokens, **fields)


class SimCluster:
    """A colocated worker, or a prefill and a decode worker on one cache. `step` runs one step of each."""

    def __init__(self, pages=2048, *, disaggregated=False, slots=32, pools=PLAIN_POOLS, step_seconds=STEP_SECONDS):
        self.device, self.step_seconds = SimDevice(pages, pools), step_seconds
        self.workers = [SimWorker(name, self.device, BUDGET, slots) for name in ("pd" if disaggregated else "w")]
        self.clients, self.loops, self.steps = [], {}, 0

    def send(self, *jobs):
        self.clients.append(SimClient(jobs, *self.workers))
        return self.clients[-1]

    def loop(self, make):
        """A client that sends its next request as soon as the last has ended."""
        self.loops[self.send(make())] = make

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            self.device.now += self.step_seconds
            for worker in self.workers:
                worker.step()
            self.clients = [client for client in self.clients if not client.done]
            for client in self.clients:
                if client.can_hand_off:
                    client.hand_off()
            for client in [client for client in self.loops if client.done]:
                self.loop(self.loops.pop(client))

    def steps_until(self, condition, max_steps=3000):
        start = self.steps
        while not condition():
            assert self.steps - start < max_steps
            self.step()
        return self.steps - start

    def steps_to_first_token(self, client):
        return self.steps_until(lambda: any(client.tokens))

    def finish(self):
        return self.steps_until(lambda: not self.clients)

    @property
    def tokens_computed(self):
        return sum(sum(step) for worker in self.workers for step in worker.computed)


def test_a_lone_prompt_gets_whole_steps():
    cluster = SimCluster()
    cluster.send(fresh(2000))
    cluster.finish()
    assert cluster.workers[0].computed == [[512], [512], [512], [464]]


def test_prompts_of_like_length_fill_every_step_and_end_one_after_the_other():
    cluster, rng = SimCluster(), random.Random(0)
    lengths = [rng.randint(1100, 2000) for _ in range(32)]
    clients = [cluster.send(fresh(length)) for length in lengths]
    for client, tokens in zip(clients, itertools.accumulate(lengths), strict=True):
        cluster.steps_to_first_token(client)
        assert cluster.steps == math.ceil(tokens / BUDGET) + 1
        assert len(cluster.device.manager.allocations) <= 3


def test_a_long_prompt_gets_half_of_each_step_among_looping_short_ones():
    cluster = SimCluster()
    for _ in range(5):
        cluster.loop(lambda: fresh(255))
    cluster.step(10)
    assert cluster.steps_to_first_token(cluster.send(fresh(2000))) <= 2 * (2000 + 5 * 255) / BUDGET + IN_FLIGHT


@pytest.mark.parametrize("choices", [1, 3])
def test_a_short_prompt_is_in_the_next_step_however_many_long_ones_wait(choices):
    cluster = SimCluster()
    for _ in range(2):
        cluster.send(*[fresh(8000)] * choices)
    cluster.step(3)
    assert cluster.steps_to_first_token(cluster.send(fresh(10))) == IN_FLIGHT


@pytest.mark.parametrize("seed", range(6))
def test_a_prompt_waits_at_most_twice_as_long_as_in_a_plain_queue_and_steps_stay_full(seed):
    cluster, rng = SimCluster(slots=BUDGET), random.Random(seed)
    worker, deadlines = cluster.workers[0], {}
    for _ in range(150):
        for _ in range(rng.choice([0, 0, 1, 2])):
            client = cluster.send(fresh(rng.choice([1, 10, 200, 510, 700, 3000])))
            ahead = sum(
                one.num_tokens - one.num_launched_tokens for other in cluster.clients for one in other.sequences
            )
            deadlines[client] = cluster.steps + math.ceil(2 * ahead / BUDGET) + 1
        left = sum(
            max(len(one.job.prompt) - one.num_launched_tokens, 0)
            for other in cluster.clients
            for one in other.sequences
        )
        cluster.step()
        assert not left or sum(worker.computed[-1]) == min(left, BUDGET)
        assert all(cluster.steps < deadlines[client] for client in cluster.clients)


@pytest.mark.parametrize("disaggregated", [False, True])
@pytest.mark.parametrize(
    "make_jobs",
    [
        lambda: [fresh(10, 2) for _ in range(1024)],
        lambda: [fresh(300, 2) for _ in range(200)],
        lambda: [fresh(100, 200)] * 96,
    ],
    ids=["1024 short prompts", "200 longer prompts", "96 choices"],
)
def test_one_large_request_does_not_delay_another(make_jobs, disaggregated):
    cluster = SimCluster(disaggregated=disaggregated)
    large = cluster.send(*make_jobs())
    while not large.done:
        cluster.step(7)
        small = cluster.send(fresh(10, 5))
        assert cluster.steps_until(lambda: small.done) <= 5 + 4 * IN_FLIGHT  # noqa: B023
        assert small.is_right
    assert large.is_right


def test_a_long_prompt_alternates_with_the_prompts_of_one_large_request():
    cluster = SimCluster()
    cluster.send(*[fresh(300) for _ in range(200)])
    cluster.loop(lambda: fresh(250))
    cluster.loop(lambda: fresh(250))
    cluster.step(5)
    assert cluster.steps_to_first_token(cluster.send(fresh(2000))) <= 2 * (2000 + 300 + 500) / BUDGET + IN_FLIGHT


def test_slots_are_shared_evenly_among_requests_that_want_more():
    cluster = SimCluster(slots=12)
    clients = []
    for slots_each in (12, 6, 4):
        clients.append(cluster.send(*[fresh(5, 100)] * 20))
        cluster.step(10)
        assert [len(client.sequences[0].group.running) for client in clients] == [slots_each] * len(clients)
    assert cluster.workers[0].preemptions == 6 + 4


@pytest.mark.parametrize("disaggregated", [False, True])
def test_choices_that_fill_the_cache_are_preempted_for_a_small_request(disaggregated):
    cluster = SimCluster(48, disaggregated=disaggregated)
    large = cluster.send(*[fresh(10, 400)] * 32)
    for _ in range(4):
        cluster.step(70)
        small = cluster.send(fresh(100, 5))
        assert cluster.steps_until(lambda: small.done) <= 32 + 5 + 2 * IN_FLIGHT  # noqa: B023
    cluster.finish()
    assert large.is_right


@pytest.mark.parametrize("pools", [PLAIN_POOLS, WINDOWED_POOLS])
def test_the_youngest_gives_up_its_pages_even_if_another_worker_has_it(pools):
    cluster = SimCluster(64, disaggregated=True, pools=pools)
    prefill, decode = cluster.workers
    older = cluster.send(fresh(126, 300))
    cluster.steps_until(lambda: len(older.tokens[0]) == 60)
    younger = cluster.send(fresh(58 * 64, 20))
    slowly = itertools.cycle([True] + [False] * 29)  # The stream must need pages while the prompt still has them.
    step, prefill.step = prefill.step, lambda: next(slowly) and step()
    assert cluster.steps_until(lambda: older.done) <= 240 + 3 * 30
    assert (prefill.preemptions, decode.preemptions) == (1, 0)
    cluster.finish()
    assert older.is_right
    assert younger.is_right


def test_a_request_keeps_its_age_across_the_handoff():
    cluster = SimCluster(16, disaggregated=True)
    older = cluster.send(fresh(200, 300))
    younger = SimClient([fresh(600, 300)], cluster.workers[1])
    cluster.clients.append(younger)
    cluster.steps_until(lambda: older.done or younger.done)
    assert older.done
    assert cluster.steps <= 300 + 4 * IN_FLIGHT


def test_a_handoff_gives_up_its_pages_while_its_grammar_is_still_compiled():
    device = SimDevice(8)
    worker = SimWorker("d", device, BUDGET)
    older = SimClient([fresh(10, 200)], worker)
    worker.run(1)
    (arriving,) = sequences_of(-1, [fresh(5 * 64, 2)], device.clock())
    worker.scheduler.register(arriving)
    claimed = device.manager.admit("d", -1, [], 6 * 64, RequestTag("handoff", device.clock()))
    worker.run(199 + IN_FLIGHT)
    assert (older.done, worker.preemptions) == (True, 0)
    outputs = []
    worker.receivers[-1] = outputs.append
    worker.scheduler.add(arriving, ClaimedLease(claimed.pages, 0.0, math.inf))
    worker.run()
    assert [output.token for output in outputs] == expected(arriving.job)
    assert device.pages_in_use == 0


def test_a_younger_lease_is_ended_for_a_running_stream():
    device = SimDevice(8)
    prefill, decode = SimWorker("p", device, BUDGET), SimWorker("d", device)
    older = SimClient([fresh(10, 200)], decode)
    decode.run(1)
    younger = SimClient([fresh(6 * 64, 2)], prefill, decode)
    prefill.run(1)
    assert len(device.manager.leases) == 1
    decode.run(199)
    assert (older.done, decode.preemptions) == (True, 0)
    younger.hand_off()
    decode.run()
    assert younger.is_right


def test_small_requests_overtake_one_that_waits_for_most_of_the_cache_and_do_not_starve_it():
    cluster = SimCluster(64, disaggregated=True)
    stream = cluster.send(fresh(1000, 100))
    cluster.step(5)
    large = cluster.send(fresh(50 * 64, 2))
    cluster.step(1)
    small = cluster.send(fresh(10, 5))
    assert cluster.steps_until(lambda: small.done) <= 5 + 2 * IN_FLIGHT
    for _ in range(20):
        cluster.loop(lambda: fresh(100, 30))
    cluster.steps_until(lambda: stream.done)
    assert cluster.steps_to_first_token(large) <= 2 * 50 * 64 / BUDGET + 2 * IN_FLIGHT


def test_prompts_that_do_not_fit_together_are_computed_once_and_without_waiting():
    cluster = SimCluster(8, disaggregated=True, step_seconds=0)
    client = cluster.send(*[fresh(10, 2) for _ in range(256)])
    assert cluster.finish() <= 256
    assert client.is_right
    assert cluster.tokens_computed == 256 * 11


def test_prompts_with_logprobs_that_do_not_fit_together_do_not_wait_for_their_own_leases():
    cluster = SimCluster(4, disaggregated=True, step_seconds=0)
    client = cluster.send(*[fresh(150, 3, prompt_logprobs=True) for _ in range(3)])
    cluster.finish()
    assert client.is_right
    assert client.prompt_logprobs == [one.prompt[1:].tolist() for one in client.jobs]


@pytest.mark.parametrize("length", [10, 1000])
def test_prompt_logprobs_are_computed_once_for_all_choices(length):
    cluster = SimCluster()
    client = cluster.send(*[fresh(length, 1, prompt_logprobs=True)] * 16)
    assert cluster.finish() <= 2 * math.ceil(length / BUDGET) + 3 * IN_FLIGHT
    assert client.prompt_logprobs == [client.jobs[0].prompt[1:].tolist()] * 16
    assert sum(len(chunk.targets) for plan in cluster.workers[0].plans for chunk in plan.chunks) == length - 1
    assert cluster.tokens_computed == length + 15 * (length % 64)


@pytest.mark.parametrize("slots", [1, 32])
def test_a_lower_priority_value_goes_first_even_if_its_prompt_is_longer(slots):
    cluster, order = SimCluster(slots=slots), []
    clients = {priority: cluster.send(fresh(1500 - 400 * priority, priority=priority)) for priority in (2, 0, 1, -3)}
    while len(order) < len(clients):
        cluster.step()
        order += [priority for priority, client in sorted(clients.items()) if client.done and priority not in order]
    assert order == [-3, 0, 1, 2]
    assert max(map(len, cluster.workers[0].computed)) <= 2


@pytest.mark.parametrize(("ours", "theirs"), [(1, 0), (0, -(2**63))])
def test_waiting_makes_up_for_any_priority(ours, theirs):
    cluster = SimCluster(step_seconds=1)
    for _ in range(4):
        cluster.loop(lambda: fresh(500, priority=theirs))
    waited = cluster.steps_to_first_token(cluster.send(fresh(10, priority=ours)))
    assert 0 < waited - (priority_offset(ours) - priority_offset(theirs)) <= 2 * 4 + IN_FLIGHT
    assert (priority_offset(1), priority_offset(-3)) == (PRIORITY_SECONDS, -2 * PRIORITY_SECONDS)


@pytest.mark.parametrize("pools", [PLAIN_POOLS, WINDOWED_POOLS])
def test_a_suspended_request_computes_nothing_releases_its_pages_and_resumes_later(pools):
    cluster = SimCluster(disaggregated=True, slots=8, pools=pools)
    client = cluster.send(*[fresh(100, 90)] * 12)
    cluster.step(50)
    client.suspend()
    cluster.step(1)
    computed = cluster.tokens_computed
    cluster.step(round(SUSPEND_SECONDS / STEP_SECONDS) + 1)
    decode = cluster.workers[1].scheduler
    assert (cluster.tokens_computed, cluster.device.pages_in_use) == (computed, 0)
    assert (decode.take_update().running, decode.has_work) == (0, False)
    client.resume()
    cluster.finish()
    assert client.is_right


def test_a_short_suspension_costs_nothing():
    cluster = SimCluster()
    client = cluster.send(fresh(100, 200))
    cluster.step(10)
    client.suspend()
    cluster.step(10)
    client.resume()
    cluster.finish()
    assert (cluster.tokens_computed, cluster.workers[0].preemptions) == (100 + 199, 0)


def test_decode_steps_ask_the_cache_only_for_new_pages_however_many_requests_wait():
    cluster = SimCluster(slots=16)
    for _ in range(100):
        cluster.send(fresh(10, 200))
    cluster.step(3)
    before = cluster.workers[0].round_trips
    cluster.step(128)
    assert cluster.workers[0].round_trips - before == 128 // 64


def work_of_decode_steps_beside_a_waiting_prompt(pages, pools, is_cached):
    """The keys that are hashed, the bytes that are sent and the keys that are looked up, in 200 steps."""
    cluster, work = SimCluster(pages, pools=pools), Counter()
    (worker,), manager, prompt = cluster.workers, cluster.device.manager, fresh((pages - 8) * 64)
    if is_cached:
        assert manager.admit("earlier", 0, [], len(prompt.prompt))
        manager.grow("earlier", [(0, len(prompt.prompt), 0)])
        manager.publish("earlier", 0, BlockHasher.of(pools).keys("", prompt.prompt, len(prompt.prompt)))
        manager.release("earlier", 0)
    stream = cluster.send(fresh(640, 300))
    cluster.step(4)
    waiting = cluster.send(prompt)
    cluster.step(1)

    def counted(function, name, amount):
        def wrapper(*arguments):
            result = function(*arguments)
            work[name] += amount(arguments[-1], result)
            return result

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlockHasher, "keys", counted(BlockHasher.keys, "hashed", lambda _, keys: len(keys)))
        patch.setattr(worker, "call", counted(worker.call, "sent", lambda request, _: len(msgpack.encode(request))))
        patch.setattr(Allocator, "find", counted(Allocator.find, "looked up", lambda *_: 1))
        patch.setattr(Allocator, "find_all", counted(Allocator.find_all, "looked up", lambda _, found: len(found)))
        cluster.step(200)
    assert (len(stream.tokens[0]) > 200, waiting.tokens) == (True, [[]])
    return work


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("pools", [PLAIN_POOLS, WINDOWED_POOLS])
def test_a_decode_step_costs_no_more_beside_a_long_waiting_prompt_than_beside_a_short_one(pools, is_cached):
    short, long = (work_of_decode_steps_beside_a_waiting_prompt(pages, pools, is_cached) for pages in (64, 1024))
    assert long["hashed"] == short["hashed"]
    assert long["sent"] < 1.2 * short["sent"]  # Larger numbers take more bytes.
    assert long["looked up"] < 2 * short["looked up"]  # The lookup is a binary search.
