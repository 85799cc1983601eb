"""The Responses API, through the openai SDK, against a worker whose model follows a script."""

import functools
import json
import operator

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseInputItemParam, ResponseStreamEvent, ToolParam
from openresponses_types import types as open_responses

from baton_protocol.errors import ApiError
from baton_protocol.notes import MEDIA_NOTE
from baton_server.apis.partial_json import FirstStringDecoder
from testkit.client import error_of, non_streaming
from tests.api.scripted import MAX_MODEL_LEN, ScriptedWorker
from tests.server.agents import (
    WEATHER,
    Parcel,
    call,
    chat_request,
    examples_of,
    fail_every_few_tokens,
    last_prompt,
    named_events,
    parse,
    prompt_of,
)
from tests.text import folders

PATH = "/v1/responses"
TOOLS = [
    {"type": "function", "name": "weather", "description": "Looks outside", "parameters": WEATHER},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "web_search"},
    {"type": "namespace", "name": "maps", "description": "", "tools": [{"type": "function", "name": "find"}]},
]
ASK = {"model": "tiny", "input": "Hello", "tools": TOOLS}
CALLS = call("weather", city="Köln") + call("patch", input='*** "a"\n+b') + call("maps.find")
SCRIPT = f"Let me see.</think>One moment.{CALLS}"


@pytest.fixture
def served(servers, tmp_path):
    router, worker = servers.scripted(tmp_path, api_key="key")
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0) as client:
        yield client, router, worker


def events_of(router, **body):
    """Return a stream's events, validated against the SDK's schema."""
    events = list(named_events(router.post(PATH, **body, stream=True).iter_lines()))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def finished_items(events):
    return [event["item"]["type"] for event in events if event["type"] == "response.output_item.done"]


def summarize(response):
    found = []
    for item in response.output:
        if item.type in ("message", "reasoning"):
            found.append((item.type, item.content[0].text))
        else:
            value = json.loads(item.arguments) if item.type == "function_call" else item.input
            found.append((item.type, item.namespace, item.name, value))
    return found


def test_reasoning_text_and_each_kind_of_call_come_back_with_and_without_streaming(served):
    client, router, worker = served
    worker.say(SCRIPT)
    worker.engine.cached = 64
    with client.responses.stream(**ASK) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, Response.model_validate(router.post(PATH, **ASK).json())):
        assert summarize(response) == [
            ("reasoning", "Let me see."),
            ("message", "One moment."),
            ("function_call", None, "weather", {"city": "Köln"}),
            ("custom_tool_call", None, "patch", '*** "a"\n+b'),
            ("function_call", "maps", "find", {}),
        ]
        usage = response.usage
        assert (response.status, len(response.tools)) == ("completed", len(TOOLS))
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(last_prompt(worker)), 64)
        assert usage.output_tokens == len(worker.encode(SCRIPT)) + 1
        assert usage.output_tokens_details.reasoning_tokens == len(worker.encode("Let me see.</think>"))


