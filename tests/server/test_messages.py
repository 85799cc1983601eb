"""The Messages API, through the anthropic SDK, against a worker whose model follows a script."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessageParam, BetaToolUnionParam

from baton_protocol.errors import ApiError
from baton_protocol.notes import MEDIA_NOTE
from testkit.client import non_streaming
from tests.api.scripted import HELLO, MAX_MODEL_LEN
from tests.server.agents import (
    WEATHER,
    Parcel,
    call,
    chat_request,
    examples_of,
    fail_every_few_tokens,
    last_prompt,
    named_events,
    prompt_of,
)
from tests.text import folders

PATH = "/v1/messages"
TOOL = {"name": "weather", "description": "Looks outside", "input_schema": WEATHER}
PLAIN = {"model": "tiny", "messages": HELLO, "max_tokens": 500}
ASK = PLAIN | {"tools": [TOOL], "thinking": {"type": "adaptive"}}
SCRIPT = f"Let me see.</think>One moment.{call('weather', city='Köln')}{call('weather', city='Oslo')}"


@pytest.fixture
def served(servers, tmp_path):
    router, worker = servers.scripted(tmp_path, api_key="key")
    with anthropic.Anthropic(base_url=router.url, api_key="key", max_retries=0) as client:
        yield client, router, worker


def events_of(router, **body):
    """Return a stream's events, validated against the SDK's schema."""
    events = list(named_events(router.post(PATH, **body, stream=True).iter_lines()))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    return events


def closed_blocks(events):
    started = [event["content_block"]["type"] for event in events if event["type"] == "content_block_start"]
    return [started[event["index"]] for event in events if event["type"] == "content_block_stop"]


def both_ways(client, **request):
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    return streamed, Message.model_validate(client.messages.with_raw_response.create(**request).http_response.json())


def error_of(response, status):
    assert (response.status_code, response.json()["type"]) == (status, "error"), response.text
    assert response.json()["error"].keys() == {"type", "message"}
    return response.json()["error"]


def test_thinking_text_and_calls_come_back_with_and_without_streaming(served):
    client, _, worker = served
    worker.say(SCRIPT)
    worker.engine.cached = 64
    for message in both_ways(client, **ASK):
        thinking, text, *calls = message.content
        assert (thinking.thinking, bool(thinking.signature), text.text) == ("Let me see.", True, "One moment.")
        assert [(each.name, each.input) for each in calls] == [("weather", {"city": city}) for city in ("Köln", "Oslo")]
        assert (calls[0].id != calls[1].id, message.stop_reason) == (True, "tool_use")
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(last_prompt(worker)) - 64, 64)
        assert usage.output_tokens == len(worker.encode(SCRIPT)) + 1


def test_a_stream_that_is_resumed_again_and_again_has_the_events_of_an_undisturbed_one(served):
    _, router, worker = served
    worker.say(SCRIPT)
    undisturbed = events_of(router, **ASK)
    fail_every_few_tokens(worker)
    events = events_of(router, **ASK)
    assert router.metric("baton:resumes_total") > 5
    for key in ("type", "index", "delta", "usage"):
        assert [event.get(key) for event in events] == [event.get(key) for event in undisturbed]
    assert events[0]["message"]["usage"]["input_tokens"] == len(last_prompt(worker))


def test_a_history_as_claude_code_sends_it_gives_the_prompt_of_the_same_chat_and_its_count(served):
    client, router, worker = served
    worker.say(SCRIPT)
    content = client.messages.create(**ASK).content
    blocks = [
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "no such city", "is_error": True},
        {"type": "tool_result", "tool_use_id": content[2].id, "content": [{"type": "text", "text": "rain"}]},
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
    ]
    reminder = {"role": "system", "content": "It is late."}
    request = {
        "model": "tiny",
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")],
        "messages": [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": blocks}, reminder],
        "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
    }
    with client.beta.messages.stream(**request, max_tokens=32000) as stream:
        stream.until_done()
    translated = last_prompt(worker)
    assert client.beta.messages.count_tokens(**request).input_tokens == len(translated)

    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in ("Köln", "Oslo")]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning_content": "Let me see.", "content": "One moment.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Köln", "content": "rain"},
        {"role": "tool", "tool_call_id": "Oslo", "content": "Error: no such city"},
        {"role": "user", "content": "Go on."},
        reminder,
    ]
    function = {"name": "weather", "description": "Looks outside", "parameters": WEATHER}
    non_streaming(router, messages=messages, tools=[{"type": "function", "function": function}])
    assert translated == last_prompt(worker)


def test_the_stop_reason_says_what_ended_the_output(served):
    client, _, worker = served
    worker.say("one two three")
    for fields, expected in [
        ({}, ("one two three", "end_turn", None)),
        ({"max_tokens": len(worker.encode("one"))}, ("one", "max_tokens", None)),
        ({"stop_sequences": ["four", " th"]}, ("one two", "stop_sequence", " th")),
    ]:
        for message in both_ways(client, **PLAIN | fields):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_last_assistant_turn_is_continued(served):
    client, _, worker = served
    client.messages.create(**PLAIN | {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}], "max_tokens": 1})
    assert worker.text.tokenizer("prompt").decode(last_prompt(worker)).endswith("Well,")


def test_a_call_that_is_cut_short_is_never_closed_and_comes_back_as_text(served):
    client, router, worker = served
    begun = "</think><tool_call>weather<arg_key>city</arg_key><arg_value>New"
    worker.say(begun + " York</arg_value></tool_call>")
    request = ASK | {"max_tokens": len(worker.encode(begun))}
    message = client.messages.create(**request)
    assert ([block.type for block in message.content], message.stop_reason) == (["text"], "max_tokens")
    events = events_of(router, **request)
    assert (closed_blocks(events), events[-2]["delta"]["stop_reason"]) == (["text"], "max_tokens")


def test_structured_output_and_forced_calls_are_enforced(served):
    client, _, _ = served
    request = PLAIN | {"extra_body": {"seed": 1}}
    assert isinstance(client.messages.parse(**request, output_format=Parcel).parsed_output, Parcel)
    tools = [{"name": name, "input_schema": Parcel.model_json_schema()} for name in ("a", "b")]
    (tool_call,) = client.messages.create(**request, tools=tools, tool_choice={"type": "tool", "name": "b"}).content
    assert tool_call.name == "b"
    one_of_any = {"type": "any", "disable_parallel_tool_use": True}
    (tool_call,) = client.messages.create(**request, tools=tools, tool_choice=one_of_any).content
    Parcel.model_validate(tool_call.input)


def test_errors_have_anthropics_shape(served):
    client, router, worker = served
    search = {"type": "web_search_20250305", "name": "web_search"}
    stray = [{"role": "user", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]}]
    for fields, param in [
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ({"tools": [search]}, "tools"),
        ({"tools": [TOOL, search], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"messages": stray}, "messages.0"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0"),
        ({"stop_sequences": ["x" * 5000]}, "stop_sequences.0"),
        ({"max_tokens": 0}, "max_tokens"),
    ]:
        error = error_of(router.post(PATH, **ASK | fields, stream=True), 400)
        assert (error["type"], error["message"].partition(":")[0]) == ("invalid_request_error", param)
    assert error_of(router.post(f"{PATH}/count_tokens", **ASK | {"model": "other"}), 404)["type"] == "not_found_error"
    error_of(router.http.get(PATH), 405)
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**ASK)
    worker.engine.refusal = ApiError(429, "The queue is full.")
    assert error_of(router.post(PATH, **ASK, stream=True), 429)["type"] == "rate_limit_error"


def test_an_overflow_has_the_words_on_which_claude_code_recovers(served):
    client, router, _ = served
    long = [{"role": "user", "content": "x" * MAX_MODEL_LEN}]
    count = client.messages.count_tokens(model="tiny", messages=long).input_tokens
    error = error_of(router.post(PATH, messages=long, max_tokens=32000, stream=True), 400)
    assert error["message"] == f"prompt is too long: {count} tokens > {MAX_MODEL_LEN - 1} maximum"
    count, wanted = client.messages.count_tokens(model="tiny", messages=HELLO).input_tokens, MAX_MODEL_LEN - 1
    error = error_of(router.post(PATH, messages=HELLO, max_tokens=wanted), 400)
    assert (
        error["message"] == f"input length and `max_tokens` exceed context limit: {count} + {wanted} > {MAX_MODEL_LEN}"
    )


def test_arguments_reach_the_client_while_the_model_is_still_writing_them(served):
    _, router, worker = served
    begun = "</think><tool_call>weather<arg_key>city</arg_key><arg_value>first line, second line"
    worker.say(begun + " and more" * 9)
    worker.engine.stall_after = len(worker.encode(begun))
    received = ""
    with router.http.stream("POST", PATH, json=ASK | {"stream": True}) as stream:
        for event in named_events(stream.iter_lines()):
            received += event.get("delta", {}).get("partial_json", "")
            if "first line" in received or event["type"] == "ping":
                break
    assert received.startswith('{"city": "first line')


def test_a_malformed_call_fails_a_stream_and_is_text_without_one(served):
    client, router, worker = served
    twice = "<tool_call>weather<arg_key>city</arg_key><arg_value>A</arg_value><arg_key>city</arg_key></tool_call>"
    worker.say(f"</think>{twice}{call('weather', city='Oslo')}")
    events = list(named_events(router.post(PATH, **ASK, stream=True).iter_lines()))
    assert (closed_blocks(events), events[-1]["type"]) == ([], "error")
    with pytest.raises(anthropic.APIStatusError, match="malformed"):
        list(client.messages.create(**ASK, stream=True))
    calls = [block.input for block in client.messages.create(**ASK).content if block.type == "tool_use"]
    assert calls == [{"city": "Oslo"}]


def absent_fields(value):
    """Anthropic's schemas require even the fields that may be null, which its SDK makes optional."""
    if isinstance(value, list):
        return set().union(*map(absent_fields, value))
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return (type(value).model_fields.keys() - value.model_fields_set) | absent_fields([each for _, each in value])


