"""Converts one tool call's streamed arguments into the text of a JSON object.

The closing brace is emitted only after the whole call has been parsed. The arguments of a malformed or truncated call
are therefore never valid JSON, and no client can run it.
"""

import re
from collections.abc import Callable
from typing import Any

import orjson

from baton_protocol import exact_json
from baton_workers.text import schemas
from baton_workers.text.tool_calls.cursor import ParseStep, TextCursor
from baton_workers.text.tool_calls.formats import END_THINK, ToolCallFormat, ToolCallSyntax, XmlArgumentTags

Emit = Callable[[str], None]

_ATTRIBUTE = re.compile(r'[^"\n]*')
_KEY = re.compile(r"[^<\n]*")
_UNTAGGED = re.compile(r"[^<>]*")
_LINE_BREAKS = re.compile(r"\n*")
_FENCE = re.compile(r"[\s`]*")
_JSON_STRING = re.compile(r'(?:[^"\\]|\\.)*"')
_ESCAPE = re.compile(r"\\.")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_json(cursor: TextCursor, tool_format: ToolCallFormat, emit: Emit) -> ParseStep[bool]:
    """Stream a JSON object and read the end of the call. Return whether both were complete and valid."""
    syntax, written = tool_format.syntax, []

    def write(text: str) -> None:
        written.append(text)
        emit(text)

    yield from cursor.read_while()
    cursor.commit()
    depth, in_string = 0, False
    # Track strings and braces to find the object's closing brace.
    while True:
        markers = ('"', '\\"', "\\\\") if in_string else ('"', "{", "}")
        marker = yield from cursor.emit_until([*markers, syntax.call_end], write)
        if marker is None:
            return False
        if marker == syntax.call_end and not (in_string and (yield from _is_tag_inside_string(cursor))):
            if not cursor.truncated:
                cursor.commit()
                return False
        elif marker == '"':
            in_string = not in_string
        elif marker == "{":
            depth += 1
        elif marker == "}":
            depth -= 1
            if not depth:
                break
        write(cursor.commit())
    cursor.commit()
    if not (_is_json("".join(written) + "}") and (yield from _read_json_call_end(cursor, tool_format))):
        yield from _read_broken_call(cursor, syntax, emit)
        return False
    cursor.commit()
    emit("}")
    return True


def _read_call_end(cursor: TextCursor, syntax: ToolCallSyntax) -> ParseStep[bool]:
    """Read the call's closing tag and any stray ones before it. It may be missing if the model goes on after it."""
    while syntax.xml_tags and (yield from cursor.accept(syntax.xml_tags.value_end)):
        pass
    return (yield from cursor.accept(syntax.call_end)) or (yield from cursor.peek(*syntax.after_call))


def _read_broken_call(cursor: TextCursor, syntax: ToolCallSyntax, emit: Emit) -> ParseStep[None]:
    """Append the rest of a malformed call to its arguments, which keeps its markup out of the content.

    It is appended as a JSON string, so that nothing in it can close the object.
    """
    cursor.position = 0
    rest: list[str] = []
    if (yield from cursor.emit_until([syntax.call_end, *syntax.after_call], rest.append)) != syntax.call_end:
        cursor.position = 0
    cursor.commit()
    if text := "".join(rest).strip():
        emit(_quoted(text))


def _is_tag_inside_string(cursor: TextCursor) -> ParseStep[bool]:
    """Whether the call's closing tag is just text in a string: the string is closed later, and valid JSON follows."""
    yield from cursor.wait_for_end()
    rest = _JSON_STRING.match(cursor.text, cursor.position)
    return bool(rest and cursor.text[rest.end() :].lstrip().startswith((",", ":", "]", "}")))


def _read_json_call_end(cursor: TextCursor, tool_format: ToolCallFormat) -> ParseStep[bool]:
    """Read the closing tag, which may be missing at the end of the output. Other text could be stray arguments."""
    if tool_format is ToolCallFormat.JSON and not (yield from cursor.accept("}")):
        return False
    yield from cursor.read_while(_FENCE)
    return (yield from _read_call_end(cursor, tool_format.syntax)) or cursor.at_end


def _is_json(text: str) -> bool:
    try:
        exact_json.loads(text)
    except ValueError:
        return False
    return True


