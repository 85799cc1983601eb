"""Fair scheduling under extreme loads, on real processes. tests/engine/test_fairness.py has the bounds in steps."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import psutil
import pytest

from testkit.client import abandoned, error_of, non_streaming, open_stream, read_events, stream, text_of, tokens_of
from testkit.cluster import Cluster, wait_until
from tests.e2e.completions import prompt
from tests.e2e.worker_requests import direct, paused, reference_response, request, tokens_generated, worker_info

MAX_NUM_SEQS = 8
MODEL = "m" * 8000  # every event repeats the model's name, so a few tokens fill a stream's socket buffers
ENDLESS = request(5, max_tokens=3500)


@pytest.fixture(scope="module")
def served(tiny):
    with Cluster() as cluster:
        limits = ("--max-num-seqs", MAX_NUM_SEQS, "--max-num-batched-tokens", 256, "--worker-timeout", 3600)
        router = cluster.serve(*tiny, *limits, "--served-model-name", MODEL)
        router.prefill, router.decode = direct(router, "prefill"), direct(router, "decode")
        yield router


@pytest.fixture
def router(served):
    yield served
    served.wait_idle()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def engine_of(worker):
    (rank,) = psutil.Process(worker.pid).children()
    return rank.pid


def sum_over_workers(router, metric):
    return router.prefill.metric(metric) + router.decode.metric(metric)


def finish_order(router, threads, bodies):
    """Queue the requests in order while the prefill engine is paused.

    Return their names in the order that they finish.
    """
    futures = {}
    with paused(engine_of(router.prefill)):
        for name, body in bodies.items():
            futures[threads.submit(non_streaming, router, **body)] = name
            wait_until(lambda: worker_info(router.prefill)["waiting"] == len(futures), "the request to queue")
    return [futures[future] for future in as_completed(futures) if future.result()]


def test_a_loop_of_short_prompts_does_not_starve_a_long_one(router, threads):
    ended, passed = threading.Event(), []

    def loop(client):
        while not ended.is_set() and len(passed) < 100:
            passed.append(non_streaming(router, **request(127, max_tokens=1, cache_salt=f"{client} {len(passed)}")))

    loops = [threads.submit(loop, client) for client in range(5)]
    wait_until(lambda: passed, "the loops to start")
    before = len(passed)
    non_streaming(router, **request(1000, max_tokens=1))
    count = len(passed) - before
    ended.set()
    for one in loops:
        one.result()
    # 8 share the long prompt's steps, 5 arrived before it, and the rest is slack for socket latency.
    assert count <= 30


def test_a_short_prompt_overtakes_two_long_ones(router, threads):
    bodies = {"first": request(1500, 1, max_tokens=1), "second": request(1500, 2, max_tokens=1)}
    bodies["short"] = request(10, max_tokens=1)
    assert finish_order(router, threads, bodies) == ["short", "first", "second"]


def test_a_request_with_many_choices_leaves_a_slot_for_another(router):
    before = tokens_generated(router.decode)
    with abandoned(router, **ENDLESS | {"max_tokens": 300}, n=24):
        wait_until(lambda: worker_info(router.decode)["running"] == MAX_NUM_SEQS, "decode to fill")
        assert len(tokens_of(non_streaming(router, **request(20)))) == 12
        assert tokens_generated(router.decode) - before < 300


def test_a_prompt_that_nearly_fills_the_cache_is_preempted_for_an_older_stream(router, threads):
    older, younger = request(319, max_tokens=100), request(58 * 64)
    workers = router.prefill, router.decode
    before = [worker.metric("baton:num_preemptions_total") for worker in workers]
    got = []

    def read_older():
        with open_stream(router, **older) as events:
            for event in events:
                got.append(event)

    with ExitStack() as prefill_paused:
        with paused(engine_of(router.decode)):
            first = threads.submit(read_older)
            wait_until(lambda: worker_info(router.decode)["waiting"], "the stream's handoff")
            second = threads.submit(non_streaming, router, **younger)
            wait_until(
                lambda: worker_info(router.prefill)["cache"]["pages_in_use"] == 63, "the prompt to take its pages"
            )
            prefill_paused.enter_context(paused(engine_of(router.prefill)))
        wait_until(lambda: len(got) == 66, "the stream to fill the last page")
    assert next(as_completed([first, second])) is first
    assert len(tokens_of(second.result())) == 12
    after = [worker.metric("baton:num_preemptions_total") for worker in workers]
    assert after == [before[0] + 1, before[1]]
    assert tokens_of(got) == tokens_of(reference_response(router.decode, older))


@pytest.mark.parametrize("send", [non_streaming, stream])
def test_more_prompts_than_fit_in_the_cache_are_each_computed_once(router, send):
    body = request(10, max_tokens=2, echo=True, cache_salt=send.__name__) | {
        "prompt": [prompt(10, n) for n in range(96)]
    }
    before = sum_over_workers(router, "baton:prefix_cache_queries_total")
    response = send(router, **body)
    assert sum_over_workers(router, "baton:prefix_cache_queries_total") - before == 96 * 10
    expected = reference_response(router.decode, body)
    for extract in (tokens_of, text_of):
        assert [extract(response, index) for index in range(96)] == [extract(expected, index) for index in range(96)]


def test_chat_choices_whose_prefill_is_deferred_to_decode_are_complete(router):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 48, "max_tokens": 3, "seed": 1, "logprobs": True}
    body |= {"response_format": {"type": "json_object"}}
    before = router.decode.metric("baton:prefix_cache_queries_total")
    response = non_streaming(router, **body)
    assert router.decode.metric("baton:prefix_cache_queries_total") > before
    expected = reference_response(router.decode, body)
    assert response["usage"] == expected["usage"]
    for got, same in zip(response["choices"], expected["choices"], strict=True):
        assert got["message"] == same["message"]
        assert len(got["logprobs"]["content"]) == len(same["logprobs"]["content"])


def test_a_prompt_is_scored_once_for_all_its_choices(router):
    body = request(200, 7, max_tokens=2, echo=True, logprobs=2)
    before = router.prefill.metric("baton:prefix_cache_hits_total")
    choices = non_streaming(router, **body, n=16)["choices"]
    assert router.prefill.metric("baton:prefix_cache_hits_total") - before == 15 * 192
    expected = reference_response(router.decode, body)["choices"][0]["logprobs"]["token_logprobs"]
    for choice in choices:
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected[1:], abs=1e-4)


@pytest.mark.parametrize("chat", [False, True])
def test_priority_orders_the_prefill_queue(router, threads, chat):
    def body(priority):
        asked = {"messages": [{"role": "user", "content": "x y " * 250}]} if chat else {"prompt": prompt(700)}
        return asked | {"max_tokens": 1, "priority": priority, "cache_salt": str(priority)}

    assert finish_order(router, threads, {priority: body(priority) for priority in (3, 0, -3)}) == [-3, 0, 3]
    assert error_of(router.post("/v1/completions", prompt=[3], priority="high"), 400)["param"] == "priority"


def test_priority_orders_the_decode_queue(router, threads):
    futures = {}
    with ExitStack() as streams:
        for _ in range(MAX_NUM_SEQS - 1):
            streams.enter_context(abandoned(router, **ENDLESS))
        with abandoned(router, **ENDLESS):
            wait_until(lambda: worker_info(router.decode)["running"] == MAX_NUM_SEQS, "decode to fill")
            for priority in (3, 0, -3):
                futures[threads.submit(non_streaming, router, **request(10, priority=priority))] = priority
                wait_until(lambda: worker_info(router.decode)["waiting"] == len(futures), "the request to queue")
        assert [futures[future] for future in as_completed(futures) if future.result()] == [-3, 0, 3]


def test_an_unread_stream_is_suspended_frees_its_pages_and_resumes_when_read(router):
    choices, length = 32, 160
    body = request(5, n=choices, max_tokens=length)
    expected, before = tokens_of(reference_response(router.decode, body | {"n": 1})), tokens_generated(router.decode)

    def is_suspended():
        decode = worker_info(router.decode)
        return tokens_generated(router.decode) > before and not decode["running"] + decode["cache"]["pages_in_use"]

    with abandoned(router, **body, stream=True) as connection:
        wait_until(is_suspended, "decode to stop")
        assert worker_info(router.decode)["waiting"], "the request finished instead of pausing"
        assert len(tokens_of(non_streaming(router, **request(20)))) == 12
        wait_until(is_suspended, "decode to stop again, if the socket buffers have grown")
        assert worker_info(router.decode)["waiting"], "the request finished while it was unread"
        events = list(read_events(line.decode().rstrip("\n") for line in connection.getresponse()))
    assert [tokens_of(events, index) for index in range(choices)] == [expected] * choices
