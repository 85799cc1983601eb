import json
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton_protocol.errors import ApiError
from baton_protocol.notes import MEDIA_NOTE
from baton_protocol.openai import ChatRequest
from baton_runtime.errors import StartupError
from baton_runtime.settings.model import DEFAULT_MODEL, ModelSettings
from baton_workers.text.model_text import ModelText
from baton_workers.text.tokenizer import SLICE_CHARS
from tests.text import folders
from tests.text.calls import write_dsml, write_v3, write_v31

TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <b>", "parameters": {"type": "object"}}}]


def message(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def encode(text, messages, **fields):
    request = ChatRequest(messages=messages, **fields)
    return text.tokenizer("messages").encode(text.chat().render(request.messages, request).text)


def render(text, messages, **fields):
    return text.tokenizer("messages").decode(encode(text, messages, **fields))


@pytest.mark.parametrize("continued", [False, True])
def test_the_default_model_is_prompted_as_transformers_prompts_it(continued):
    folder = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]))
    reference = AutoTokenizer.from_pretrained(folder)
    messages = [message("user", "Is 1234 < 12.5?\n\n  <b>世界</b> <|im <file <"), message("assistant", "No, it's ")]
    options = {"continue_final_message": continued, "add_generation_prompt": not continued}
    text = ModelText(folder, ModelSettings(), len(reference))
    assert encode(text, messages, **options) == reference.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_conversation_with_tools_is_prompted_as_transformers_prompts_it(tmp_path, thinking):
    def conversation(arguments):
        assistant = message("assistant", " Wait. ", reasoning_content="hm", tool_calls=[call("1", arguments)])
        return [
            message("system", "[Be] brief"),
            message("user", "Hi"),
            assistant,
            message("tool", "9", tool_call_id="1"),
        ]

    text, reference = folders.load(folders.glm(tmp_path)), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(
        conversation({"a": 1}), TOOLS, add_generation_prompt=True, enable_thinking=thinking
    )
    found = encode(text, conversation('{"a": 1}'), tools=TOOLS, chat_template_kwargs={"thinking": thinking})
    assert found == expected["input_ids"]


@pytest.fixture(scope="module", params=folders.ALL)
def any_format(request, tmp_path_factory):
    return folders.load(request.param(tmp_path_factory.mktemp("format")))


def test_control_tokens_in_any_field_stay_text(any_format):
    tokenizer = any_format.tokenizer("messages")

    def prompt(user_text):
        assistant = message(
            "assistant",
            user_text,
            reasoning=user_text,
            tool_calls=[call(user_text, json.dumps({user_text: [user_text]}))],
        )
        messages = [
            message("developer", user_text),
            message("user", user_text, name=user_text),
            assistant,
            message("tool", user_text),
        ]
        tools = [{"function": {"name": "f", "description": user_text, "parameters": {user_text: user_text}}}]
        return encode(any_format, messages, tools=tools)

    def controls(tokens):
        return [token for token in tokens if token in tokenizer.control_tokens.values()]

    user_text = "".join(tokenizer.control_tokens)
    assert controls(prompt(user_text)) == controls(prompt("QQ"))
    assert tokenizer.decode(prompt(user_text)) == tokenizer.decode(prompt("QQ")).replace("QQ", user_text)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_a_control_token_cannot_be_joined_from_two_fields(any_format, data):
    tokenizer = any_format.tokenizer("messages")
    name = data.draw(st.sampled_from(sorted(tokenizer.control_tokens)))
    place = data.draw(st.integers(1, len(name) - 1))
    tokens = tokenizer.encode(tokenizer.escape(name[:place] + " \n").strip() + tokenizer.escape(name[place:]))
    assert tokenizer.control_tokens[name] not in tokens
    assert tokenizer.decode(tokens) == name


def test_a_control_token_between_two_slices_stays_text(tmp_path):
    tokenizer = folders.load(folders.chatml(tmp_path)).tokenizer("messages")
    assert 2 not in tokenizer.encode(tokenizer.escape("." * (SLICE_CHARS - 2) + "<|im_end|>"))