def test_a_stream_that_is_resumed_again_and_again_has_the_events_of_an_undisturbed_one(served):
    _, router, worker = served
    worker.say(SCRIPT)
    undisturbed = events_of(router, **ASK)
    fail_every_few_tokens(worker)
    events = events_of(router, **ASK)
    assert router.metric("baton:resumes_total") > 5
    assert [(event["type"], event.get("delta")) for event in events] == [
        (event["type"], event.get("delta")) for event in undisturbed
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert events[0]["response"]["id"] == events[-1]["response"]["id"]
    for item in done:
        deltas = [event["delta"] for event in events if event.get("item_id") == item["id"] and "delta" in event]
        assert "".join(deltas) == (item.get("arguments") or item.get("input") or item["content"][0]["text"])


def test_a_replayed_history_gives_the_prompt_of_the_same_chat(served):
    client, router, worker = served
    worker.say(f"Hm.</think>One moment.{call('weather', city='Köln')}")
    request = {"model": "tiny", "instructions": "Be brief.", "tools": TOOLS[:1]}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    reasoning, message, tool_call = client.responses.create(**request, input=[question]).output
    result = {"type": "function_call_output", "call_id": tool_call.call_id, "output": "rain"}
    client.responses.create(**request, input=[question, reasoning, tool_call, message, result])  # as Codex orders them
    translated = last_prompt(worker)

    calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "One moment.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    function = {"name": "weather", "description": "Looks outside", "parameters": WEATHER}
    non_streaming(router, messages=messages, tools=[{"type": "function", "function": function}])
    assert translated == last_prompt(worker)


def test_custom_and_namespaced_calls_are_replayed_as_the_model_wrote_them(served):
    client, _, worker = served
    worker.say(SCRIPT)
    output = client.responses.create(**ASK).output
    picture = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    result = {"type": "custom_tool_call_output", "call_id": output[3].call_id, "output": picture}
    client.responses.create(**ASK | {"input": [{"role": "user", "content": "Hello"}, *output, result]})
    prompt = worker.text.tokenizer("prompt").decode(last_prompt(worker))
    assert SCRIPT in prompt
    assert "start: /.+/" in prompt
    assert "picture or file was left out" in prompt


@pytest.mark.parametrize("name", ["weather", "patch"])
def test_a_call_that_is_cut_short_is_never_one_that_could_be_run(served, name):
    client, router, worker = served
    begun = f"</think><tool_call>{name}<arg_key>input</arg_key><arg_value>rm -r /tmp"
    worker.say(begun + "/mine</arg_value></tool_call>")
    request = ASK | {"max_output_tokens": len(worker.encode(begun))}
    events, response = events_of(router, **request), client.responses.create(**request)
    assert finished_items(events) == [item["type"] for item in events[-1]["response"]["output"]] == ["message"]
    assert not [event for event in events if event["type"].endswith(("arguments.done", "input.done"))]
    assert events[-1]["type"] == "response.incomplete"
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.type for item in response.output] == ["message"]


def test_structured_output_and_forced_calls_are_enforced(served):
    client, _, _ = served
    request = {"model": "tiny", "input": "Hello", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    assert isinstance(client.responses.parse(**request, text_format=Parcel).output_parsed, Parcel)
    tools = [{"type": "function", "name": name, "parameters": Parcel.model_json_schema()} for name in ("a", "b")]
    named = {"type": "function", "name": "b"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (tool_call,) = client.responses.create(
            **request, tools=tools, tool_choice=choice, parallel_tool_calls=False
        ).output
        assert tool_call.name == "b"
        Parcel.model_validate_json(tool_call.arguments)


def test_an_error_names_this_apis_field(served):
    _, router, worker = served
    for fields, param in [
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input.0.content.0.text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"type": "function_call_output", "call_id": "1"}]}, "input.0.output"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools.0"),
        ({"tools": TOOLS[:1] * 2}, "tools"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
    ]:
        assert error_of(router.post(PATH, **ASK | fields, stream=True), 400)["param"] == param
    stateful = error_of(router.post(PATH, **ASK, previous_response_id="resp_1"), 400)
    assert (stateful["param"], "stateless" in stateful["message"]) == ("previous_response_id", True)
    error_of(router.post(PATH, **ASK | {"model": "other"}), 404)
    assert not worker.engine.jobs


