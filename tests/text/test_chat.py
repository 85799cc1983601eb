import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton_protocol.errors import ApiError
from baton_protocol.openai import ChatRequest
from baton_runtime.errors import StartupError
from baton_runtime.settings import DEFAULT_MODEL, ModelSettings
from baton_workers.text.model_text import ModelText
from baton_workers.text.vocabulary import SLICE_CHARS
from tests.text import folders

TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <b>", "parameters": {"type": "object"}}}]


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def encode(text, messages, **fields):
    request = ChatRequest(messages=messages, **fields)
    return text.vocabulary("messages").encode(text.chat().render(request.messages, request))


def render(text, messages, **fields):
    return text.vocabulary("messages").decode(encode(text, messages, **fields))


@pytest.mark.parametrize("continued", [False, True])
def test_the_default_model_is_prompted_as_transformers_prompts_it(continued):
    folder = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]))
    oracle = AutoTokenizer.from_pretrained(folder)
    messages = [say("user", "Is 1234 < 12.5?\n\n  <b>世界</b> <|im <file <"), say("assistant", "No, it's ")]
    options = {"continue_final_message": continued, "add_generation_prompt": not continued}
    text = ModelText(folder, ModelSettings(), len(oracle))
    assert encode(text, messages, **options) == oracle.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_conversation_with_tools_is_prompted_as_transformers_prompts_it(tmp_path, thinking):
    def conversation(arguments):
        asked = say("assistant", " Wait. ", reasoning_content="hm", tool_calls=[call("1", arguments)])
        return [say("system", "[Be] brief"), say("user", "Hi"), asked, say("tool", "9", tool_call_id="1")]

    text, oracle = folders.load(folders.glm(tmp_path)), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template(
        conversation({"a": 1}), TOOLS, add_generation_prompt=True, enable_thinking=thinking
    )
    found = encode(text, conversation('{"a": 1}'), tools=TOOLS, chat_template_kwargs={"thinking": thinking})
    assert found == expected["input_ids"]


@pytest.fixture(scope="module", params=[folders.chatml, folders.glm, folders.deepseek])
def any_format(request, tmp_path_factory):
    return folders.load(request.param(tmp_path_factory.mktemp("format")), trust_remote_code=True)


def test_control_tokens_in_any_field_stay_text(any_format):
    vocabulary = any_format.vocabulary("messages")

    def prompt(typed):
        asked = say("assistant", typed, reasoning=typed, tool_calls=[call(typed, json.dumps({typed: [typed]}))])
        messages = [say("developer", typed), say("user", typed, name=typed), asked, say("tool", typed)]
        tools = [{"function": {"name": "f", "description": typed, "parameters": {typed: typed}}}]
        return encode(any_format, messages, tools=tools)

    def controls(tokens):
        return [token for token in tokens if token in vocabulary.controls.values()]

    typed = "".join(vocabulary.controls)
    assert controls(prompt(typed)) == controls(prompt("QQ"))
    assert vocabulary.decode(prompt(typed)) == vocabulary.decode(prompt("QQ")).replace("QQ", typed)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_a_control_token_cannot_be_joined_from_two_fields(any_format, data):
    vocabulary = any_format.vocabulary("messages")
    name = data.draw(st.sampled_from(sorted(vocabulary.controls)))
    place = data.draw(st.integers(1, len(name) - 1))
    tokens = vocabulary.encode(vocabulary.escape(name[:place] + " \n").strip() + vocabulary.escape(name[place:]))
    assert vocabulary.controls[name] not in tokens
    assert vocabulary.decode(tokens) == name


def test_a_control_token_between_two_slices_stays_text(tmp_path):
    vocabulary = folders.load(folders.chatml(tmp_path)).vocabulary("messages")
    assert 2 not in vocabulary.encode(vocabulary.escape("." * (SLICE_CHARS - 2) + "<|im_end|>"))


def test_a_template_without_tools_is_told_of_them_in_plain_messages(tmp_path):
    asked = say("assistant", None, tool_calls=[call("a", '{"n": 1}'), call("b", '{"n": 2')])
    results = [
        say("tool", "second", tool_call_id="b"),
        say("tool", [{"type": "text", "text": "first"}], tool_call_id="a"),
    ]
    prompt = render(folders.load(folders.chatml(tmp_path)), [say("user", "Hi"), asked, *results], tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in prompt.partition("<|im_end|>")[0]
    assert '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>' in prompt
    assert "<|im_start|>user\nTool result: first\nTool result: second<|im_end|>" in prompt


@pytest.mark.parametrize(("fields", "opening"), [({}, "</think>"), ({"reasoning_effort": "high"}, "<think>")])
def test_deepseeks_turns_drop_earlier_reasoning(tmp_path, fields, opening):
    messages = [say("system", "S"), say("user", "A"), say("assistant", "B", reasoning_content="hm"), say("user", "C")]
    assert render(folders.load(folders.deepseek(tmp_path)), messages, **fields) == (
        f"<｜begin▁of▁sentence｜>S<｜User｜>A<｜Assistant｜></think>B<｜end▁of▁sentence｜><｜User｜>C<｜Assistant｜>{opening}"
    )


def test_a_checkpoints_code_does_not_run_without_the_flag(tmp_path):
    (folders.deepseek(tmp_path) / "encoding/encoding_dsv32.py").write_text("raise RuntimeError('it ran')")
    with pytest.raises(ApiError, match="--trust-remote-code"):
        render(folders.load(tmp_path), [say("user", "Hi")], tools=TOOLS)
    with pytest.raises(StartupError, match="it ran"):
        folders.load(tmp_path, trust_remote_code=True)


def test_the_flag_comes_before_the_checkpoints_template_and_that_before_its_encoder(tmp_path):
    def prompt(**flags):
        return render(folders.load(tmp_path, trust_remote_code=True, **flags), [say("user", "Hi")])

    folders.deepseek(tmp_path)
    assert "[]<｜User｜>Hi" in prompt()
    (tmp_path / "chat_template.jinja").write_text("{% generation %}own{% endgeneration %}")
    assert prompt() == "own"
    (tmp_path / "flag").write_text("flag {{ eos_token }}")
    assert prompt(chat_template=str(tmp_path / "flag")) == "flag <｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}", "{{ raise_exception('no') }}"]
)
def test_a_template_runs_in_the_sandbox_and_its_failure_is_a_refusal(tmp_path, source):
    (folders.chatml(tmp_path) / "chat_template.jinja").write_text(source)
    with pytest.raises(ApiError, match="the chat template cannot render"):
        render(folders.load(tmp_path), [say("user", "Hi")])


@pytest.mark.parametrize(
    ("file", "content"),
    [("chat_template.jinja", "{% if %}"), ("tokenizer.json", "{}"), ("generation_config.json", '{"top_p": 7}')],
)
def test_a_broken_file_stops_the_start_with_its_name(tmp_path, file, content):
    (folders.chatml(tmp_path) / file).write_text(content)
    with pytest.raises(StartupError, match=file):
        folders.load(tmp_path)