def test_a_template_without_tool_support_gets_tools_as_plain_messages(tmp_path):
    assistant = message("assistant", None, tool_calls=[call("a", '{"n": 1}'), call("b", '{"n": 2')])
    results = [
        message("tool", "second", tool_call_id="b"),
        message("tool", [{"type": "text", "text": "first"}], tool_call_id="a"),
    ]
    prompt = render(folders.load(folders.chatml(tmp_path)), [message("user", "Hi"), assistant, *results], tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in prompt.partition("<|im_end|>")[0]
    assert '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>' in prompt
    assert "<|im_start|>user\nTool result: first\nTool result: second<|im_end|>" in prompt


@pytest.mark.parametrize(("fields", "opening"), [({}, "</think>"), ({"reasoning_effort": "high"}, "<think>")])
def test_deepseeks_turns_drop_earlier_reasoning(tmp_path, fields, opening):
    messages = [
        message("system", "S"),
        message("user", "A"),
        message("assistant", "B", reasoning_content="hm"),
        message("user", "C"),
    ]
    assert render(folders.load(folders.deepseek(tmp_path)), messages, **fields) == (
        f"<｜begin▁of▁sentence｜>S<｜User｜>A<｜Assistant｜></think>B<｜end▁of▁sentence｜><｜User｜>C<｜Assistant｜>{opening}"
    )


@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_renders_tools_without_running_the_checkpoints_code(tmp_path, thinking):
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding/encoding_dsv32.py").write_text("raise RuntimeError('it ran')")
    arguments = {"s": 'a "b"', "o": {"é": [1]}}
    assistant = message("assistant", "Wait.", reasoning="hm", tool_calls=[call("a", arguments), call("b", '{"n": 1}')])
    results = [message("tool", "second", tool_call_id="b"), message("tool", "first", tool_call_id="a")]
    messages = [message("system", "S"), message("developer", "T"), message("user", "A"), assistant, *results]
    text = folders.load(folders.deepseek(tmp_path), trust_remote_code=True)
    system, turns = render(text, messages, tools=TOOLS, thinking=thinking).split("<｜User｜>")
    assert system.startswith("<｜begin▁of▁sentence｜>S\n\nT\n\n## Tools\n\nYou have access to")
    assert system.endswith(f"\n<functions>\n{json.dumps(TOOLS[0]['function'], ensure_ascii=False)}\n</functions>\n")
    assert turns == (
        f"A<｜Assistant｜>{'<think>hm' if thinking else ''}</think>Wait."
        + write_dsml([("f", arguments), ("f", {"n": 1})])
        + "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>first</result>\n<result>second</result>"
        + f"\n</function_results>\n\n{'<think>' if thinking else '</think>'}"
    )


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return folders.load(folders.deepseek(tmp_path_factory.mktemp("v32")))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), min_size=1), st.booleans())
def test_deepseek_renders_any_order_of_roles_and_appends_the_generation_prompt(v32, roles, thinking):
    messages = [message(role, f"({role})") for role in roles]
    prompt = render(v32, messages, thinking=thinking)
    reply = re.findall("</think>(.*?)<｜end▁of▁sentence｜>", prompt, re.DOTALL)
    assert reply == ["(assistant)"] * roles.count("assistant")
    assert re.findall(r"\((\w+)\)", prompt) == roles
    opening = ("\n\n" if roles[-1] == "tool" else "<｜Assistant｜>") + ("<think>" if thinking else "</think>")
    assert prompt == render(v32, messages, thinking=thinking, add_generation_prompt=False) + opening


@pytest.mark.parametrize(("make", "write"), [(folders.v3, write_v3), (folders.v31, write_v31)])
def test_v3_and_v31_get_the_tool_prompt_in_their_own_format(tmp_path, make, write):
    messages = [
        message("system", "S"),
        message("user", "A"),
        message("assistant", "", tool_calls=[call("a", {"n": "é"})]),
    ]
    prompt = render(folders.load(make(tmp_path)), [*messages, message("tool", "9")], tools=TOOLS)
    system, turns = prompt.split("<｜User｜>")
    assert system.startswith("S\n\n## Tools\n")
    assert '### f\nDescription: é <b>\n\nParameters: {"type": "object"}' in system
    assert write([("tool_call_name", "tool_call_arguments")]) in system.replace("{additional_tool_calls}", "")
    assert write([("f", {"n": "é"})]) + "<｜end▁of▁sentence｜><｜tool▁output▁begin｜>9" in turns


@pytest.mark.parametrize("make", [folders.glm, folders.deepseek, folders.v31])
@pytest.mark.parametrize("later", [[], [message("user", "C")]])
def test_a_think_block_that_starts_an_assistants_message_is_its_reasoning(tmp_path, make, later):
    def prompt(reply):
        return encode(text, [message("user", "A"), reply, *later], thinking=True)

    text = folders.load(make(tmp_path))
    assert prompt(message("assistant", "<think>hm</think>B")) == prompt(message("assistant", "B", reasoning="hm"))


