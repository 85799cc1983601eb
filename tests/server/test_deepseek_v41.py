"""DeepSeek-V4.1's chat format through the router, in each API: the prompt that the engine gets, and the parsed call."""

import json

import pytest

from tests.api.scripted import ScriptedWorker
from tests.text import calls, folders
from tests.text.test_deepseek_v41 import reference

SCHEMA = {"type": "object", "properties": {"bed": {"type": "string"}, "litres": {"type": "integer"}}}
FUNCTION = {"name": "water", "description": "Waters a bed."}
EARLIER, WANTED = {"bed": "north", "litres": 4}, {"bed": "south <é>", "litres": 12}
QUESTION = {"role": "user", "content": "Water both beds."}


def chat(effort, required):
    call = {"id": "c1", "type": "function", "function": {"name": "water", "arguments": json.dumps(EARLIER)}}
    return {
        "messages": [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "North first.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "done"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "reasoning_effort": effort,
    }, {"tool_choice": "required" if required else "auto", "max_tokens": 300}


def responses(effort, required):
    return {
        "instructions": "Be brief.",
        "input": [
            QUESTION,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "North first."}]},
            {"type": "function_call", "call_id": "c1", "name": "water", "arguments": json.dumps(EARLIER)},
            {"type": "function_call_output", "call_id": "c1", "output": "done"},
        ],
        "tools": [{"type": "function", "parameters": SCHEMA, "strict": False} | FUNCTION],
        "reasoning": {"effort": effort},
    }, {"tool_choice": "required" if required else "auto", "max_output_tokens": 300}


def messages(effort, required):
    thought = {"type": "thinking", "thinking": "North first.", "signature": ""}
    call = {"type": "tool_use", "id": "c1", "name": "water", "input": EARLIER}
    return {
        "system": "Be brief.",
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "done"}]},
        ],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": effort},
        "max_tokens": 300,
    }, {"tool_choice": {"type": "any" if required else "auto"}}


def chat_call(response):
    return json.loads(response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


# For each route: its request, the reference's class for it, and where the response has the call's arguments.
APIS = {
    "/v1/chat/completions": (chat, "ChatCompletionRequest", chat_call),
    "/v1/responses": (responses, "ResponsesRequest", lambda response: json.loads(response["output"][-1]["arguments"])),
    "/v1/messages": (messages, "MessagesRequest", lambda response: response["content"][-1]["input"]),
}


@pytest.mark.parametrize("route", APIS)
def test_the_prompt_equals_the_reference_encoders_and_a_call_is_parsed_with_and_without_a_grammar(
    servers, tmp_path, route
):
    request, request_class, arguments_of = APIS[route]
    worker = ScriptedWorker(folders.v41(tmp_path))
    router = servers.router_for(worker)
    worker.say("South next.</think>" + calls.write_v41([("water", WANTED)]))
    for effort, required in ("low", False), ("high", True), ("max", False):
        body, options = request(effort, required)
        response = router.http.post(route, json=body | options | {"model": "tiny"})
        assert response.status_code == 200, response.text
        assert arguments_of(response.json()) == WANTED
        job = worker.engine.jobs[-1]
        assert worker.text.tokenizer("prompt").decode(job.prompt.tolist()) == reference(body, request_class)
        assert job.grammar or not required


def two_parts(text, kind):
    return [{"type": kind, "text": text}, {"type": kind, "text": "And more."}]


@pytest.mark.parametrize("padding", [0, 20_000], ids=["small", "large"])
@pytest.mark.parametrize("route", APIS)
def test_text_parts_are_joined_as_the_reference_encoder_joins_them(servers, tmp_path, route, padding):
    request, request_class, _ = APIS[route]
    body, options = request("high", required=False)
    if request is responses:
        body["input"][0] = {"role": "user", "content": two_parts("Water.", "input_text")}
        body["input"].insert(2, {"role": "assistant", "content": two_parts("I will.", "output_text")})
        body["input"][-1]["output"] = two_parts("done", "input_text")
    elif request is messages:
        body["system"] = two_parts("Be brief.", "text")
        body["messages"][0] = {"role": "user", "content": two_parts("Water.", "text")}
        body["messages"][1]["content"][1:1] = two_parts("I will.", "text")
        body["messages"][2]["content"][0]["content"] = two_parts("done", "text")
    else:
        body["messages"] = [each | {"content": two_parts(each["role"], "text")} for each in body["messages"]]
    worker = ScriptedWorker(folders.v41(tmp_path))
    response = servers.router_for(worker).http.post(
        route, json=body | options | {"unknown": [{}] * padding, "model": "tiny"}
    )
    assert response.status_code == 200, response.text
    prompt = worker.text.tokenizer("prompt").decode(worker.engine.jobs[-1].prompt.tolist())
    assert prompt == reference(body, request_class)