def test_an_overflow_is_a_400_or_in_a_stream_a_failed_response(served):
    _, router, _ = served
    request = {"input": "x" * MAX_MODEL_LEN}
    error = error_of(router.post(PATH, **request), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    *_, last = named_events(router.post(PATH, **request, stream=True).iter_lines())
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(("name", "key"), [("weather", "city"), ("patch", "input")])
def test_arguments_reach_the_client_while_the_model_is_still_writing_them(served, name, key):
    client, _, worker = served
    begun = f"</think><tool_call>{name}<arg_key>{key}</arg_key><arg_value>first line, second line"
    worker.say(begun + " and more" * 9)
    worker.engine.stall_after = len(worker.encode(begun))
    received = ""
    with client.responses.create(**ASK, stream=True, timeout=30) as stream:
        for event in stream:
            received += getattr(event, "delta", "")
            if "first line" in received or (event.type == "response.in_progress" and event.sequence_number > 1):
                break  # the second is a keep-alive, so nothing more will come
    assert received.startswith('{"city": "first line' if name == "weather" else "first line")


@settings(derandomize=True, database=None, deadline=None)
@given(st.text('a"\\\n\x01é😀u'), st.booleans(), st.integers(1, 7))
def test_a_custom_tools_input_is_decoded_wherever_its_json_is_split(value, ensure_ascii, size):
    text, decoder = json.dumps({"input": value, "other": "b"}, ensure_ascii=ensure_ascii), FirstStringDecoder()
    assert "".join(decoder.feed(text[start : start + size]) for start in range(0, len(text), size)) == value


@pytest.mark.parametrize(
    "broken",
    [
        "<tool_call>weather<arg_key>city</arg_key><arg_value>A</arg_value><arg_key>city</arg_key></tool_call>",
        call("patch", one="a", other="b"),
    ],
)
def test_a_malformed_call_fails_a_stream_and_is_text_without_one(served, broken):
    client, router, worker = served
    worker.say(f"</think>{call('maps.find')}{broken}{call('maps.find')}")
    events = events_of(router, **ASK)
    assert (finished_items(events), events[-1]["type"]) == (["function_call"], "response.failed")
    assert events[-1]["response"]["error"]["code"] == "server_error"
    calls = [item.name for item in client.responses.create(**ASK).output if item.type != "message"]
    assert calls == ["find", "find"]


def test_text_after_a_call_does_not_break_it(served):
    _, router, worker = served
    worker.say(f"</think>{call('maps.find')}And then.{call('maps.find')}")
    assert finished_items(events_of(router, **ASK)) == ["function_call", "message", "function_call"]


def test_a_call_with_one_plain_meaning_is_delivered(served):
    client, _, worker = served
    both = [{"type": "function", "name": "draw"}]
    tools = [*TOOLS, *({"type": "namespace", "name": name, "tools": both} for name in ("pen", "brush"))]
    names = ("find", "maps__find", "pen_draw", "draw")
    worker.say("</think>" + call("patch", diff="+a") + "".join(map(call, names)))
    with client.responses.stream(**ASK | {"tools": tools}) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, client.responses.create(**ASK | {"tools": tools})):
        assert summarize(response) == [
            ("custom_tool_call", None, "patch", "+a"),
            ("function_call", "maps", "find", {}),
            ("function_call", "maps", "find", {}),
            ("function_call", "pen", "draw", {}),
            ("function_call", None, "draw", {}),
        ]


def test_reasoning_comes_as_a_summary_and_is_restored_from_its_encrypted_content(served):
    client, router, worker = served
    worker.say("Dry é.</think>Water.")
    request = ASK | {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    deltas = [event for event in events_of(router, **request) if event["type"].startswith("response.reasoning")]
    assert {event["summary_index"] for event in deltas} == {0}
    assert "".join(event.get("delta", "") for event in deltas) == "Dry é."
    with client.responses.stream(**request) as stream:
        item = stream.get_final_response().output[0]
    assert item.summary[0].text == item.content[0].text == "Dry é."
    history = [QUESTION, {"type": "reasoning", "summary": [], "encrypted_content": item.encrypted_content}]
    assert "<think>Dry é.</think>" in prompt_of(worker.text, PATH, input=history)
    foreign = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "gAAA"}
    assert "<think>Hm.</think>" in prompt_of(worker.text, PATH, input=[QUESTION, foreign])


def test_responses_and_events_are_valid_in_the_open_responses_specification(served):
    _, router, worker = served
    worker.say(f"Hm.</think>One moment.{call('weather', city='Köln')}")
    schemas = [schema for name, schema in vars(open_responses).items() if name.endswith("StreamingEvent")]
    adapter = pydantic.TypeAdapter(functools.reduce(operator.or_, schemas))
    plain = {"input": "Hello", "tools": TOOLS[:1], "reasoning": {"summary": "auto"}}
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]}
    full = {"tool_choice": choice, "text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]}
    for request in (plain, plain | full, plain | {"max_output_tokens": 20}):
        open_responses.ResponseResource.model_validate(router.post(PATH, **request).json())
        for event in events_of(router, **request):
            adapter.validate_python(event)
    for event in named_events(router.post(PATH, input="x" * MAX_MODEL_LEN, stream=True).iter_lines()):
        adapter.validate_python(event)


def test_a_response_reports_the_temperature_that_it_was_sampled_at(servers, tmp_path):
    (folders.glm(tmp_path) / "generation_config.json").write_text('{"temperature": 0.5, "top_p": 0.75}')
    worker = ScriptedWorker(tmp_path)
    response = servers.router_for(worker).post(PATH, input="Hello", top_p=0.25, max_output_tokens=1).json()
    sampling = worker.engine.jobs[-1].sampling
    assert (response["temperature"], response["top_p"]) == (sampling.temperature, sampling.top_p) == (0.5, 0.25)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return folders.load(folders.v4_preview(tmp_path_factory.mktemp("v4")))


QUESTION = {"role": "user", "content": "Hello"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
PUMP = {"type": "function", "name": "pump", "description": "Moves water.", "defer_loading": True}


def test_every_item_of_the_sdk_is_accepted_or_refused_with_what_to_do(v4):
    refusals = {}
    for item in examples_of(ResponseInputItemParam):
        try:
            assert prompt_of(v4, PATH, input=[QUESTION, item, QUESTION]).endswith("Hello<｜Assistant｜><think>")
        except ApiError as error:
            refusals[item["type"]] = error.message
    assert refusals.keys() == {"item_reference", "compaction_trigger"}
    assert "store: false" in refusals["item_reference"]
    with pytest.raises(ApiError, match="store: false"):
        chat_request(PATH, input=[{"id": "msg_1"}])


def test_every_tool_of_the_sdk_is_accepted_or_refused_by_name():
    accepted = set()
    for tool in examples_of(ToolParam):
        try:
            chat_request(PATH, input="Hello", tools=[TOOLS[0], tool])
            accepted.add(tool["type"].partition("_search")[0])
        except ApiError as error:
            assert error.message.startswith(f"tools.1: the built-in tool '{tool['type']}'")
    assert accepted == {"function", "custom", "namespace", "tool", "web"}


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([{"role": "user", "content": [{"type": "input_image", "image_url": "AAAA"}]}], MEDIA_NOTE),
        (
            [
                {
                    "type": "agent_message",
                    "author": "/root",
                    "content": [{"type": "encrypted_content", "encrypted_content": "Dig."}],
                }
            ],
            "/root]\nDig.",
        ),
        ([{"type": "image_generation_call", "result": "AAAA", "size": "1"}], '[image_generation_call: {"size":"1"}]'),
        ([{"type": "compaction", "encrypted_content": "AAAA"}], "summarized the earlier conversation"),
        (
            [
                {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
                {"role": "developer", "content": "Approved."},
                {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a"}]},
            ],
            '<｜User｜><tool_result>{"output":[{"stdout":"a"}]}</tool_result>\n\nApproved.',
        ),
    ],
)
def test_the_model_reads_what_an_item_says_and_none_of_its_encoded_data(v4, items, expected):
    prompt = prompt_of(v4, PATH, input=[QUESTION, *items])
    assert expected in prompt
    assert "AAAA" not in prompt


def test_the_client_runs_a_tool_search_and_the_model_calls_what_it_found(served):
    client, router, worker = served
    worker.say(f"</think>{call('tool_search', query='water')}")
    assert finished_items(events_of(router, input=[QUESTION], tools=[SEARCH])) == ["tool_search_call"]
    (search,) = client.responses.create(model="tiny", input=[QUESTION], tools=[SEARCH]).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "water"})
    namespace = {"type": "namespace", "name": "well", "description": "", "tools": [PUMP]}
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [namespace]}
    worker.say(f"</think>{call('well.pump')}")
    response = client.responses.create(model="tiny", input=[QUESTION, search, found], tools=[SEARCH])
    assert summarize(response) == [("function_call", "well", "pump", {})]