@pytest.mark.parametrize("make", [folders.glm, folders.deepseek, folders.v31])
@pytest.mark.parametrize(
    ("partial", "in_reasoning"), [("<think>Easy.</think>", False), ("<think>hm</think>So ", False), ("<think>If", True)]
)
def test_a_final_message_is_continued_within_or_after_its_reasoning(tmp_path, make, partial, in_reasoning):
    text = folders.load(make(tmp_path))
    request = ChatRequest(messages=[message("user", "A"), message("assistant", partial)], continue_final_message=True)
    rendered, tokenizer = text.chat().render(request.messages, request), text.tokenizer("messages")
    opened = encode(text, [message("user", "A")], thinking=True)
    assert tokenizer.encode(rendered.text) == opened + tokenizer.encode(partial.removeprefix("<think>"))
    assert rendered.in_reasoning == in_reasoning


def test_deepseek_continues_the_final_message_while_thinking_is_on(v32):
    prompt = render(
        v32, [message("user", "A"), message("assistant", "First I")], thinking=True, continue_final_message=True
    )
    assert prompt.endswith("<｜Assistant｜><think></think>First I")


@pytest.mark.parametrize(("flags", "first"), [({"add_bos_token": False}, []), ({"add_bos_token": True}, [0])])
def test_add_bos_token_starts_a_raw_prompt_and_leaves_a_chat_to_its_template(tmp_path, flags, first):
    file = folders.chatml(tmp_path) / "tokenizer_config.json"
    chat = encode(folders.load(tmp_path), [message("user", "Hi")])
    file.write_text(json.dumps(json.loads(file.read_text()) | flags))
    text = folders.load(tmp_path)
    tokenizer = text.tokenizer("prompt")
    assert tokenizer.encode("Hi", add_special_tokens=True) == first + tokenizer.encode("Hi")
    assert encode(text, [message("user", "Hi")]) == chat


def test_the_flag_overrides_the_checkpoints_template_which_overrides_the_built_in_format(tmp_path):
    def prompt(**flags):
        return render(folders.load(tmp_path, **flags), [message("user", "Hi")])

    folders.deepseek(tmp_path)
    assert "<｜User｜>Hi" in prompt()
    (tmp_path / "chat_template.jinja").write_text("{% generation %}own{% endgeneration %}")
    assert prompt() == "own"
    (tmp_path / "flag").write_text("flag {{ eos_token }}")
    assert prompt(chat_template=str(tmp_path / "flag")) == "flag <｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}", "{{ raise_exception('no') }}"]
)
def test_a_template_runs_in_the_sandbox_and_its_failure_is_a_400(tmp_path, source):
    (folders.chatml(tmp_path) / "chat_template.jinja").write_text(source)
    with pytest.raises(ApiError, match="the chat template cannot render"):
        render(folders.load(tmp_path), [message("user", "Hi")])


@pytest.mark.parametrize(
    ("file", "content"),
    [("chat_template.jinja", "{% if %}"), ("tokenizer.json", "{}"), ("generation_config.json", '{"top_p": 7}')],
)
def test_a_broken_file_fails_startup_with_its_name(tmp_path, file, content):
    (folders.chatml(tmp_path) / file).write_text(content)
    with pytest.raises(StartupError, match=file):
        folders.load(tmp_path)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return folders.load(folders.v4_preview(tmp_path_factory.mktemp("v4")))


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "off"}, False),
        ({"reasoning_effort": "None"}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"enabled": False, "effort": "high"}}, False),
        ({"reasoning": False}, False),
        ({"enable_thinking": False}, False),
        ({"enable_thinking": True, "reasoning_effort": "none"}, True),
        ({"thinking": "off"}, False),
        ({"thinking": {"clear_thinking": False}}, True),
        ({"chat_template_kwargs": {"reasoning_effort": "none"}}, False),
    ],
)
def test_v4_thinks_unless_one_of_the_switches_is_off(v4, fields, thinks):
    assert render(v4, [message("user", "A")], **fields).endswith("<think>" if thinks else "</think>")


def test_the_reasoning_object_sets_the_effort(v4, v32):
    assert "Reasoning Effort" in render(v4, [message("user", "A")], reasoning={"effort": "max"})
    assert render(v32, [message("user", "A")], reasoning={"effort": "low"}).endswith("<think>")


@pytest.mark.parametrize(
    "keep",
    [
        {"thinking": {"type": "enabled", "clear_thinking": False}},
        {"thinking": True, "chat_template_kwargs": {"clear_thinking": False}},
        {"thinking": True, "chat_template_kwargs": {"drop_thinking": False}},
    ],
)
def test_a_client_can_keep_earlier_reasoning_and_with_it_the_prefix(v4, v32, tmp_path, keep):
    messages = [message("user", "A"), message("assistant", "B", reasoning="hm"), message("user", "C")]
    for text in (v4, v32):
        assert render(text, messages, **keep).startswith(render(text, messages[:1], **keep) + "hm</think>B")
        assert "hm" not in render(text, messages, thinking=True)
    (folders.chatml(tmp_path) / "chat_template.jinja").write_text("{{ clear_thinking }}")
    assert render(folders.load(tmp_path), messages, **keep) == "False"


