"""Renders a request's messages as prompt text.

Every string from the client is escaped before the template sees it, so that it cannot become a control token.
"""

import secrets
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from baton_protocol import exact_json
from baton_protocol.conversation import NO_REASONING, ChatTemplateOptions, Function, Message, ToolCall
from baton_protocol.errors import ApiError, invalid_field
from baton_runtime.errors import StartupError
from baton_workers.text.chat.deferred_tools import place_tools
from baton_workers.text.chat.templates import ChatTemplate
from baton_workers.text.schemas import Json
from baton_workers.text.tool_calls.formats import END_THINK, THINK

_RESERVED = ("messages", "tools", "add_generation_prompt")
_CONTINUE_MARKER = secrets.token_hex(16)


class RenderedPrompt(NamedTuple):
    text: str
    in_reasoning: bool  # the prompt ends inside an open reasoning block


class ChatRenderer:
    def __init__(
        self, template: ChatTemplate, escape: Callable[[str], str], named_tokens: dict[str, str], defaults: Json
    ) -> None:
        """`defaults` are the server's template variables, which a request's `chat_template_kwargs` override."""
        self.template, self._escape, self._named_tokens = template, escape, named_tokens
        self._defaults: Json = {}
        try:
            self._defaults = self._variables(ChatTemplateOptions(chat_template_kwargs=defaults))
        except ApiError as error:
            raise StartupError(f"--default-chat-template-kwargs: {error.message}") from None

    def render(
        self, messages: list[Message], request: ChatTemplateOptions, *, include_tools: bool = True
    ) -> RenderedPrompt:
        functions = [tool.function for tool in request.tools if include_tools]
        messages, listed = place_tools(_results_in_call_order(messages), functions)
        conversation = [self._convert_message(message) for message in messages]
        tools = self._escaped([_tool(function) for function in listed])
        variables = self._variables(request)
        if not request.continue_final_message:
            text = self._apply(conversation, tools, variables)
            return RenderedPrompt(text, in_reasoning=text.rstrip().endswith(THINK))
        if inline := self._inline_reasoning(messages[-1]):
            return self._continue_reasoning(conversation[:-1], tools, variables, *inline)
        # Cut the prompt at a marker after the final message. The space reveals whether the template strips content.
        conversation[-1]["content"] += _CONTINUE_MARKER + " "
        text, found, rest = self._apply(conversation, tools, variables).rpartition(_CONTINUE_MARKER)
        if not found:
            raise invalid_field("continue_final_message", "the chat template leaves out the final message")
        template_strips_content = not rest.startswith(" ")
        return RenderedPrompt(text.rstrip() if template_strips_content else text, in_reasoning=False)

    def _continue_reasoning(
        self, conversation: list[Json], tools: list[Json], variables: Json, reasoning: str, content: str | None
    ) -> RenderedPrompt:
        """Templates close or drop reasoning blocks, so append the final message to a generation prompt instead."""
        opens_reasoning = {"add_generation_prompt": True, "thinking": True, "enable_thinking": True}
        text = self._apply(conversation, tools, variables | opens_reasoning)
        if text.rstrip().endswith(THINK):
            text = text.rstrip().removesuffix(THINK)
        text += THINK + self._escape(reasoning)
        if content is None:
            return RenderedPrompt(text, in_reasoning=True)
        return RenderedPrompt(text + END_THINK + self._escape(content), in_reasoning=False)

    def _apply(self, conversation: list[Json], tools: list[Json], variables: Json) -> str:
        try:
            return self.template.render(conversation, tools, variables)
        except Exception as error:  # a template is arbitrary code from the checkpoint, and may raise anything
            raise invalid_field("messages", f"the chat template cannot render them: {str(error)[:300]}") from None

    def _convert_message(self, message: Message) -> Json:
        """Return the message as templates expect it, with the client's strings escaped."""
        escape = self._escape
        content, reasoning = self._text_of(message), message.reasoning_content or message.reasoning
        if inline := self._inline_reasoning(message):
            reasoning, content = inline[0] or reasoning, inline[1] or ""
        role = "system" if message.role == "developer" else message.role
        converted: Json = {"role": role, "content": escape(content)}
        if message.name is not None:
            converted["name"] = escape(message.name)
        if message.tool_call_id is not None:
            converted["tool_call_id"] = escape(message.tool_call_id)
        if reasoning:
            converted["reasoning_content"] = converted["reasoning"] = escape(reasoning)
        if message.tool_calls:
            converted["tool_calls"] = [self._convert_call(call) for call in message.tool_calls]
        return converted

    def _text_of(self, message: Message) -> str:
        return self.template.part_separator.join(message.content or ())

    def _convert_call(self, call: ToolCall) -> Json:
        name, arguments = self._escape(call.function.name), self._escaped(_arguments(call.function.arguments))
        return {"id": self._escape(call.id), "type": call.type, "function": {"name": name, "arguments": arguments}}

    def _inline_reasoning(self, message: Message) -> tuple[str, str | None] | None:
        """Split assistant content that starts with `<think>` into reasoning and content (None if it is unclosed)."""
        content = self._text_of(message).lstrip()
        if not (self.template.supports_reasoning and message.role == "assistant" and content.startswith(THINK)):
            return None
        reasoning, closed, content = content.removeprefix(THINK).partition(END_THINK)
        return reasoning, content if closed else None

    def _variables(self, request: ChatTemplateOptions) -> Json:
        kwargs = request.chat_template_kwargs
        if reserved := [name for name in (*_RESERVED, *self._named_tokens) if name in kwargs]:
            raise invalid_field("chat_template_kwargs", f"{reserved[0]} cannot be set here")
        variables: Json = {name: value for name, value in kwargs.items() if value is not None}
        wants_thinking = request.wants_thinking
        if wants_thinking is None and variables.get("reasoning_effort") in NO_REASONING:
            wants_thinking = False
        if effort := request.effort:
            variables.setdefault("reasoning_effort", effort)
        # Where two names follow, the first is DeepSeek's for the switch, and the second is GLM's.
        clear_thinking = variables.get("drop_thinking", variables.get("clear_thinking", request.clear_thinking))
        if clear_thinking is not None:
            variables |= {"drop_thinking": clear_thinking, "clear_thinking": clear_thinking}
        thinking = variables.get("thinking", variables.get("enable_thinking", wants_thinking))
        if isinstance(thinking, bool):
            variables |= {"thinking": thinking, "enable_thinking": thinking}
        elif "thinking" in variables or "enable_thinking" in variables:
            raise invalid_field("chat_template_kwargs", "thinking and enable_thinking must be true or false")
        add_prompt = request.add_generation_prompt and not request.continue_final_message
        return self._defaults | self._escaped(variables) | self._named_tokens | {"add_generation_prompt": add_prompt}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value


def _tool(function: Function) -> Json:
    return {"type": "function", "function": function.model_dump(exclude={"defer_loading"}, exclude_unset=True)}


def _arguments(arguments: str | Json) -> Json:
    """Parse arguments into the object that templates expect. Those of a truncated call are kept as a string."""
    if isinstance(arguments, dict):
        return arguments
    try:
        parsed = exact_json.loads(arguments.strip() or "{}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Sort tool results into the order of their calls: clients match the two by id, but models by position."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls if is_result and ordered else []
        positions: dict[str | None, int] = {call.id: position for position, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: positions.get(message.tool_call_id, len(calls)))
    return ordered