def test_messages_and_events_have_every_field_of_anthropics_schemas(served):
    _, router, worker = served
    worker.say(SCRIPT)
    events = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events_of(router, **ASK))
    message = Message.model_validate(router.post(PATH, **ASK).json())
    assert absent_fields([message, *events]) == set()
    assert message.usage.output_tokens_details.thinking_tokens == len(worker.encode("Let me see.</think>"))


def test_thinking_ends_at_its_budget(served):
    client, _, worker = served
    worker.say("one two three four")
    thinking = {"type": "enabled", "budget_tokens": len(worker.encode("one two"))}
    for message in both_ways(client, **PLAIN, thinking=thinking):
        assert [block.type for block in message.content] == ["thinking", "text"]
        assert message.content[0].thinking == "one two"


def test_omitted_thinking_is_restored_from_its_signature(served):
    client, _, worker = served
    worker.say("Dry é.</think>Water.")
    for message in both_ways(client, **ASK | {"thinking": {"type": "adaptive", "display": "omitted"}}):
        assert message.content[0].thinking == ""
        history = [*HELLO, {"role": "assistant", "content": [block.to_dict() for block in message.content]}, *HELLO]
        assert "<think>Dry é.</think>Water." in prompt_of(worker.text, PATH, messages=history)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return folders.load(folders.v4_preview(tmp_path_factory.mktemp("v4")))