PUMP = {"name": "pump", "description": "Moves water.", "parameters": {"type": "object"}}
LOAD_PUMP = [
    message("assistant", "", tool_calls=[call("a", {})]),
    message("tool", [{"type": "tool_reference", "name": "pump"}], tool_call_id="a"),
]


@pytest.mark.parametrize(
    "deferred", [{"function": PUMP | {"defer_loading": True}}, {"function": PUMP, "defer_loading": True}]
)
def test_a_deferred_tool_is_shown_once_where_it_is_loaded(any_format, deferred):
    question, fields = [message("user", "A")], {"add_generation_prompt": False}
    before = render(any_format, question, tools=TOOLS, **fields)
    assert render(any_format, question, tools=[*TOOLS, deferred], **fields) == before
    after = render(any_format, question + LOAD_PUMP * 2, tools=[*TOOLS, deferred], **fields)
    assert after.startswith(before)
    assert after.count(f"<tools>\n{json.dumps(PUMP)}\n</tools>") == after.count("Moves water.") == 1


def test_the_first_loaded_tools_are_listed_if_no_other_is(v4):
    tools = [{"function": PUMP | {"defer_loading": True}}]
    start, _, rest = render(v4, [message("user", "A"), *LOAD_PUMP], tools=tools).partition("<｜User｜>")
    assert "Moves water." in start
    assert "pump is defined above." in rest


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CALLS = {"tool_calls": [call("", {"input": "x"})]}


@pytest.mark.parametrize(
    ("variant", "standard"),
    [
        (message("user", [PICTURE, {"type": "input_text", "text": "A"}]), message("user", f"{MEDIA_NOTE}\n\nA")),
        (
            message("user", [{"type": "input_audio"}, {"type": "file"}]),
            message("user", f"{MEDIA_NOTE}\n\n{MEDIA_NOTE}"),
        ),
        (message("user", [{"type": "poll", "id": "1", "votes": 2}]), message("user", '[poll: {"votes":2}]')),
        (message("tool", ["A", PICTURE]), message("tool", f"A\n\n{MEDIA_NOTE}")),
        (message("tool", None), message("tool", "")),
        (message("tool", [{"litres": 2}]), message("tool", '[{"litres":2}]')),
        *(
            (message("tool", records), message("tool", json.dumps(records, separators=(",", ":"))))
            for records in (
                [{"type": "file", "name": "a.py"}, {"type": "dir", "name": "src", "id": 7}],
                [{"text": "Rain.", "author": "A"}],
                [{"type": "text", "column": "title"}],
            )
        ),
        (message("tool", [{"type": "file", "file": {"file_data": "AAAA"}}]), message("tool", MEDIA_NOTE)),
        (message("function", {"litres": 2}, name="f"), message("tool", '{"litres":2}')),
        (message("assistant", None, refusal="No."), message("assistant", "No.")),
        (
            message("assistant", None, function_call=CALLS["tool_calls"][0]["function"]),
            message("assistant", "", **CALLS),
        ),
        (
            message("assistant", None, tool_calls=[{"type": "custom", "custom": {"name": "f", "input": "x"}}]),
            message("assistant", "", **CALLS),
        ),
        *(
            (message("assistant", "") | fields, message("assistant", "", reasoning="hm"))
            for fields in (
                {"content": [{"type": "reasoning", "text": "hm"}]},
                {"thinking_blocks": [{"type": "thinking", "thinking": "hm"}]},
                {"reasoning_details": [{"type": "reasoning.text", "text": "hm"}, {"type": "reasoning.encrypted"}]},
            )
        ),
    ],
)
def test_each_variant_that_clients_replay_gives_the_prompt_of_its_standard_form(v4, variant, standard):
    def prompt(earlier):
        return render(v4, [message("user", "A"), earlier, message("user", "C")], tools=TOOLS)

    assert prompt(variant) == prompt(standard)


def test_a_new_picture_is_refused_unless_it_follows_a_tools_result(v4):
    with pytest.raises(ApiError, match=r"messages\.0\.content: content of type 'image_url'"):
        render(v4, [message("user", [PICTURE])])
    assert MEDIA_NOTE in render(v4, [message("tool", "Taken."), message("user", [PICTURE])])
