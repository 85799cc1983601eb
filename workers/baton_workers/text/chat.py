"""A client's messages as a prompt's text. Whatever the client wrote is escaped before a template sees it."""

import secrets
from collections.abc import Callable
from itertools import groupby
from typing import Any

import orjson

from baton_protocol.errors import ApiError
from baton_protocol.openai import Function, Message, Templating, refusal
from baton_workers.text.parser import CALL, END_CALL
from baton_workers.text.templates import Json, Template, to_json

_RESERVED = ("messages", "tools", "add_generation_prompt")
_CONTINUE_HERE = secrets.token_hex(16)
_EXAMPLE_CALL = CALL + to_json({"name": "the tool's name", "arguments": {"parameter": "value"}}) + END_CALL


class Chat:
    def __init__(self, template: Template, escape: Callable[[str], str], named_tokens: dict[str, str]) -> None:
        self.template, self._escape, self._named_tokens = template, escape, named_tokens

    def render(self, messages: list[Message], request: Templating, *, offer_tools: bool = True) -> str:
        turns = self._escaped([_turn(message) for message in _results_in_call_order(messages)])
        tools = self._escaped([_tool(tool.function) for tool in request.tools if offer_tools])
        if request.continue_final_message:
            turns[-1]["content"] += _CONTINUE_HERE + " "
        if not self.template.knows_tools:
            turns, tools = _tools_as_text(turns, tools), []
        try:
            text = self.template.render(turns, tools, self._variables(request))
        except ApiError:
            raise
        except Exception as error:  # a template is a checkpoint's program, and refuses in its own ways
            raise refusal("messages", f"the chat template cannot render them: {str(error)[:300]}") from None
        if not request.continue_final_message:
            return text
        text, found, rest = text.rpartition(_CONTINUE_HERE)
        if not found:
            raise refusal("continue_final_message", "the chat template leaves out the final message")
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its messages

    def _variables(self, request: Templating) -> Json:
        given = request.chat_template_kwargs
        if taken := [name for name in (*_RESERVED, *self._named_tokens) if name in given]:
            raise refusal("chat_template_kwargs", f"{taken[0]} cannot be set here")
        variables: Json = {name: value for name, value in given.items() if value is not None}
        if effort := request.reasoning_effort:
            variables.setdefault("reasoning_effort", effort)
        # DeepSeek calls the switch `thinking`, and GLM `enable_thinking`.
        thinking = variables.get("thinking", variables.get("enable_thinking", request.wants_thinking))
        if isinstance(thinking, bool):
            variables |= {"thinking": thinking, "enable_thinking": thinking}
        elif "thinking" in variables or "enable_thinking" in variables:
            raise refusal("chat_template_kwargs", "thinking and enable_thinking must be true or false")
        opens_turn = request.add_generation_prompt and not request.continue_final_message
        return self._escaped(variables) | self._named_tokens | {"add_generation_prompt": opens_turn}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escaped(member) for key, member in value.items()}
        return [self._escaped(member) for member in value] if isinstance(value, list) else value


def _tool(function: Function) -> Json:
    return {"type": "function", "function": function.model_dump(exclude_unset=True)}


def _turn(message: Message) -> Json:
    turn: Json = {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
    turn |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = turn["reasoning"] = reasoning
    if message.tool_calls:
        turn["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for call in turn["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return turn


def _arguments(arguments: str | Json) -> Json:
    """Templates want an object. A call that was cut short comes back in the history as it was, and is kept as text."""
    if isinstance(arguments, dict):
        return arguments
    try:
        parsed = orjson.loads(arguments.strip() or "{}")
        orjson.dumps(parsed)  # refuses nesting too deep to escape
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Models match results to calls by position, and clients by id."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls if is_result and ordered else []
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: places.get(message.tool_call_id, len(calls)))
    return ordered


def _tools_as_text(turns: list[Json], tools: list[Json]) -> list[Json]:
    """The same conversation for a template that knows only system, user and assistant text."""
    plain = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            plain.append({"role": "user", "content": "\n".join(f"Tool result: {turn['content']}" for turn in group)})
            continue
        for turn in group:
            calls = [CALL + to_json(call["function"]) + END_CALL for call in turn.pop("tool_calls", ())]
            plain.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})
    if not tools:
        return plain
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    guide = f"You can call these tools:\n{listed}\n\nTo call one, write {_EXAMPLE_CALL} and wait for its result."
    if plain[0]["role"] == "system":
        guide = f"{plain.pop(0)['content']}\n\n{guide}"
    return [{"role": "system", "content": guide}, *plain]
