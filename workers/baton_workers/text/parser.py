"""Splits a chat answer into reasoning, content and tool calls while it streams.

A call is announced once its name has been read, and its arguments follow as JSON. Malformed markup becomes content.
"""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any, Literal

import orjson

from baton_workers.text.reader import Reader, Step

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
DSML = "｜DSML｜"
# The parser must see these even where a tokenizer calls them special.
MARKUP_TOKENS = (THINK, END_THINK, CALL, END_CALL, DSML, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

Kind = Literal["reasoning", "content", "call", "arguments"]

_NAME = re.compile(r"[\w.:/-]*")
_DSML_KEY = re.compile(r'[^"\n]*')
_GLM_KEY = re.compile(r"[^<\n]*")
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class Dialect(Enum):
    """How a model writes tool calls."""

    JSON = "json"  # <tool_call>{"name": "f", "arguments": {"k": "v"}}</tool_call>
    GLM = "glm"  # <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>
    DSML = "dsml"  # DeepSeek-V3.2: invoke and parameter elements within <｜DSML｜function_calls>


class Parser:
    def __init__(
        self, dialect: Dialect, tools: Mapping[str, Any], *, reasons: bool, in_reasoning: bool, one_call: bool = False
    ) -> None:
        """`tools` maps each callable tool to the schema of its parameters. Without any, calls are just content."""
        self._tools, self._one_call = tools, one_call
        self._reader = Reader()
        self._found: list[tuple[Kind, str]] = []
        self._steps = self._answer(dialect, reasons, in_reasoning)
        self.reasoning_end = 0  # so many of the characters fed are known to be reasoning or its tags
        self.complete = False  # the one call that was allowed has ended

    def feed(self, text: str, *, last: bool = False) -> list[tuple[Kind, str]]:
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        found, self._found = self._found, []
        return found

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._found.append((kind, text))

    def _emit_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _emit_reasoning(self, text: str) -> None:
        self._emit("reasoning", text)
        self.reasoning_end = self._reader.taken

    def _answer(self, dialect: Dialect, reasons: bool, in_reasoning: bool) -> Step[None]:
        reader = self._reader
        if reasons and (yield from reader.expect(THINK)):
            in_reasoning = True
        else:
            reader.position = 0
        if in_reasoning:
            yield from reader.until([END_THINK], self._emit_reasoning)
            self.reasoning_end = reader.taken + reader.position
        opener = f"<{DSML}function_calls>" if dialect is Dialect.DSML else CALL
        openers = ["\n" * newlines + opener for newlines in range(3) if self._tools]
        calls = {Dialect.JSON: self._json_call, Dialect.GLM: self._glm_call, Dialect.DSML: self._dsml_calls}[dialect]
        while not self.complete and (yield from reader.until(openers, partial(self._emit, "content"))):
            if (yield from calls()):
                self.complete = self._one_call
                yield from reader.run()
            else:
                self._emit("content", reader.take())

    def _announce(self, name: str) -> None:
        self._reader.take()
        self._emit("call", name)

    def _json_call(self) -> Step[bool]:
        reader = self._reader
        name = (yield from reader.expect("{", '"name"', ":", '"')) and (yield from reader.run(_NAME))
        if not (name and (yield from reader.expect('"', ",", '"arguments"', ":", "{"))):
            return False
        self._announce(name)
        self._emit_arguments("{")
        depth, in_string = 1, False
        while depth:
            markers = ('"', '\\"', "\\\\") if in_string else ('"', "{", "}")
            if not (marker := (yield from reader.until(markers, self._emit_arguments))):
                return False
            self._emit_arguments(reader.take())
            in_string ^= marker == '"'
            depth += (marker == "{") - (marker == "}")
        if not (yield from reader.expect("}")):
            return False
        reader.take()
        return (yield from reader.expect(END_CALL))

    def _glm_call(self) -> Step[bool]:
        reader = self._reader
        yield from reader.run()
        name = yield from reader.run(_NAME)
        yield from reader.run()
        start = reader.position
        if not (name and ((yield from reader.expect("<arg_key>")) or (yield from reader.expect(END_CALL)))):
            return False
        reader.position = start
        self._announce(name)
        return (yield from self._parameters(partial(self._glm_parameter, name), "</arg_value>", END_CALL))

    def _glm_parameter(self, tool: str) -> Step[tuple[str, set[str]] | None]:
        if not (yield from self._reader.expect("<arg_key>")):
            return None
        key = yield from self._reader.run(_GLM_KEY)
        if not (yield from self._reader.expect("</arg_key>", "<arg_value>")):
            return None
        return key, _declared_types(self._tools.get(tool), key)

    def _dsml_calls(self) -> Step[bool]:
        reader, called = self._reader, False
        while (yield from reader.expect(f"<{DSML}invoke")):
            name = (yield from reader.expect('name="')) and (yield from reader.run(_NAME))
            if not (name and (yield from reader.expect('"', ">"))):
                return False
            self._announce(name)
            called = yield from self._parameters(self._dsml_parameter, f"</{DSML}parameter>", f"</{DSML}invoke>")
            if not called or self._one_call:
                return called
        return called and (yield from reader.expect(f"</{DSML}function_calls>"))

    def _dsml_parameter(self) -> Step[tuple[str, set[str]] | None]:
        reader = self._reader
        if not (yield from reader.expect(f"<{DSML}parameter", 'name="')):
            return None
        key = yield from reader.run(_DSML_KEY)
        is_string = (yield from reader.expect('"', 'string="')) and (yield from reader.run(_NAME))
        if is_string not in ("true", "false") or not (yield from reader.expect('"', ">")):
            return None
        return key, {"string"} if is_string == "true" else set()

    def _parameters(
        self, header: Callable[[], Step[tuple[str, set[str]] | None]], end_value: str, end_call: str
    ) -> Step[bool]:
        """Turn a call's parameter elements into a JSON object. One that ends within a value is left unclosed."""
        reader, separator = self._reader, ""
        self._emit_arguments("{")
        while not (closed := (yield from reader.expect(end_call))) and (parameter := (yield from header())):
            key, types = parameter
            self._emit_arguments(f"{separator}{_quoted(key)}: ")
            separator = ", "
            if types == {"string"}:
                self._emit_arguments('"')
                whole = yield from reader.until([end_value], lambda text: self._emit_arguments(_quoted(text)[1:-1]))
                self._emit_arguments('"' if whole else "")
            else:
                value: list[str] = []
                whole = yield from reader.until([end_value], value.append)
                self._emit_arguments(_as_json("".join(value), types))
            if not whole:
                return False
            reader.take()
        self._emit_arguments("}")
        if closed:
            reader.take()
        return closed


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode()


def _as_json(text: str, types: set[str]) -> str:
    """Strings are written bare, so text is a string unless it is JSON of a type that the parameter may have."""
    try:
        kind = _JSON_TYPES.get(type(orjson.loads(text)), "null")
    except orjson.JSONDecodeError:
        return _quoted(text)
    return _quoted(text) if "string" in types and (kind == "string" or kind not in types) else text.strip()


def _declared_types(parameters: Any, key: str) -> set[str]:
    """The JSON types that a tool's schema gives one parameter. The schema is a client's, and may be anything."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return _types(properties.get(key)) if isinstance(properties, dict) else set()


def _types(schema: Any) -> set[str]:
    if isinstance(schema, list):
        return {name for member in schema for name in _types(member)}
    if isinstance(schema, str):
        return {"number" if schema == "integer" else schema}
    if not isinstance(schema, dict):
        return set()
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    named = _types([schema.get("type"), schema.get("anyOf"), schema.get("oneOf")])
    return named or {_JSON_TYPES.get(type(value), "null") for value in listed}
