import json
import re
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_workers.text.tool_calls.formats import ToolCallFormat
from baton_workers.text.tool_calls.parser import OutputParser
from tests.text.calls import (
    BLOCK,
    END_BLOCK,
    END_INVOKE,
    END_PARAMETER,
    WRITERS,
    write_dsml,
    write_glm,
    write_invoke,
    write_json,
    write_v31,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMA = {"properties": {"s": STRING, "n": INTEGER}}
WATER, OTHER = ("f", {"s": "north", "n": 4}), ("g", {"s": "dry soil"})


def parse(tool_format, chunks, schema=SCHEMA, truncated=False, **options):
    """Return (reasoning, content, [[name, arguments]])."""
    parser = OutputParser(
        tool_format, {"f": schema, "g": SCHEMA}, **{"supports_reasoning": True, "in_reasoning": False} | options
    )
    texts, calls = {"reasoning": "", "content": ""}, []
    for place, chunk in enumerate(chunks):
        last = place == len(chunks) - 1
        for kind, text in parser.feed(chunk, last=last, truncated=truncated and last):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
    assert parser.num_complete_calls == len(runnable(calls))
    return texts["reasoning"], texts["content"], calls


def runnable(calls):
    """Return the calls that a client would run. Many clients treat empty arguments as `{}`."""
    found = []
    for name, arguments in calls:
        with suppress(json.JSONDecodeError):
            found.append((name, json.loads(arguments or "{}", strict=False)))
    return found


def read(tool_format, text, **options):
    """Return (reasoning, content, runnable calls), after checking that chunking does not change them."""
    whole = parse(tool_format, [text], **options)
    assert parse(tool_format, [*text, ""], **options) == whole
    return whole[0], whole[1], runnable(whole[2])


BITS = ['"', "\\", "\n", " ", "{", "}", "<", "</", "世", "1", "null", "</think>", "</tool_call>.", f"{END_INVOKE}."]
TEXT = st.lists(st.sampled_from([*BITS, "<｜tool▁call▁end｜>", "```", "<arg_value>"]), max_size=6).map("".join)
OBJECTS = st.dictionaries(TEXT, st.lists(TEXT, max_size=2), max_size=2)
ARGUMENTS = st.fixed_dictionaries({}, optional={"s": TEXT, "n": st.integers(-99, 99), "o": OBJECTS})
CALLS = st.lists(st.tuples(st.just("f"), ARGUMENTS), min_size=1, max_size=3)


def split(text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


@seeded
@given(st.sampled_from(WRITERS), TEXT, CALLS, st.booleans(), st.data())
def test_calls_come_back_as_they_were_written(writer, reasoning, calls, constrained, data):
    tool_format, write = writer
    reasoning = reasoning.replace("</think>", "")
    found = parse(
        tool_format, split(f"{reasoning}</think>Sure.{write(calls)}", data), in_reasoning=True, constrained=constrained
    )
    assert (*found[:2], runnable(found[2])) == (reasoning, "Sure.", calls)


@settings(seeded, max_examples=300)
@given(st.sampled_from(WRITERS), CALLS, st.sampled_from(["hm</think>Sure.", "hm"]), st.booleans(), st.data())
def test_damaged_markup_loses_no_text_and_parses_the_same_however_it_is_split(writer, calls, lead, truncated, data):
    tool_format, write = writer
    text = f"<think>{lead}{write(calls)}"
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + "§" + ("" if truncated else text[start + data.draw(st.integers(0, 12)) :] + "¶")
    whole = parse(tool_format, [text], truncated=truncated)
    assert (
        parse(tool_format, list(text), truncated=truncated)
        == parse(tool_format, split(text, data), truncated=truncated)
        == whole
    )
    assert [str(whole).count(sign) for sign in "§¶"] == [text.count(sign) for sign in "§¶"]


@seeded
@given(st.sampled_from(WRITERS), CALLS, st.data())
def test_output_truncated_anywhere_gives_only_calls_that_were_written(writer, calls, data):
    tool_format, write = writer
    text = write(calls)
    found = runnable(parse(tool_format, [text[: data.draw(st.integers(0, len(text)))]], truncated=True)[2])
    assert found == calls[: len(found)]


TAG = re.compile(r"<[^<>]*>")


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_no_damage_to_a_tag_makes_a_wrong_call_runnable_or_loses_the_calls_after_it(tool_format, write):
    text = write([WATER, OTHER, OTHER])
    names = {place for name in re.finditer(r'(?<=name=")\w', text) for place in range(*name.span())}
    for tag in TAG.finditer(text, 0, text.index("dry soil")):
        spans = [tag.span(), *((place, place + 1) for place in range(*tag.span()) if place not in names)]
        for start, end in spans:
            for stray in ("", "§"):
                damaged = text[:start] + stray * (end - start == 1) + text[end:]
                found = runnable(parse(tool_format, [damaged])[2])
                assert all(call in (WATER, OTHER) for call in found), damaged
                assert found[-1:] == [OTHER], damaged


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_a_model_that_ends_within_a_call_leaves_nothing_wrong_to_run(tool_format, write):
    text = write([WATER])
    for end in range(len(text)):
        assert runnable(parse(tool_format, [text[:end]])[2]) in ([], [WATER])


INVOKE, GLM = write_invoke(*WATER), write_glm([WATER])


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (ToolCallFormat.DSML, f"\n\n{INVOKE}\n"),
        (ToolCallFormat.DSML, f"{BLOCK[:-1]}\n{INVOKE}\n{END_BLOCK}"),
        (
            ToolCallFormat.DSML,
            f'{BLOCK}\n<｜DSML｜invoke name="f">\n{{"s": "north", "n": 4}}\n{END_INVOKE}\n{END_BLOCK}',
        ),
        (ToolCallFormat.DSML, re.sub(' string="[a-z]+"', "", INVOKE)),
        (ToolCallFormat.DSML, INVOKE.replace(END_PARAMETER, "")),
        (ToolCallFormat.DSML, INVOKE.replace('"false"', '"true"')),
        (ToolCallFormat.GLM, GLM.replace("<arg_value>", "")),
        (ToolCallFormat.GLM, GLM.replace("</arg_value>", "", 1)),
        (ToolCallFormat.GLM, GLM.replace("</arg_value>", "")),
        (ToolCallFormat.GLM, '<tool_call>f\n{"s": "north", "n": 4}\n</tool_call>'),
        (ToolCallFormat.JSON, '<tool_call>{"arguments": {"s": "north", "n": 4}, "name": "f"}</tool_call>'),
        (ToolCallFormat.JSON, r'<tool_call>{"name": "f", "arguments": "{\"s\": \"north\", \"n\": 4}"}</tool_call>'),
        (ToolCallFormat.JSON, write_json([WATER]).removesuffix("</tool_call>")),
        (ToolCallFormat.V31, '<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s": "north", "n": 4}<｜tool▁call▁end｜>'),
    ],
)
def test_a_call_is_recovered_where_its_meaning_is_plain(tool_format, text):
    assert read(tool_format, f"On it.{text}") == ("", "On it.", [WATER])


