"""Prefill and decode requests, and what the router does when one fails."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from baton_protocol import chunks
from baton_protocol.errors import ApiError
from baton_runtime.settings.commands import RouterSettings
from baton_server.router import pool, retries
from baton_server.router.retries import QUARANTINE_FAILURES
from baton_server.router.worker import WorkerError
from testkit.client import abandoned, error_of, finish_of, non_streaming, open_stream, read_events, stream, text_of
from testkit.cluster import wait_until
from testkit.mock_worker import expected_text

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "seed": 7, "max_tokens": 8}
TEXT = {"prompt": "Hello", "seed": 7, "max_tokens": 8}
USAGE = {"stream_options": {"include_usage": True}}
EXPECTED = expected_text(7, 8)
FULL = ApiError(429, "The queue is full.")


def params(worker, index=-1):
    return worker.received[index][1]["disaggregated_params"]


@pytest.mark.parametrize("ask", [non_streaming, stream])
@pytest.mark.parametrize("body", [CHAT, TEXT])
def test_decode_gets_the_prompt_as_token_ids_from_prefill_and_never_as_text(servers, ask, body):
    router, prefill, decode = servers.pair()
    assert text_of(ask(router, **body)) == EXPECTED
    ((first_id, to_prefill),), ((second_id, to_decode),) = prefill.received, decode.received
    assert first_id == second_id
    assert not to_prefill["stream"]
    assert params(prefill)["request_type"] == "context_only"
    assert not to_decode.keys() & {"messages", "prompt"}
    assert to_decode["prompt_token_ids_b64"] == "AQAAAAIAAAAj9wEA"
    assert params(decode)["encoded_opaque_state"] == "lease 0"
    assert params(decode)["ctx_usage"]["prompt_tokens"] == 3
    router.stop()
    assert not prefill.released


def test_an_error_after_the_prefill_responses_token_ids_is_retried_or_passed_on_and_never_decoded(servers):
    router, prefill, decode = servers.pair()
    prefill.faults += [("late", ApiError(500, "The engine failed.")), ("late", ApiError(400, "No.", param="schema"))]
    assert error_of(router.post("/v1/completions", **TEXT, stream=True), 400)["param"] == "schema"
    assert (len(prefill.received), len(decode.received)) == (2, 0)
    wait_until(lambda: len(prefill.released) == 2, "the releases")


def test_a_request_that_ends_at_its_first_token_skips_decode(servers):
    router, _, decode = servers.pair()
    response, events = (
        non_streaming(router, **CHAT | {"max_tokens": 1}),
        stream(router, **CHAT | {"max_tokens": 1}, **USAGE),
    )
    assert text_of(response) == text_of(events) == expected_text(7, 1)
    assert finish_of(events) == "length"
    assert events[-1]["usage"] == response["usage"]
    assert "disaggregated_params" not in f"{response}{events}"
    assert "prompt_token_ids_b64" not in f"{response}{events}"
    assert not decode.received


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("both",)])
@pytest.mark.parametrize("kind", ["break", "end", "error"])
def test_a_stream_resumes_wherever_it_broke(servers, roles, kind):
    workers = [servers.worker(role) for role in roles]
    router, body = servers.router(*workers), CHAT | USAGE | {"n": 2, "max_tokens": 3}
    undisturbed = [event["choices"] for event in stream(router, **body)]
    for after in range(len(undisturbed) + 1):  # the last breaks between the usage and [DONE]
        workers[-1].faults.append((kind, after))
        events = stream(router, **body)
        assert [event["choices"] for event in events] == undisturbed
        assert len({(event["id"], event["created"]) for event in events}) == 1
        assert not workers[-1].faults
    assert router.metric("baton:retries_total", leg="generation") == len(undisturbed) + 1
    assert router.metric("baton:resumes_total") > 0


def test_a_request_without_a_seed_gets_one_that_lasts_through_retries(servers):
    router, prefill, decode = servers.pair()
    decode.faults.append(("break", 3))
    events = stream(router, prompt="Hello", seed=None)
    (seed,) = {body["seed"] for _, body in (*prefill.received, *decode.received)}
    assert text_of(events) == expected_text(seed, 8)
    assert text_of(stream(router, prompt="Hello")) != text_of(events)


def test_a_failed_prefill_request_is_released_and_sent_again_under_a_new_id(servers):
    router, prefill, _ = servers.pair()
    prefill.faults.append(("error", 0))
    assert text_of(non_streaming(router, **TEXT)) == EXPECTED
    first, second = (params(prefill, index)["disagg_request_id"] for index in (0, 1))
    assert first != second
    assert [params(prefill, index)["retried"] for index in (0, 1)] == [False, True]
    wait_until(lambda: first in prefill.released, "the release")


def test_a_hung_workers_requests_move_to_another(servers):
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    router = servers.router(prefill, decode, worker_timeout=1)
    decode.faults += [("hang", 3), ("hang", 0)]
    with open_stream(router, **CHAT) as events, ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(non_streaming, router, **TEXT)
        wait_until(lambda: decode.active == 2, "both requests to hang")
        decode.silent = True
        router.http.post("/workers", json=servers.worker("decode").info.model_dump(), headers=servers.headers)
        assert text_of(list(events)) == text_of(unstreamed.result()) == EXPECTED
    decode.silent = False


def test_a_worker_whose_engine_is_stuck_loses_its_requests(servers):
    prefill, *decoders = [servers.worker(role) for role in ("prefill", "decode", "decode")]
    router = servers.router(prefill, *decoders, routing="round-robin")
    decoders[0].faults.append(("hang", 3))
    with open_stream(router, **CHAT) as events:
        decoders[0].info.ready = False
        assert text_of(list(events)) == EXPECTED


def test_a_stream_waits_for_the_restart_of_its_only_worker(servers):
    router, _, decode = servers.pair()
    decode.faults.append(("hang", 3))
    with open_stream(router, **CHAT) as events:
        decode.stop()
        wait_until(lambda: not router.healthy(), "the router to miss it")
        successor = servers.worker("decode", port=decode.port)
        assert text_of(list(events)) == EXPECTED
    assert params(successor)["delivered_tokens"] == 3


def test_with_nothing_left_to_try_a_stream_ends_in_an_error_event(servers):
    router, _, decode = servers.pair(retry_seconds=0.3)
    decode.faults.append(("hang", 3))
    with open_stream(router, **CHAT) as events:
        decode.stop()
        *tokens, last = events
    assert text_of(tokens) == expected_text(7, 3)
    assert last["error"]["code"] == "no_worker"
    assert error_of(router.post("/v1/completions", **TEXT, stream=True), 503)["code"] == "no_worker"


def test_a_stream_is_not_finished_by_another_model(servers):
    worker = servers.worker("both")
    router = servers.router(worker)
    worker.faults.append(("hang", 3))
    with open_stream(router, **CHAT) as events:
        worker.info.fingerprint, worker.info.ready = {"weights": "others"}, False
        wait_until(lambda: not worker.active, "the request to be aborted")
        worker.info.ready = True
        assert "another model" in list(events)[-1]["error"]["message"]


def test_a_request_that_fails_every_worker_is_given_up(servers):
    router, prefill, decode = servers.pair(max_retries=2)
    decode.faults += [("error", 0)] * 10
    response = router.post("/v1/completions", **TEXT, stream=True)
    assert error_of(response, 502)["code"] == "worker_failed"
    assert response.headers["x-should-retry"] == "false"
    assert len(decode.received) == 3
    wait_until(lambda: prefill.released, "the release")


def test_a_request_that_makes_progress_outlasts_any_number_of_failures(servers):
    router, _, decode = servers.pair(max_retries=1)
    decode.faults += [("end", 1)] * 8
    assert text_of(stream(router, **TEXT)) == EXPECTED
    assert len(decode.received) == 9


def test_requests_that_keep_failing_are_tried_one_at_a_time(servers):
    worker = servers.worker("both")
    router = servers.router(worker)
    worker.faults += [("error", 0)] * QUARANTINE_FAILURES + [("hang", 0)]
    with ThreadPoolExecutor() as threads:
        with abandoned(router, **TEXT):
            wait_until(lambda: not worker.faults, "the first request to run in quarantine")
            worker.faults += [("error", 0)] * QUARANTINE_FAILURES
            second = threads.submit(non_streaming, router, **TEXT)
            wait_until(lambda: not worker.faults, "the second request to be quarantined")
            assert text_of(non_streaming(router, **TEXT)) == EXPECTED
            with pytest.raises(TimeoutError):
                second.result(timeout=0.6)
        assert text_of(second.result()) == EXPECTED


def test_the_wait_in_quarantine_does_not_use_up_the_time_to_find_a_worker(monkeypatch):
    clock, worker, quarantine = mock.Mock(), mock.Mock(), retries.Quarantine()
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0)
    request = retries.Retries(RouterSettings(cluster_secret="x", retry_seconds=45), quarantine)

    async def run():
        clock.monotonic.return_value = 0
        await quarantine.enter(other := object())
        for _ in range(QUARANTINE_FAILURES):
            await request.after_failure(WorkerError(worker, "crashed"))
        waiting = asyncio.create_task(request.before_attempt())
        await asyncio.sleep(0)
        clock.monotonic.return_value = 100
        quarantine.leave(other)
        await waiting
        await request.after_failure(WorkerError(worker, "is draining", began=False))
        clock.monotonic.return_value = 146
        with pytest.raises(ApiError, match="No worker accepts"):
            await request.after_failure(WorkerError(worker, "is draining", began=False))

    asyncio.run(run())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_workers_400_reaches_the_client_unchanged(servers, streamed):
    router, prefill, decode = servers.pair()
    rejection = ApiError(400, "The prompt is too long.", param="prompt", code="context_length_exceeded")
    prefill.faults.append(rejection)
    assert error_of(router.post("/v1/completions", **TEXT, stream=streamed), 400) == rejection.body["error"]
    assert (len(prefill.received), len(decode.received)) == (1, 0)


def test_a_full_worker_is_skipped_and_a_full_pool_returns_429(servers):
    prefill, *decoders = [servers.worker(role) for role in ("prefill", "decode", "decode")]
    router = servers.router(prefill, *decoders, routing="round-robin")
    decoders[0].faults.append(FULL)
    assert text_of(stream(router, **TEXT)) == EXPECTED
    assert not decoders[0].faults
    for decoder in decoders:
        decoder.faults.append(FULL)
    error_of(router.post("/v1/completions", **TEXT, stream=True), 429)
    wait_until(lambda: prefill.released == [params(prefill)["disagg_request_id"]], "the release")


def test_a_resumed_stream_waits_while_the_queue_is_full(servers):
    router, _, decode = servers.pair()
    decode.faults += [("break", 3), FULL]
    assert text_of(stream(router, **TEXT)) == EXPECTED


def test_the_router_bounds_its_own_requests(servers):
    router, _, decode = servers.pair(max_requests=1)
    decode.faults.append(("hang", 1))
    with open_stream(router, **TEXT):
        error_of(router.post("/v1/completions", **TEXT), 429)
    wait_until(lambda: router.post("/v1/completions", **TEXT).status_code == 200, "the first request to end")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("stage", "after"), [("prefill", 0), ("decode", 0), ("decode", 2)])
def test_a_client_that_disconnects_aborts_its_request_and_releases_its_lease(servers, streamed, stage, after):
    router, prefill, decode = servers.pair()
    worker = prefill if stage == "prefill" else decode
    worker.faults.append(("hang", after))
    with abandoned(router, **TEXT, stream=streamed):
        wait_until(lambda: not worker.faults, "the worker request to start")
    wait_until(lambda: not worker.active, "the worker request to end")
    wait_until(lambda: prefill.released == [params(prefill)["disagg_request_id"]], "the release")
    assert router.metric("baton:router_requests_total", outcome="disconnected") == 1
    assert router.metric("baton:router_requests_in_flight") == 0


def test_a_dead_prefill_workers_lease_is_released_through_its_caches_other_worker(servers):
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    decode.info.cache = prefill.info.cache
    router = servers.router(prefill, decode)
    decode.faults.append(("hang", 1))
    with open_stream(router, **TEXT):
        prefill.stop()
    wait_until(lambda: decode.released, "the release")


def test_a_client_that_does_not_read_blocks_no_other_request(servers):
    router, _, decode = servers.pair()
    with abandoned(router, **TEXT | {"max_tokens": 10**6}, stream=True):
        wait_until(lambda: decode.active, "the stream to start")
        for _ in range(5):
            assert text_of(stream(router, **TEXT)) == EXPECTED
        assert decode.active


def test_an_event_is_one_line_to_any_client_whatever_its_text():
    text = "".join(map(chr, range(0x3000)))
    response = httpx.Response(200, content=chunks.event({"text": text}) + chunks.DONE)
    assert list(read_events(response.iter_lines())) == [{"text": text}]


def test_a_streams_connection_to_its_worker_is_used_again(servers, monkeypatch):
    monkeypatch.setattr(pool, "POLL_SECONDS", 3600)  # polls share the connections
    router, _, decode = servers.pair()
    callers = {stream(router, **TEXT) and decode.last_caller for _ in range(10)}
    assert len(callers) <= 2