class XmlArgumentParser:
    """Parses arguments that are written as XML elements, as in the GLM and DSML formats.

    Values are not escaped, so a value may contain the format's own tags, and models sometimes omit tags. Unless a
    grammar constrains the output, the end of a value therefore has to be inferred from the text that follows it.
    """

    def __init__(
        self,
        cursor: TextCursor,
        tool_format: ToolCallFormat,
        parameters: schemas.Json,
        emit: Emit,
        *,
        constrained: bool,
    ) -> None:
        assert tool_format.syntax.xml_tags
        self._cursor, self._parameters, self._emit, self._constrained = cursor, parameters, emit, constrained
        self._syntax: ToolCallSyntax = tool_format.syntax
        self._tags: XmlArgumentTags = tool_format.syntax.xml_tags
        self._read_header = self._read_glm_header if tool_format is ToolCallFormat.GLM else self._read_dsml_header
        self._keys: set[str] = set()
        # A call's closing tag is real, rather than part of a value, if one of these follows it.
        self._after_call = (*self._syntax.after_call, END_THINK)

    def read(self) -> ParseStep[bool]:
        """Parse up to the end of the call, and return whether the call was complete."""
        cursor = self._cursor
        self._emit("{")
        while not (yield from _read_call_end(cursor, self._syntax)):
            header = yield from self._read_header()
            if header is None or (header[0] in self._keys and not self._constrained):
                yield from _read_broken_call(cursor, self._syntax, self._emit)
                return False
            if not (yield from self._read_parameter(*header)):
                return False
        cursor.commit()
        self._emit("}")
        return True

    def _read_glm_header(self) -> ParseStep[tuple[str, bool | None] | None]:
        cursor = self._cursor
        if not (yield from cursor.accept(self._tags.key_start)):
            return None
        key = yield from cursor.read_while(_KEY)
        if not (yield from cursor.accept("</arg_key>")):
            return None
        if not (yield from cursor.accept(self._tags.value_start)):
            yield from cursor.read_while(_LINE_BREAKS)
            start = cursor.position
            yield from cursor.read_while(_UNTAGGED)  # the remains of a damaged tag must not become the value
            if not (yield from cursor.accept(self._tags.value_end)):
                return None
            cursor.position = start
        return key, None

    def _read_dsml_header(self) -> ParseStep[tuple[str, bool | None] | None]:
        """Return the key and the header's `string` attribute, or None if the header is malformed."""
        cursor = self._cursor
        if not (yield from cursor.accept(self._tags.key_start, 'name="')):
            return None
        key = yield from cursor.read_while(_ATTRIBUTE)
        for ending, is_string in (('string="true"', True), ('string="false"', False), ("", None)):
            if (yield from cursor.accept('"', ending, ">")):
                return key, is_string
        return None

    def _read_parameter(self, key: str, is_string: bool | None) -> ParseStep[bool]:
        self._emit(f"{', ' if self._keys else ''}{_quoted(key)}: ")
        self._keys.add(key)
        options = schemas.parameter_branches(self._parameters, key)
        types = _possible_types(options, is_string)
        # Only a value that is certain to be a string can be streamed. Any other is converted once it is complete.
        streams = types == {"string"} and is_string is not False
        value: list[str] = []

        def write(text: str) -> None:
            value.append(text)
            if streams:
                self._emit(_quoted(text)[1:-1])

        if streams:
            self._emit('"')
        is_json = ("string" not in types) if is_string is None else not is_string
        is_complete = yield from self._read_value(write, value, is_json)
        if streams:
            self._emit('"' if is_complete else "")
        else:
            text = "".join(value)
            self._emit(_as_json(text, types, options, is_json) if is_complete else _quoted(text).removesuffix('"'))
        return is_complete

    def _read_value(self, write: Emit, written: list[str], is_json: bool) -> ParseStep[bool]:
        cursor, tags, call_end = self._cursor, self._tags, self._syntax.call_end
        markers = [tags.value_end]
        if not self._constrained:
            markers += [tags.key_start, call_end, "\n" + tags.key_start, "\n" + call_end]
        marker = yield from cursor.emit_until(markers, write)
        # A grammar keeps the closing tag out of a raw string, but not out of the strings in a JSON value.
        while marker and self._constrained and is_json and _ends_inside_string("".join(written)):
            write(cursor.commit())
            marker = yield from cursor.emit_until(markers, write)
        if marker is None:
            return False
        if marker == tags.value_end and (self._constrained or (yield from self._is_real_value_end())):
            cursor.position = len(marker)
            cursor.commit()
            return True
        yield from cursor.wait_for_end()
        before = "".join(written)
        cursor.position, is_complete = self._find_ambiguous_value_end(before, cursor.text)
        write(cursor.commit())
        yield from cursor.accept(tags.value_end if is_complete else call_end)
        cursor.commit()
        return is_complete

    def _is_real_value_end(self) -> ParseStep[bool]:
        """Whether the value's closing tag is followed by a newline, another tag or the real end of the call."""
        cursor = self._cursor
        if not (yield from cursor.accept(self._syntax.call_end)):
            return "\n" in (yield from cursor.read_while()) or (yield from cursor.accept("<"))
        cursor.ran_out = False
        return (yield from cursor.peek(*self._after_call)) or cursor.ran_out

    def _find_ambiguous_value_end(self, before: str, rest: str) -> tuple[int, bool]:
        """Return the index in `rest` at which a value ends, and whether the value is complete.

        `before` is the value up to the first tag in it, and `rest` is all of the output from that tag on.
        """
        tags, call_end = self._tags, re.escape(self._syntax.call_end)
        every_tag = (tags.key_start, tags.value_start, tags.value_end, self._syntax.call_end)
        found = list(re.finditer("|".join(map(re.escape, every_tag)), rest))
        follower = rf"\s*(?:\Z|{'|'.join(map(re.escape, self._after_call))})"
        ends_call = re.compile(follower)
        ends_value = re.compile(rf"\s*{call_end}{follower}|(?!\s*{call_end})\s*[\n<]")  # as in `_is_real_value_end`

        # If the value contains balanced tags, it ends at the first closing tag that matches no header inside it.
        depth, previous = 0, ""
        for tag in found:
            if tag[0] == tags.key_start or (tag[0] == tags.value_start and previous != tags.key_start):
                depth += 1
            elif tag[0] == tags.value_end and depth:
                depth -= 1
            elif tag[0] == tags.value_end and ends_value.match(rest, tag.end()):
                return tag.start(), True
            previous = tag[0]
        if self._cursor.truncated:  # the real closing tag may have been cut off
            return len(rest), False

        # Otherwise it ends at its first closing tag or, if that is missing, at the next parameter or the call's end.
        passed_header = False
        for tag in found:
            passed_header |= tag[0] == tags.value_start
            if tag[0] == tags.value_end and not passed_header:
                return tag.start(), True
            opens_parameter = tag is found[0] and self._opens_parameter(rest[tag.start() :])
            if opens_parameter or (tag[0] == self._syntax.call_end and ends_call.match(rest, tag.end())):
                value = rest[: tag.start()].removesuffix("\n")
                # An angle bracket near the end may be the remains of a damaged closing tag.
                ending = (before + value)[-2 * len(tags.value_end) :]
                return len(value), tag is found[0] and bool(_UNTAGGED.fullmatch(ending))
        return len(rest), False

    def _opens_parameter(self, text: str) -> bool:
        """Whether the text starts with the header of a declared parameter that the call has not set yet."""
        header = re.match(rf'{re.escape(self._tags.key_start)}(?:\s*name=")?([^"<\n]*)', text)
        return bool(header and header[1] not in self._keys and schemas.declares_parameter(self._parameters, header[1]))