@pytest.mark.parametrize(
    ("tool_format", "broken"),
    [
        (ToolCallFormat.GLM, GLM.replace("<arg_key>n", "<arg_key>s")),
        (ToolCallFormat.GLM, GLM.replace("</arg_value>", "</arg_value>, ", 1)),
        (ToolCallFormat.DSML, INVOKE.replace('<｜DSML｜parameter name="n"', '<parameter name="n"')),
        (ToolCallFormat.JSON, '<tool_call>{"name": "f", "arguments": {"s": "north"}, "n": 4}</tool_call>'),
        (ToolCallFormat.JSON, '<tool_call>{"name": "f", "arguments": {"s": "north}}</tool_call>'),
        (ToolCallFormat.JSON, '<tool_call>{"name": "f", "s": "north"}</tool_call>'),
        (ToolCallFormat.V31, write_v31([WATER]).replace('"north",', '"north"},')),
        (ToolCallFormat.V31, write_v31([WATER]).replace("4}", "4")),
    ],
)
def test_a_broken_call_cannot_be_run_and_the_next_one_can(tool_format, broken):
    assert read(tool_format, broken + dict(WRITERS)[tool_format]([OTHER]))[2] == [OTHER]


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_a_value_may_quote_tags_or_whole_calls(tool_format, write):
    example = write([OTHER, WATER])
    endings = [f"ends in {example[-length:]} here" for length in (12, 24)]
    # A lone DSML header is indistinguishable from a value that lacks its closing tag.
    mentions = [f"a {tag} b" for tag in TAG.findall(example) if "string=" not in tag]
    for quoted in [example, *mentions, *endings]:
        calls = [("f", {"s": quoted, "n": 1}), OTHER]
        assert read(tool_format, write(calls)) == ("", "", calls)


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_calls_quoted_in_a_truncated_value_are_not_run(tool_format, write):
    text = write([("f", {"s": write([("g", {}), OTHER, OTHER]) + "§"})]).partition("§")[0]
    for end in range(len(text)):
        assert runnable(parse(tool_format, [text[:end]], truncated=True)[2]) == []


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_text_between_and_after_calls_is_content(tool_format, write):
    assert read(tool_format, f"{write([WATER])} And{write([OTHER])} done.") == ("", "Anddone.", [WATER, OTHER])


@pytest.mark.parametrize("tool_format", ToolCallFormat)
@pytest.mark.parametrize(
    "text",
    [" a < b\n\n", "<thin", "Use <tool_call> like so.", "<tool_call>{oops}</tool_call>", f"\n\n{BLOCK}{END_BLOCK}"],
)
def test_what_is_not_a_call_stays_content(tool_format, text):
    assert parse(tool_format, list(text)) == ("", text, [])


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
def test_a_string_streams_before_it_ends_and_a_truncated_one_is_not_closed(tool_format, write):
    text = write([("f", {"s": "abcdef"})]).partition("def")[0]
    parser = OutputParser(tool_format, {"f": SCHEMA}, supports_reasoning=False, in_reasoning=False)
    assert "".join(found for _, found in parser.feed(text)) == 'f{"s": "abc'
    assert parser.feed("", last=True) == []