def test_every_block_of_the_sdk_is_accepted_in_a_role_that_may_have_it(v4):
    refused = set()
    for turn in examples_of(BetaMessageParam):
        try:
            assert "Hello" in prompt_of(v4, PATH, messages=[turn, *HELLO])
        except ApiError:
            refused.add((turn["role"], turn["content"][0]["type"]))
    from_assistant = {("user", kind) for kind in ("thinking", "redacted_thinking", "tool_use")}
    assert refused == from_assistant | {("assistant", "tool_result")}


def test_every_tool_of_the_sdk_is_accepted_or_refused_by_name():
    accepted = set()
    for tool in examples_of(BetaToolUnionParam):
        try:
            chat_request(PATH, messages=HELLO, tools=[TOOL, tool])
            accepted.add(tool["type"].partition("_")[0])
        except ApiError as error:
            assert error.message.startswith(f"tools.1: the built-in tool '{tool['type']}'")
    assert accepted == {"custom", "web", "tool"}


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
PUMP = {"name": "pump", "description": "Moves water.", "input_schema": {}, "defer_loading": True}


def result(*blocks):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (PICTURE, MEDIA_NOTE),
        (PICTURE | {"type": "document", "title": "Plan"}, f"Plan\n{MEDIA_NOTE}"),
        ({"type": "document", "source": {"type": "text", "data": "Sow."}}, "Sow."),
        ({"type": "document", "source": {"type": "content", "content": [PICTURE]}}, MEDIA_NOTE),
        ({"type": "search_result", "title": "Peas", "source": "book", "content": "Sow."}, "Peas\nbook\nSow."),
        ({"type": "browser_state", "tabs": [{"title": "Peas"}]}, '[browser_state: {"tabs":[{"title":"Peas"}]}]'),
    ],
)
def test_the_model_reads_what_a_block_says_and_none_of_its_encoded_data(v4, block, expected):
    assert f">{expected}<" in prompt_of(v4, PATH, messages=[{"role": "user", "content": [block]}])
    assert f"<tool_result>{expected}<" in prompt_of(v4, PATH, messages=[*HELLO, USE, result(block)])


