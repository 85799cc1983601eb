"""The router's limits on requests, memory, open files and event loop time."""

import asyncio
import http.client
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import orjson
import psutil
import pytest

from baton_runtime.serial_executor import SerialExecutor
from baton_server.apis.endpoints import ENDPOINTS
from baton_server.router import body_parser
from testkit import loads
from testkit.client import error_of, non_streaming, open_stream, stream, text_of
from testkit.cluster import Cluster, Service, wait_until
from testkit.mock_worker import expected_text
from tests.api.scripted import HELLO, SECRET

TEXT = {"prompt": "Hello", "seed": 7, "max_tokens": 8}
EXPECTED = expected_text(7, 8)
LARGE = {"junk": [{}] * 20_000}


def in_flight(router):
    return router.metric("baton:router_requests_in_flight")


def parser_processes():
    """Return the child processes that parse large bodies for this process's routers."""
    return [child for child in psutil.Process().children() if body_parser.__name__ in child.cmdline()]


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_request_counts_from_its_first_byte(servers, path):
    router, *_ = servers.pair(max_requests=8)
    with loads.endless_uploads(router, count=30, size=loads.MIB, path=path) as uploads:
        wait_until(lambda: sum(map(loads.has_responded, uploads)) == 22, "the 429s")
        assert {loads.status_of(upload) for upload in uploads if loads.has_responded(upload)} == {429}
        wait_until(lambda: router.metric("baton:router_body_bytes") == 8 * loads.MIB, "the bytes to count")
        assert in_flight(router) == 8
    wait_until(lambda: not in_flight(router), "the requests to end")
    assert router.metric("baton:router_body_bytes") == 0


def test_large_bodies_are_refused_while_small_ones_still_fit(servers):
    router, *_ = servers.pair(max_bodies_mb=128)
    with loads.endless_uploads(router, count=6, size=20 * loads.MIB) as uploads:
        wait_until(lambda: sum(map(loads.has_responded, uploads)) == 3, "the 429s")
        wait_until(lambda: router.metric("baton:router_body_bytes") == 60 * loads.MIB, "the bytes to count")
        assert text_of(non_streaming(router, **TEXT)) == EXPECTED


def test_a_client_that_falls_silent_or_only_trickles_is_timed_out(servers):
    router, *_ = servers.pair(client_timeout=0.3)
    with loads.endless_uploads(router, count=1, size=loads.MIB) as (upload,):
        assert loads.status_of(upload) == 408
    with loads.silent_connections(router, 3) as (silent, in_head, in_body):
        in_head.sendall(b"POST /v1/completions HTTP/1.1\r\nx-slow: ")
        in_body.sendall(loads.request_head(router, "/v1/completions", 10**6))

        def trickle():
            with suppress(ConnectionError):
                in_body.sendall(b" ")
                in_head.sendall(b"x")
            return loads.has_responded(in_head) and loads.has_responded(in_body)

        wait_until(trickle, "the trickles to be ended", seconds=30)
        assert loads.status_of(in_body) == 408
        assert silent.recv(1) == b""
    assert not in_flight(router)


def test_headers_cannot_grow_without_end(servers):
    router = servers.router()
    with loads.connect(router) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx-long: " + b"x" * 64 * loads.MIB)


def test_an_unread_stream_is_not_buffered_and_is_timed_out(servers):
    router, prefill, decode = servers.pair(client_timeout=1)
    with loads.unread_stream(router, max_tokens=10**6):
        wait_until(lambda: decode.bytes_streamed, "the stream to start")
        assert text_of(stream(router, **TEXT)) == EXPECTED
        wait_until(lambda: prefill.released and not decode.active, "the stream to be ended")
    assert decode.bytes_streamed < 32 * loads.MIB  # the buffers of four sockets, out of a response of gigabytes
    assert router.metric("baton:router_requests_total", outcome="disconnected") == 1


