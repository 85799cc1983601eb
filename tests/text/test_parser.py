import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_workers.text.parser import Dialect, Parser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

BLOCK, END_BLOCK = "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
SCHEMA = {"properties": {"s": {"type": "string"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}


def parse(dialect, pieces, **options):
    """(reasoning, content, [[name, arguments]])"""
    parser = Parser(dialect, {"f": SCHEMA}, **{"reasons": True, "in_reasoning": False} | options)
    texts, calls = {"reasoning": "", "content": ""}, []
    for place, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, last=place == len(pieces) - 1):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def written(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_dsml(calls):
    lines = ["", "", BLOCK]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in arguments.items():
            string = json.dumps(isinstance(value, str))
            lines.append(f'<｜DSML｜parameter name="{key}" string="{string}">{written(value)}</｜DSML｜parameter>')
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, END_BLOCK])


def write_glm(calls, gap=""):
    parts = []
    for name, arguments in calls:
        parts.append(f"<tool_call>{name}")
        for key, value in arguments.items():
            parts += [f"<arg_key>{key}</arg_key>", f"<arg_value>{written(value)}</arg_value>"]
        parts.append("</tool_call>")
    return gap.join(parts)


def write_json(calls):
    return "\n".join(
        f"<tool_call>\n{written({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
    )


WRITERS = [
    (Dialect.DSML, write_dsml),
    (Dialect.GLM, write_glm),
    (Dialect.GLM, lambda calls: write_glm(calls, "\n")),
    (Dialect.JSON, write_json),
]
TEXT = st.lists(st.sampled_from(['"', "\\", "\n", " ", "{", "}", "<", "</", "世", "1", "null", "</tool_call>"])).map(
    "".join
)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"s": TEXT, "n": st.integers(), "o": st.dictionaries(TEXT, st.lists(TEXT))}
)
CALLS = st.lists(st.tuples(st.just("f"), ARGUMENTS), min_size=1, max_size=3)


def cut(text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


@seeded
@given(st.sampled_from(WRITERS), TEXT, CALLS, st.data())
def test_calls_come_back_as_they_were_written(writer, reasoning, calls, data):
    dialect, write = writer
    found = parse(dialect, cut(f"{reasoning}</think>Sure.{write(calls)}", data), in_reasoning=True)
    assert found[:2] == (reasoning, "Sure.")
    assert [(name, json.loads(arguments)) for name, arguments in found[2]] == calls


@settings(seeded, max_examples=150)
@given(st.sampled_from(WRITERS), CALLS, st.booleans(), st.data())
def test_damaged_markup_loses_no_text_and_parses_the_same_however_it_is_cut(writer, calls, truncated, data):
    dialect, write = writer
    text = f"<think>hm</think>Sure.{write(calls)}"
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + "§" + ("" if truncated else text[start + data.draw(st.integers(0, 12)) :] + "¶")
    whole = parse(dialect, [text])
    assert parse(dialect, list(text)) == parse(dialect, cut(text, data)) == whole
    assert [str(whole).count(sign) for sign in "§¶"] == [text.count(sign) for sign in "§¶"]


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize(
    "text",
    [" a < b\n\n", "<thin", "Use <tool_call> like so.", "<tool_call>{oops}</tool_call>", f"\n\n{BLOCK}{END_BLOCK}"],
)
def test_what_is_not_a_call_stays_content(dialect, text):
    assert parse(dialect, list(text)) == ("", text, [])


@pytest.mark.parametrize(("dialect", "write"), WRITERS)
def test_a_string_streams_before_it_ends_and_a_cut_one_is_not_closed(dialect, write):
    text = write([("f", {"s": "abcdef"})]).partition("def")[0]
    parser = Parser(dialect, {"f": SCHEMA}, reasons=False, in_reasoning=False)
    assert "".join(found for _, found in parser.feed(text)) == 'f{"s": "abc'
    assert parser.feed("", last=True) == []


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [("s", "12", "12"), ("maybe", "12", "12"), ("maybe", "null", None), ("other", "12", 12), ("other", "a b", "a b")],
)
def test_glm_values_take_their_type_from_the_schema(key, text, value):
    ((_, arguments),) = parse(Dialect.GLM, [write_glm([("f", {key: text})])])[2]
    assert json.loads(arguments) == {key: value}


def test_reasoning_that_never_ends_is_all_reasoning():
    assert parse(Dialect.GLM, list("so </thi"), in_reasoning=True) == ("so </thi", "", [])
