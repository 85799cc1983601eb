"""Helpers for translating another API's request to a chat request."""

import base64
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from baton_protocol.conversation import MAX_TOOLS
from baton_protocol.errors import ApiError, invalid_field
from baton_protocol.openai import UNSUPPORTED

Json = dict[str, Any]

# Every API passes these fields on under the same names. Chat's schema then validates them, or refuses them.
CHAT_FIELDS = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "cache_salt", "priority", "chat_template_kwargs"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "structured_outputs"),
    *("thinking", "enable_thinking", "thinking_token_budget", "include_reasoning", *sorted(UNSUPPORTED)),
)
TOOLS_ADDED = "These tools were added:"
_PACKED_PREFIX = "baton:"


@dataclass(frozen=True)
class Translation:
    body: Json  # the request body for the worker
    writer_context: bytes = b""  # what the API's writer needs from the request, serialized


@dataclass
class AssistantTurn:
    """The items or content blocks that make up one assistant message, and the results of its calls."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_ids: set[str] = field(default_factory=set)
    results: list[Json] = field(default_factory=list)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        self.call_ids.add(call_id)

    def as_messages(self) -> list[Json]:
        message: Json = {"role": "assistant", "content": _content(self.texts)}
        if reasoning := "\n".join(filter(None, self.reasoning)):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return [message, *self.results]


class ChatHistory:
    """Builds chat messages. A result directly follows the message with its call, as chat templates expect."""

    def __init__(self) -> None:
        self._entries: list[AssistantTurn | Json] = []
        self._last_turn = AssistantTurn()

    @property
    def assistant(self) -> AssistantTurn:
        """The assistant's current turn. A new one begins if anything has followed the last one."""
        if not self._entries or self._entries[-1] is not self._last_turn or self._last_turn.results:
            self._last_turn = AssistantTurn()
            self._entries.append(self._last_turn)
        return self._last_turn

    def add_message(self, role: str, texts: list[str], loads: list[str] | None = None) -> None:
        """`loads` names the tools whose definitions the model reads at the end of this message."""
        self._entries.append(_message(role, texts, loads))

    def add_result(self, call_id: str, texts: list[str], loads: list[str] | None = None) -> None:
        result = _message("tool", texts, loads) | {"tool_call_id": call_id}
        if call_id in self._last_turn.call_ids:
            self._last_turn.results.append(result)
        else:
            self._entries.append(result)

    def as_messages(self) -> list[Json]:
        groups = (entry.as_messages() if isinstance(entry, AssistantTurn) else [entry] for entry in self._entries)
        return [message for group in groups for message in group]


def _message(role: str, texts: list[str], loads: list[str] | None) -> Json:
    return {"role": role, "content": _content(texts)} | ({"tool_references": loads} if loads else {})


def _content(texts: list[str]) -> str | list[str]:
    """Several text parts stay a list, because only the worker knows how the model's chat format joins them."""
    return texts if len(texts) > 1 else "".join(texts)


class ToolSet:
    """The tools of a request, including those that its history adds and removes.

    The start of the prompt must not change, or the prefix cache would miss. So an added tool is deferred, and a removed
    tool stays in the prompt but cannot be called.
    """

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.removed: set[str] = set()
        self._listed: set[str] = set()

    def define(self, function: Json, *, deferred: bool) -> None:
        """Add a function, or replace the one of the same name."""
        self.functions[function["name"]] = function
        if not deferred:
            self._listed.add(function["name"])
        if len(self.functions) > MAX_TOOLS:
            raise invalid_field("tools", f"there are more than {MAX_TOOLS}, with those that the history adds")

    def chat_tools(self) -> list[Json]:
        return [
            {"type": "function", "function": function if name in self._listed else function | {"defer_loading": True}}
            for name, function in self.functions.items()
        ]

    def chat_choice(self, mode: str, names: list[str] | None = None) -> str | Json:
        """Return a `tool_choice` that allows the named tools, or by default all, except the removed ones."""
        if mode == "none" or (names is None and not self.removed):
            return mode
        allowed = [name for name in (self.functions if names is None else names) if name not in self.removed]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_named_function, allowed))}}

    def chat_choice_of(self, name: str) -> Json:
        if name in self.removed:
            raise invalid_field("tool_choice", f"asks for {name}, which the history has removed")
        return _named_function(name)


def _named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tools_removed(names: list[str]) -> str:
    return f"These tools were removed and cannot be called: {', '.join(names)}."


def no_web_search(param: str) -> ApiError:
    """The client would take whatever the model writes for the results of a search, so the request is refused."""
    return invalid_field(param, "this server cannot search or fetch the web. Use a tool that the client runs instead")


def unknown_built_in(param: str, kind: str) -> ApiError:
    problem = f"the built-in tool {kind[:64]!r} is not supported. Remove it, or define it as a tool with its own schema"
    return invalid_field(param, problem)


def chat_fields(body: Json) -> Json:
    return {name: body[name] for name in CHAT_FIELDS if name in body}


def chat_function(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Unset fields are omitted, because the chat template writes the JSON into the prompt."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {key: value for key, value in function.items() if value is not None}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def pack_reasoning(text: str) -> str:
    """Encode reasoning for a field that clients send back unread. It is no secret, so it is not encrypted."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Return the empty string for another server's value, which cannot be read."""
    if packed.startswith(_PACKED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
    return ""