def test_a_stream_continues_while_large_bodies_are_parsed_and_overlong_chats_reach_no_worker(servers):
    router, prefill, _ = servers.pair()
    non_streaming(router, **TEXT, **LARGE)
    (parser,) = parser_processes()
    parser.suspend()  # so that parsing lasts until the test resumes it
    calls = loads.many_calls(messages=400)
    blocks = [{"type": "tool_use", "id": "1", "name": "f", "input": {}}] * 30
    items = [{"type": "function_call", "call_id": "1", "name": "f", "arguments": ""}] * 30
    with ThreadPoolExecutor(4) as threads:
        large = [
            threads.submit(router.post, "/v1/chat/completions", **calls),
            threads.submit(router.post, "/v1/chat/completions", **loads.many_tools(tools=8)),
            threads.submit(router.post, "/v1/responses", input=[*HELLO, *items] * 400),
            threads.submit(
                router.post, "/v1/messages", messages=[*HELLO, {"role": "assistant", "content": blocks}] * 400
            ),
        ]
        try:
            wait_until(lambda: in_flight(router) == len(large), "the large bodies to arrive")
            assert text_of(stream(router, **TEXT)) == EXPECTED
            assert not any(each.done() for each in large)
        finally:
            parser.resume()
    *openai_responses, anthropic_response = [each.result() for each in large]
    assert {error_of(response, 400)["code"] for response in openai_responses} == {"context_length_exceeded"}
    assert anthropic_response.json()["error"]["message"].startswith("prompt is too long: ")
    assert len(prefill.received) == 2


def test_a_large_body_reaches_the_workers_without_ignored_fields(servers):
    router, prefill, _ = servers.pair()
    tools = loads.many_tools(tools=8)["tools"]
    non_streaming(router, messages=[HELLO[0] | LARGE], tools=tools, tool_choice="none", seed=1, **LARGE)
    ((_, sent),) = prefill.received
    assert sent.keys() == {"messages", "tools", "tool_choice", "seed", "stream", "disaggregated_params"}
    assert (sent["messages"], sent["tools"]) == ([{"role": "user", "content": ["Hello"]}], [])
    crowded = router.post("/v1/chat/completions", messages=HELLO, chat_template_kwargs={"x": [[]] * 200_000})
    assert error_of(crowded, 400)["param"] == "chat_template_kwargs"


def test_a_large_body_gets_the_same_response_as_a_small_one(servers, tmp_path):
    router, worker = servers.scripted(tmp_path)
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": parts, "tool_calls": [call]}, *HELLO],
        "tools": [{"function": {"name": "f", "parameters": {"type": "object", "default": None}}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["x", "y", None]}}},
        "thinking": {"type": "disabled"},
        "logit_bias": {"90": 1},
        "stop": "never",
        "seed": 5,
    }
    small, large = non_streaming(router, **body), non_streaming(router, **body, **LARGE)
    assert (text_of(large), large["usage"]) == (text_of(small), small["usage"])
    assert worker.engine.jobs[0].prompt.tolist() == worker.engine.jobs[1].prompt.tolist()


def test_the_parser_process_is_replaced_when_it_dies_and_ends_with_the_router(servers):
    router, *_ = servers.pair()
    non_streaming(router, **TEXT, **LARGE)
    (parser,) = parser_processes()
    parser.kill()
    wait_until(lambda: parser.status() == psutil.STATUS_ZOMBIE, "its death")
    assert text_of(non_streaming(router, **TEXT, **LARGE)) == EXPECTED
    router.stop()
    assert not parser_processes()


def test_a_burst_of_small_bodies_yields_to_the_event_loop_after_each():
    raw = b'{"prompt": "x", "junk": [%b{}]}' % (b"{}," * 3000)
    request = SimpleNamespace(scope={"path": "/v1/completions"}, headers={})

    async def most_per_iteration():
        parser = body_parser.BodyParser()
        waiting, most = [asyncio.create_task(parser.parse(request, raw, None, 4096)) for _ in range(20)], 0
        while waiting:
            await asyncio.sleep(0)
            most = max(most, sum(task.done() and bool(task.result()) for task in waiting))
            waiting = [task for task in waiting if not task.done()]
        return most

    assert asyncio.run(most_per_iteration()) == 1


def test_a_short_body_is_parsed_before_the_long_ones_that_wait():
    request = SimpleNamespace(scope={"path": "/v1/completions"}, headers={})
    long, short = (b'{"prompt": "%b"}' % (b"a" * length) for length in (1 << 20, 5))

    async def long_ones_done_first():
        parser = body_parser.BodyParser()
        tasks = [asyncio.create_task(parser.parse(request, raw, None, 4096)) for raw in [long] * 10]
        await asyncio.create_task(parser.parse(request, short, None, 4096))
        done = sum(task.done() for task in tasks)
        await asyncio.gather(*tasks)
        return done

    assert asyncio.run(long_ones_done_first()) <= 2