def object_of(schema, **root):
    return {"properties": {"k": schema}} | root


OBJECT_OR_STRING = object_of({"anyOf": [{"$ref": "#/$defs/B"}, STRING]}, **{"$defs": {"B": {"type": "object"}}})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (object_of(STRING), "48213", "48213"),
        (object_of({"$ref": "#/$defs/a~1b"}, **{"$defs": {"a/b": STRING}}), "48213", "48213"),
        (object_of({"allOf": [{"type": ["string", "integer"]}, STRING]}), "48213", "48213"),
        (object_of({"oneOf": [{"const": "1"}, {"const": 2}]}), "1", "1"),
        (object_of({"oneOf": [{"const": "1"}, {"const": 2}]}), "2", 2),
        (object_of({"enum": ["true", "false"]}), "true", "true"),
        (object_of({"type": ["string", "null"]}), "12", "12"),
        (object_of({"type": ["string", "null"]}), "null", None),
        (object_of({"type": ["string", "integer"]}), "1.10", "1.10"),
        (object_of({"type": "boolean"}), "False", False),
        (object_of({"$ref": "#/properties/k"}), "12", 12),
        ({"oneOf": [object_of(STRING), SCHEMA]}, "7001", "7001"),
        ({"$ref": "#/definitions/A", "definitions": {"A": {"allOf": [SCHEMA, object_of(STRING)]}}}, "[1]", "[1]"),
        ({"additionalProperties": STRING}, "12", "12"),
        (OBJECT_OR_STRING, '{"n": 1}', {"n": 1}),
        (OBJECT_OR_STRING, "12", "12"),
        ({}, "12", 12),
        ({"properties": 7, "allOf": "x", "$ref": []}, "a b", "a b"),
    ],
)
def test_glm_values_take_their_type_from_the_schema(schema, text, value):
    assert read(ToolCallFormat.GLM, write_glm([("f", {"k": text})]), schema=schema)[2] == [("f", {"k": value})]


def test_a_dsml_value_follows_its_string_attribute_unless_the_schema_forbids_it():
    text = write_dsml([("f", {"s": 12, "n": "4", "x": "5", "y": 6})])
    assert read(ToolCallFormat.DSML, text)[2] == [("f", {"s": "12", "n": 4, "x": "5", "y": 6})]


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
@pytest.mark.parametrize("ending", ["", "</think>"])
def test_calls_at_the_end_of_the_reasoning_are_real_calls(tool_format, write, ending):
    text = f"Dry.{write([WATER, OTHER]).lstrip()}{ending}"
    assert read(tool_format, text, in_reasoning=True) == ("Dry.", "", [WATER, OTHER])


@pytest.mark.parametrize(("tool_format", "write"), WRITERS)
@pytest.mark.parametrize("afterthought", ["", "? No."])
def test_a_call_that_the_model_only_considers_stays_reasoning(tool_format, write, afterthought):
    reasoning = f"Maybe {write([WATER])}{afterthought}"
    assert read(tool_format, f"{reasoning}</think>{write([OTHER])}", in_reasoning=True) == (reasoning, "", [OTHER])


def test_reasoning_that_never_ends_is_all_reasoning():
    assert parse(ToolCallFormat.GLM, list("so </thi"), in_reasoning=True) == ("so </thi", "", [])


def test_json_content_may_quote_a_call():
    text = json.dumps({"example": GLM})
    assert read(ToolCallFormat.GLM, text, constrained=True, constrained_content=True) == ("", text, [])


@pytest.mark.parametrize(("tool_format", "write"), [(ToolCallFormat.DSML, write_dsml), (ToolCallFormat.GLM, write_glm)])
def test_under_a_grammar_a_json_value_may_quote_the_closing_tag(tool_format, write):
    closing = tool_format.syntax.xml_tags.value_end
    arguments = {"items": [f'a\\"{closing}\n', closing], "s": 'an open " quote'}
    schema = {"properties": {"items": {"type": "array"}, "s": STRING}}
    text = write([("f", arguments)])
    for chunks in [text], list(text):
        _, content, [(_, parsed)] = parse(tool_format, chunks, schema, constrained=True)
        assert (content, json.loads(parsed)) == ("", arguments)


@pytest.mark.parametrize(("written", "value"), [('"a\\nb"', "a\nb"), ("null", None), ("12", "12"), ("a b", "a b")])
def test_a_string_that_the_model_marks_as_json_is_decoded(written, value):
    text = write_dsml([("f", {"s": written})]).replace('string="true"', 'string="false"')
    _, _, [(_, parsed)] = parse(ToolCallFormat.DSML, [text])
    assert json.loads(parsed) == {"s": value}