def test_another_servers_search_is_shown_as_a_call_and_its_result():
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "frost"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"title": "May", "encrypted_content": "A"}]},
        {"type": "text", "text": "In May."},
    ]
    _, called, found, reply = chat_request(PATH, messages=[*HELLO, {"role": "assistant", "content": blocks}]).messages
    assert called.tool_calls[0].function.arguments == {"query": "frost"}
    assert (found.role, found.content, reply.content) == ("tool", ['{"result":[{"title":"May"}]}'], ["In May."])


def change(kind, **tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


@pytest.mark.parametrize(
    ("declared", "turn"),
    [
        ([PUMP], result({"type": "tool_reference", "tool_name": "pump"})),
        ([PUMP], change("tool_addition", type="tool_reference", name="pump")),
        ([], change("tool_addition", type="tool_definition", definition=PUMP | {"defer_loading": False})),
    ],
)
def test_a_tool_that_the_history_loads_leaves_the_prefix_unchanged(v4, declared, turn):
    before = prompt_of(v4, PATH, messages=HELLO, tools=[TOOL])
    assert prompt_of(v4, PATH, messages=HELLO, tools=[TOOL, *declared]) == before
    after = prompt_of(v4, PATH, messages=[*HELLO, USE, turn], tools=[TOOL, *declared])
    assert after.startswith(before)
    assert "Moves water." in after


def test_deferred_tools_are_listed_if_only_the_server_could_search_for_them(v4):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Moves water." in prompt_of(v4, PATH, messages=HELLO, tools=[TOOL, PUMP, search])


def test_a_removed_tool_stays_in_the_prompt_and_cannot_be_called_until_it_is_added_again():
    def request(*kinds):
        changes = [change(kind, type="tool_reference", name="weather") for kind in kinds]
        return chat_request(PATH, messages=[*HELLO, *changes], tools=[TOOL, PUMP])

    assert request("tool_removal").tools == request().tools
    assert [tool.name for tool in request("tool_removal").callable_tools] == ["pump"]
    assert request("tool_removal", "tool_addition").tool_choice == "auto"


def keeping(keep):
    return {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}}


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, []),
        (keeping("all"), [0, 1, 2]),
        (keeping({"type": "all"}), [0, 1, 2]),
        (keeping({"type": "thinking_turns", "value": 2}), [1, 2]),
        ({"thinking": {"type": "enabled", "clear_thinking": False}}, [0, 1, 2]),
    ],
)
def test_the_client_chooses_how_much_earlier_thinking_is_kept(v4, fields, kept):
    messages = list(HELLO)
    for number in range(3):
        messages += [{"role": "assistant", "content": [{"type": "thinking", "thinking": f"hm {number}"}]}, *HELLO]
    prompt = prompt_of(v4, PATH, **{"messages": messages, "thinking": {"type": "adaptive"}} | fields)
    assert [number for number in range(3) if f"hm {number}" in prompt] == kept


def test_a_system_turn_can_expire_and_set_the_effort():
    reminder = {"role": "system", "content": "Late.", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "max"}}
    request = chat_request(PATH, messages=[*HELLO, effort, reminder], output_config={"effort": "low"})
    assert ([message.content for message in request.messages], request.effort) == ([["Hello"], ["Late."]], "max")
    assert "Late." not in str(chat_request(PATH, messages=[*HELLO, reminder, USE, result()]).messages)