def test_in_a_serial_executor_cheap_jobs_pass_costly_ones_and_a_cancelled_one_never_runs():
    async def order():
        executor, ran, gate = SerialExecutor(), [], threading.Event()
        first = asyncio.create_task(executor.run(gate.wait, 0))
        costs = {"costly": 100, "cancelled": 0, "cheap": 1}
        jobs = {
            name: asyncio.create_task(executor.run(lambda name=name: ran.append(name), costs[name])) for name in costs
        }
        await asyncio.sleep(0)
        jobs.pop("cancelled").cancel()
        gate.set()
        await asyncio.gather(first, *jobs.values())
        return ran

    assert asyncio.run(order()) == ["cheap", "costly"]


@pytest.fixture
def few_files(servers):
    """A router under `ulimit -n 1024`, and its decode worker."""
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    with Cluster({"BATON_CLUSTER_SECRET": SECRET}) as cluster:
        router = cluster.router(f"--worker={prefill.info.url}", f"--worker={decode.info.url}", "--worker-timeout", 60)
        router.stop()
        router.command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *router.command]
        router.start()
        yield router.wait_ready(workers=2), decode
        assert "is excluded" not in router.log()
        assert "request failed" not in router.log()


def test_more_connections_than_files_get_429_and_exclude_no_worker(few_files):
    router, decode = few_files
    decode.faults.append(("hang", 1))
    with open_stream(router, **TEXT):
        with loads.silent_connections(router, 1050):
            assert text_of(non_streaming(Service(router.port), **TEXT)) == EXPECTED
        decode.faults += [("hang", 1)] * 1100
        with loads.many_streams(router, 1100, TEXT) as streams:
            statuses = Counter(map(loads.status_of, streams))
            assert statuses.keys() == {200, 429}
            assert decode.active == statuses[200] + 1 > 250
            assert Service(router.port).healthy()


def test_clients_that_connect_first_and_send_later_get_no_reset(few_files):
    router, decode = few_files
    decode.faults += [("hang", 1)] * 1100
    body = orjson.dumps(TEXT | {"stream": True})
    with loads.silent_connections(router, 1100) as clients:
        assert Service(router.port).healthy()  # it connected last, so the router has handled all the others
        for piece in (loads.request_head(router, "/v1/completions", len(body)), body):
            for client in clients:
                client.sendall(piece)
        assert set(map(loads.status_of, clients)) == {200, 429}


def test_a_connection_that_a_response_left_open_is_not_closed_to_make_room(servers):
    router = servers.router(max_connections=8)
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(http.client.HTTPConnection(router.address))) for _ in range(24)]
        for client in clients * 2:
            client.request("GET", "/live")
            assert client.getresponse().read() == b'{"status":"ok"}'
        assert sum(client.sock is not None for client in clients) == 2


def test_a_client_with_unfinished_headers_gets_429_when_others_wait(servers, monkeypatch):
    monkeypatch.setattr("baton_runtime.connections.HEADER_TIMEOUT_WHEN_FULL_SECONDS", 0)
    router = servers.router(max_connections=4)
    with loads.silent_connections(router, 4) as slow:
        for connection in slow:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert router.http.get("/live").status_code == 200
        assert loads.status_of(slow[0]) == 429


def test_a_client_that_is_still_sending_its_body_gets_the_429(servers):
    router, *_ = servers.pair(max_requests=1)
    with loads.endless_uploads(router, count=1, size=1), closing(http.client.HTTPConnection(router.address)) as client:
        wait_until(lambda: in_flight(router), "the request limit to be reached")
        client.request("POST", "/v1/completions", b" " * 16 * loads.MIB, {"connection": "close"})
        assert client.getresponse().status == 429


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_router_that_is_out_of_files_returns_429_and_blames_no_worker(few_files):
    router, decode = few_files
    decode.faults += [("hang", 1)] * 20
    body = b'{"prompt": "Hello", "stream": true}'
    request = loads.request_head(router, "/v1/completions", len(body)) + body
    with loads.silent_connections(router, 20) as connections:
        for connection in connections:
            connection.sendall(request[:1])  # a connection is accepted when its first byte comes
        wait_until(lambda: len(psutil.Process(router.pid).net_connections()) > 20 + 3, "the connections")
        resource.prlimit(router.pid, resource.RLIMIT_NOFILE, (1, 1024))
        for connection in connections:
            connection.sendall(request[1:])
        assert 429 in set(map(loads.status_of, connections)) <= {200, 429}
        assert len(router.workers()) == 2  # this polls them, and the poll cannot open a connection
        resource.prlimit(router.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    decode.faults.clear()
    assert text_of(non_streaming(router, **TEXT)) == EXPECTED
