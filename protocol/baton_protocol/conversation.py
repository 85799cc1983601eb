"""The fields of a chat request that determine its prompt: messages, tools and chat template options."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton_protocol import exact_json
from baton_protocol.errors import invalid_field
from baton_protocol.notes import MEDIA_TYPES, note_for, type_of
from baton_protocol.schema import Schema, must_be

MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 128 * 1024
CUSTOM_ARGUMENT = "input"  # the model sees a custom tool as a function with this single string parameter
NO_REASONING = ("none", "off", "disabled")  # the efforts that turn reasoning off

# The field that has the text, for each type of part. Gateways replay parts of the other APIs in chat messages.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_FIELDS = {
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "reasoning": "text",
    "reasoning.text": "text",
    "reasoning.summary": "summary",
}
_FILE_FIELDS = frozenset({"file", "source", "data", "file_data"})  # where a file part has its contents
_REASONING_LISTS = ("thinking_blocks", "reasoning_details")  # where LiteLLM and OpenRouter put reasoning parts


def _limit_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(exact_json.dumps(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


def _part_text(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    kind = type_of(part) or "text"
    return part.get(_TEXT_FIELDS[kind]) if kind in _TEXT_FIELDS else note_for(part)


def _part_texts(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ValueError("must be a string, or a list of parts")
    texts = [_part_text(part) for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("each part needs a string under 'text'")
    return texts


def _reasoning_in(parts: Any) -> str:
    """Join the text of the reasoning parts. A redacted part has none."""
    if not isinstance(parts, list):
        return ""
    found = [part.get(_REASONING_FIELDS[part["type"]]) for part in parts if type_of(part) in _REASONING_FIELDS]
    if not all(isinstance(thought, str | list) for thought in found if thought):
        raise ValueError("the text of a reasoning part must be a string")
    return "\n".join(text for thought in found if thought for text in _part_texts(thought))


def _standard_assistant_message(message: dict[str, Any]) -> dict[str, Any]:
    """Move reasoning parts, a refusal and the deprecated `function_call` to the fields that templates read."""
    message, content = dict(message), message.get("content")
    if isinstance(content, list):
        message["content"] = [part for part in content if type_of(part) not in _REASONING_FIELDS]
    for parts in (content, *map(message.get, _REASONING_LISTS)):
        if not (message.get("reasoning_content") or message.get("reasoning")) and (text := _reasoning_in(parts)):
            message["reasoning_content"] = text
    if not content and message.get("refusal"):
        message["content"] = message["refusal"]
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": message["function_call"]}]
    return message


def _standard_result(message: dict[str, Any]) -> dict[str, Any]:
    """Some clients send a tool's return value as it is, instead of as text."""
    content = message.get("content")
    if not (isinstance(content, str) or (isinstance(content, list) and _are_parts(content))):
        content = "" if content is None else exact_json.dumps(content).decode()
    return message | {"role": "tool", "content": content}


def _are_parts(values: list[Any]) -> bool:
    """Whether a list is content parts, and not a tool's own records, which may have a `type` or a `text` too."""
    unknown = [value for value in values if not _is_known_part(value)]
    return not unknown or (len(unknown) < len(values) and all(map(type_of, unknown)))


def _is_known_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str)
    kind = type_of(value)
    if kind is None:
        return value.keys() == {"text"}
    if kind in _TEXT_FIELDS:
        return _TEXT_FIELDS[kind] in value
    if kind in ("file", "document"):  # A listing of a folder uses these words too.
        return not _FILE_FIELDS.isdisjoint(value)
    return kind == "tool_reference" or kind in MEDIA_TYPES


def _extract_tool_references(message: dict[str, Any]) -> dict[str, Any]:
    parts = message.get("content")
    if not isinstance(parts, list) or "tool_reference" not in map(type_of, parts):
        return message
    names = [part.get("name", part.get("tool_name")) for part in parts if type_of(part) == "tool_reference"]
    return message | {
        "content": [part for part in parts if type_of(part) != "tool_reference"],
        "tool_references": names,
    }


def _refuse_new_media(messages: Any) -> Any:
    """Media in the history becomes a note. A question about new media cannot be answered, so it gets a 400."""
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages[-2:])):
        return messages
    roles, parts = [message.get("role") for message in messages[-2:]], messages[-1].get("content")
    # Agents pass on a tool's picture in a user message that follows the tool's result.
    if roles[-1] == "user" and roles[0] != "tool" and isinstance(parts, list):
        for kind in MEDIA_TYPES.intersection(map(type_of, parts)):
            problem = f"content of type {kind!r} is not supported, only text"
            raise invalid_field(f"messages.{len(messages) - 1}.content", problem)
    return messages


JsonSchema = Annotated[dict[str, Any], AfterValidator(_limit_schema_size)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
# The text of each part. The parts stay apart until the prompt is rendered, since chat formats join them differently.
Content = Annotated[list[str], BeforeValidator(_part_texts, json_schema_input_type=str | list[dict[str, Any]])]


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None
    defer_loading: bool = False  # the prompt shows the tool only where a message refers to it


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool = False  # vLLM accepts it here too

    @model_validator(mode="after")
    def _defer_function(self) -> Self:
        if self.defer_loading:
            self.function.defer_loading = True
        return self


class FunctionCall(Schema):
    name: str
    arguments: Annotated[str | dict[str, Any], must_be("a JSON object, or its text")] = "{}"


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        if type_of(call) != "custom" or not isinstance(custom := call.get("custom"), dict):
            return call
        function = {"name": custom.get("name"), "arguments": {CUSTOM_ARGUMENT: custom.get("input", "")}}
        return call | {"type": "function", "function": function}


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    # The names of the deferred tools that this message loads. Clients send them as `tool_reference` parts.
    tool_references: list[str] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _standardize(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        if message.get("role") == "assistant":
            return _standard_assistant_message(message)
        if message.get("role") in ("tool", "function"):
            message = _standard_result(message)
        return _extract_tool_references(message)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


Messages = Annotated[
    list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_refuse_new_media)
]


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    clear_thinking: bool | None = None  # false keeps the reasoning of earlier turns in the prompt


class ChatReasoning(Schema):
    """The `reasoning` object of the Responses API and OpenRouter, which clients also send to chat."""

    effort: str | None = None
    enabled: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else {"effort": given} if isinstance(given, str) else given


class ChatTemplateOptions(Schema):
    """The inputs of the chat template other than the messages."""

    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning: ChatReasoning | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinking: Annotated[bool | Thinking, must_be("an object whose type is enabled, adaptive or disabled")] | None = None

    @property
    def effort(self) -> str | None:
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        return effort.lower() if effort else None

    @property
    def clear_thinking(self) -> bool | None:
        return self.thinking.clear_thinking if isinstance(self.thinking, Thinking) else None

    @property
    def wants_thinking(self) -> bool | None:
        """Whether the request turns reasoning on or off. None means the model's default."""
        thinking = self.thinking
        if isinstance(thinking, Thinking):
            thinking = None if thinking.type is None else thinking.type != "disabled"
        by_effort = None if self.effort is None else self.effort not in NO_REASONING
        switches = (thinking, self.enable_thinking, self.reasoning.enabled if self.reasoning else None, by_effort)
        return next((switch for switch in switches if switch is not None), None)


class ChosenFunction(Schema):
    name: str


class ChosenTool(Schema):
    type: Literal["function"] = "function"
    function: ChosenFunction


class ToolSubset(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Schema):
    """Restricts which tools may be called without changing the prompt, so the prefix cache still hits."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset
