"""Extreme requests, through the router to real worker front ends with scripted engines."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_protocol.openai import MAX_N
from baton_runtime import bodies
from baton_workers.api import service
from baton_workers.api.prompts import PromptEncoder
from baton_workers.text.tokenizer import ModelTokenizer
from testkit import loads
from testkit.client import error_of, non_streaming, stream, text_of
from testkit.cluster import wait_until
from tests.api.scripted import HELLO, ScriptedEngine, ScriptedWorker
from tests.text import folders

CHOICES = (0, 1, MAX_N - 1)


def test_a_worker_request_is_not_subject_to_a_clients_limits(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(ScriptedEngine, "max_model_len", 9000)
    router, *_ = servers.scripted_pair(tmp_path)
    body = loads.echoed_brackets()
    response = non_streaming(router, **body)
    assert response["usage"]["completion_tokens"] == 2 * MAX_N
    assert all(text_of(response, index).startswith(body["prompt"]) for index in CHOICES)

    deepest = []
    for _ in range(bodies.MAX_DEPTH - 7):
        deepest = [deepest]
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": deepest}}  # a level deeper once it is chat
    messages = [*HELLO, {"role": "assistant", "content": [call]}, *HELLO]
    assert router.post("/v1/messages", messages=messages, max_tokens=2).status_code == 200


def test_each_prompts_echo_is_handed_off_once_and_reaches_all_its_choices(servers, tmp_path):
    router, prefill, _ = servers.scripted_pair(tmp_path)
    body = {"prompt": ["first", "second"], "echo": True, "logprobs": 1, "n": 3, "max_tokens": 3, "seed": 1}
    handed = [choice["disaggregated_params"]["echo"] for choice in prefill.prefill_request(body)["choices"]]
    assert [echo and echo["text"] for echo in handed] == ["first", None, None, "second", None, None]
    for max_tokens in (0, 1, 3):  # the shorter ones end in prefill
        body["max_tokens"] = max_tokens
        assert non_streaming(router, **body)["choices"] == prefill.whole(body)["choices"]
        assert text_of(stream(router, **body), 5) == text_of(prefill.whole(body), 5)


def test_tokenize_calls_are_counted_run_one_at_a_time_and_block_no_generation(servers, tmp_path, monkeypatch):
    router, _ = servers.scripted(tmp_path, max_requests=25)
    begun, gate = [], threading.Event()

    def tokenize(*_):
        begun.append(True)
        gate.wait()
        return [1]

    monkeypatch.setattr(PromptEncoder, "tokenize", tokenize)
    with ThreadPoolExecutor(24) as threads:
        calls = [threads.submit(router.post, "/tokenize", prompt="x") for _ in range(12)]
        calls += [threads.submit(router.post, "/v1/messages/count_tokens", messages=HELLO) for _ in range(12)]
        try:
            wait_until(lambda: begun and router.metric("baton:router_requests_in_flight") == 24, "the calls to count")
            assert non_streaming(router, messages=HELLO, max_tokens=2)["usage"]["completion_tokens"] == 2
            assert len(begun) == 1
        finally:
            gate.set()
    assert {call.result().status_code for call in calls} == {200}
    assert error_of(router.post("/tokenize", **loads.spaces()), 413)["code"] == "request_too_large"
    assert len(begun) == 24


@pytest.mark.parametrize("large_seconds", [bodies.LARGE_BODY_SECONDS, bodies.SHORT_BODY_SECONDS])
def test_a_short_prompt_and_a_cached_turn_do_not_wait_for_long_new_prompts(
    servers, tmp_path, monkeypatch, large_seconds
):
    monkeypatch.setattr(bodies, "LARGE_BODY_SECONDS", large_seconds)
    monkeypatch.setattr(ScriptedEngine, "max_model_len", 200_000)
    router, worker = servers.scripted(tmp_path)
    history = [{"role": "user", "content": "a" * (service.MAX_NEW_CHARS + 1)}]
    non_streaming(router, messages=history, max_tokens=1)
    encode, begun, gate = ModelTokenizer.encode_within, [], threading.Event()

    def encode_long_text_after_gate(tokenizer, text, limit):
        if len(text) > service.MAX_NEW_CHARS:
            begun.append(True)
            gate.wait()
        return encode(tokenizer, text, limit)

    monkeypatch.setattr(ModelTokenizer, "encode_within", encode_long_text_after_gate)
    count = 40  # more than the threads of asyncio's default executor
    with ThreadPoolExecutor(count) as threads:
        calls = [
            threads.submit(non_streaming, router, messages=history, max_tokens=1, cache_salt=f"tenant {number}")
            for number in range(count)
        ]
        try:
            wait_until(lambda: begun and router.metric("baton:router_requests_in_flight") == count, "the long prompts")
            for messages in HELLO, [*history, {"role": "assistant", "content": "Yes"}, *HELLO]:
                assert non_streaming(router, messages=messages, max_tokens=2)["usage"]["completion_tokens"] == 2
            assert len(worker.engine.jobs) == 3
        finally:
            gate.set()
    assert len({call.result()["usage"]["prompt_tokens"] for call in calls}) == 1
    assert len(begun) == count  # no tenant reused another's token ids


@pytest.mark.parametrize("roles", [("prefill", "decode", "decode"), ("both", "both")])
def test_every_worker_applies_the_shortest_context_length_of_the_pool(servers, tmp_path, roles):
    workers = [ScriptedWorker(folders.glm(tmp_path), role) for role in roles]
    workers[-1].engine.max_model_len = 100
    router = servers.router_for_all(workers, ready=len(workers))
    for token in range(4):
        refused = router.post("/v1/completions", prompt=[token] * 150)
        assert "maximum context length is 100 tokens" in error_of(refused, 400)["message"]
    for token in range(4):
        response = non_streaming(router, prompt=[token, 6], max_tokens=1000, ignore_eos=True)
        assert response["usage"]["completion_tokens"] == 98
    assert all(worker.engine.jobs for worker in workers)


def test_a_worker_that_would_render_a_resumed_chat_differently_is_refused(servers, tmp_path):
    folder = folders.glm(tmp_path)
    workers = [ScriptedWorker(folder), ScriptedWorker(folder, default_chat_template_kwargs={"enable_thinking": False})]
    router = servers.router_for_all(workers, ready=1)
    (refused,) = wait_until(lambda: router.http.get("/cluster_info").json()["refused"], "a worker to be refused")
    assert "--default-chat-template-kwargs is" in refused["reason"]


def test_deferred_tools_count_towards_a_large_chats_length_only_once_they_are_loaded(servers, tmp_path):
    router, _ = servers.scripted(tmp_path)
    parameters = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(30)}}
    names = [f"t{index}" for index in range(400)]
    tools = [{"function": {"name": name, "defer_loading": True, "parameters": parameters}} for name in names]
    assert non_streaming(router, messages=HELLO, tools=tools, max_tokens=1)["usage"]["prompt_tokens"] < 100
    loading = {"role": "user", "content": [{"type": "tool_reference", "name": name} for name in names]}
    refused = router.post("/v1/chat/completions", messages=[loading], tools=tools)
    assert "The prompt has at least 13001 tokens" in error_of(refused, 400)["message"]