def _ends_inside_string(json_prefix: str) -> bool:
    return _ESCAPE.sub("", json_prefix).count('"') % 2 == 1


def _quoted(text: str) -> str:
    return orjson.dumps(text).decode()


def _possible_types(options: list[schemas.Branch], is_string: bool | None) -> frozenset[str]:
    """Return the types that the schema allows, narrowed by the model's `string` attribute if the two agree."""
    declared = frozenset[str]().union(*map(schemas.types, options)) or schemas.TYPES
    if is_string is None:
        return declared
    return (declared & {"string"} if is_string else declared - {"string"}) or declared


def _as_json(text: str, types: frozenset[str], options: list[schemas.Branch], is_json: bool) -> str:
    """Convert a raw value to JSON. It becomes a string unless it is valid JSON of a type that the parameter allows.

    If the model has marked it as JSON, a string literal or null is taken as such too.
    """
    stripped = text.strip()
    if "string" not in types:
        stripped = _PYTHON_WORDS.get(stripped, stripped)
    try:
        value: Any = exact_json.loads(stripped)
    except ValueError:
        return _quoted(text)
    if "string" not in types or (is_json and (value is None or isinstance(value, str))):
        return stripped
    is_enum_value = any(text in (schemas.constants(option) or ()) for option in options)
    return _quoted(text) if is_enum_value or schemas.type_of(value) not in types - {"string"} else stripped