@pytest.mark.parametrize(
    ("declared", "item"),
    [
        ([], {"type": "tool_search_output", "tools": [PUMP]}),
        ([PUMP], {"type": "tool_search_output", "tools": [PUMP]}),
        ([], {"type": "additional_tools", "role": "developer", "tools": [PUMP]}),
        ([], {"type": "configuration_update", "tools": {"add": [{"definition": PUMP}]}}),
        ([PUMP], {"type": "configuration_update", "tools": {"replace": [{"reference": PUMP}]}}),
    ],
)
def test_a_tool_that_the_history_adds_leaves_the_prefix_and_its_routing_unchanged(v4, declared, item):
    history = [{"role": "user", "content": "Hello " * 200}, {"role": "assistant", "content": "Hi"}]
    before = {"input": [*history, QUESTION], "tools": [SEARCH, *declared]}
    after = before | {"input": [*history, QUESTION, history[1], item]}
    assert "Moves water." not in prompt_of(v4, PATH, **before)
    assert "Moves water." in prompt_of(v4, PATH, **after).removeprefix(prompt_of(v4, PATH, **before))
    assert prompt_of(v4, PATH, **after).startswith(prompt_of(v4, PATH, **before))
    assert parse(PATH, **after).generation.prefix.keys[0] == parse(PATH, **before).generation.prefix.keys[0]
    assert "pump" in [tool.name for tool in chat_request(PATH, **after).callable_tools]


def test_tools_are_listed_if_they_open_the_input_or_only_the_server_could_search_for_them(v4):
    listed = prompt_of(v4, PATH, input="Hello", tools=[PUMP | {"defer_loading": False}])
    opening = {"type": "additional_tools", "tools": [PUMP | {"defer_loading": False}]}
    assert prompt_of(v4, PATH, input=[opening, QUESTION]) == listed
    assert prompt_of(v4, PATH, input="Hello", tools=[PUMP, {"type": "tool_search"}]) == listed


def test_a_namespaces_description_is_shown_once_and_stays_where_it_was_first_shown(v4):
    def found(*names):
        tools = [PUMP | {"name": name} for name in names]
        namespace = {"type": "namespace", "name": "well", "description": "Never at noon.", "tools": tools}
        return {"type": "tool_search_output", "tools": [namespace]}

    first = prompt_of(v4, PATH, input=[QUESTION, found("a")], tools=[SEARCH])
    second = prompt_of(v4, PATH, input=[QUESTION, found("a"), found("b", "a")], tools=[SEARCH])
    assert second.startswith(first.removesuffix("<｜Assistant｜><think>"))
    assert (first.count("Never at noon."), second.count("Never at noon.")) == (1, 1)
    listed = found("a", "b")["tools"][0] | {"tools": [{"type": "function", "name": name} for name in "ab"]}
    assert prompt_of(v4, PATH, input="Hello", tools=[listed]).count("Never at noon.") == 1


def test_a_configuration_update_removes_tools_and_overrides_the_effort(v4):
    removal = {"remove": [{"type": "namespace", "name": "maps"}, {"type": "custom", "name": "patch"}]}
    update = {"type": "configuration_update", "tools": removal, "reasoning": {"effort": "none"}}
    request = chat_request(PATH, input=[QUESTION, update], tools=TOOLS)
    assert ([tool.name for tool in request.callable_tools], request.wants_thinking) == (["weather"], False)
    assert request.tools == chat_request(PATH, input=[QUESTION], tools=TOOLS).tools
    assert "maps.find, patch" in request.messages[-1].content[0]


def test_the_model_goes_on_from_reasoning_that_ends_the_input(v4):
    reasoning = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Dry."}]}
    assert prompt_of(v4, PATH, input=[QUESTION, reasoning]) == prompt_of(v4, PATH, input=[QUESTION]) + "Dry.</think>"


def test_the_reasoning_context_and_the_verbosity_reach_the_prompt(v4):
    history = [QUESTION, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Dry."}]}, QUESTION]
    assert "Dry." not in prompt_of(v4, PATH, input=history)
    assert "Dry." in prompt_of(v4, PATH, input=history, reasoning={"context": "all_turns"})
    assert "brief" in prompt_of(v4, PATH, input="Hello", text={"verbosity": "low"})
