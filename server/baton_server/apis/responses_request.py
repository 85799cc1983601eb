"""Translates a Responses API request to a chat request."""

from collections.abc import Iterable
from itertools import takewhile

import msgspec

from baton_protocol import exact_json
from baton_protocol import responses as api
from baton_protocol.conversation import CUSTOM_ARGUMENT, NO_REASONING
from baton_protocol.notes import MEDIA_NOTE, note_for, readable_fields
from baton_server.apis.responses_tools import TOOL_SEARCH, ResponsesToolSet, ToolOrigin, function_name
from baton_server.apis.translation import (
    TOOLS_ADDED,
    ChatHistory,
    Json,
    Translation,
    chat_fields,
    no_web_search,
    schema_format,
    tools_removed,
    unknown_built_in,
    unpack_reasoning,
)

# The request fields that a response repeats, with the API's defaults.
ECHO_DEFAULTS: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "prompt_cache_key", "safety_identifier")),
    "reasoning": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
# The models have no setting for verbosity, so it becomes an instruction.
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your responses brief.", "high": "Give thorough, detailed responses."}
_CLEAR_THINKING = {"all_turns": False, "current_turn": True}
_COMPACTION_NOTE = "[Another server summarized the earlier conversation here, in a form that cannot be read.]"


class WriterContext(msgspec.Struct):
    origins: dict[str, ToolOrigin]  # keyed by the function's name in the chat request
    echo: dict[str, bytes]  # the request fields that the response repeats, as JSON
    wants_summary: bool
    wants_encrypted_content: bool


def translate(request: api.ResponsesRequest, body: Json) -> Translation:
    tools = ResponsesToolSet(request.tools)
    messages = _messages(request, tools)
    _check_no_built_in_is_expected(request, tools)
    effort, text_format = request.reasoning.effort, request.text.format
    for item in request.input:
        if isinstance(item, api.ConfigurationItem):
            effort, text_format = item.reasoning.effort or effort, item.text.format if item.text else text_format
    chat = chat_fields(body) | {
        "messages": messages,
        "tools": tools.chat_tools(),
        "tool_choice": _tool_choice(request.tool_choice, tools),
        "parallel_tool_calls": request.parallel_tool_calls,
        "response_format": _response_format(text_format),
        "reasoning_effort": effort,
        # Codex retries a failed stream with the reasoning that it received. The model goes on from there.
        "continue_final_message": _is_only_reasoning(messages[-1]) if messages else False,
        "max_completion_tokens": request.max_output_tokens,
        "stream": request.stream,
        "stream_options": {"include_usage": True},
    }
    if request.reasoning.context in _CLEAR_THINKING and chat.get("thinking") is None:
        chat["thinking"] = {"clear_thinking": _CLEAR_THINKING[request.reasoning.context]}
    context = WriterContext(
        origins=tools.origins,
        echo={name: exact_json.dumps(value) for name, value in _echo(request, body).items()},
        wants_summary=request.reasoning.wanted_summary is not None,
        wants_encrypted_content="reasoning.encrypted_content" in request.include,
    )
    return Translation(chat, msgspec.msgpack.encode(context))


def _echo(request: api.ResponsesRequest, body: Json) -> Json:
    """Return the fields to repeat. In a response, their objects must also have the keys that a request may omit."""
    echo = {name: body[name] for name in ECHO_DEFAULTS if body.get(name) is not None}
    if "tools" in echo:
        omitted = dict.fromkeys(("description", "parameters", "strict"))
        echo["tools"] = [omitted | tool if tool["type"] == "function" else tool for tool in echo["tools"]]
    if "reasoning" in echo:
        effort = request.reasoning.effort
        effort = "none" if effort in NO_REASONING else effort
        echo["reasoning"] = echo["reasoning"] | {"effort": effort, "summary": request.reasoning.wanted_summary}
    if "text" in echo:
        is_schema = request.text.format.type == "json_schema"
        text_format = request.text.format.model_dump(by_alias=True, include=None if is_schema else {"type"})
        echo["text"] = {"format": text_format, "verbosity": request.text.verbosity}
    if isinstance(request.tool_choice, api.AllowedToolsChoice):
        echo["tool_choice"] = echo["tool_choice"] | {"mode": request.tool_choice.mode}
    return echo


def _check_no_built_in_is_expected(request: api.ResponsesRequest, tools: ResponsesToolSet) -> None:
    """Agents list web search beside their own tools by default. There it is only left out of the prompt."""
    choice = request.tool_choice
    chosen = choice.tools if isinstance(choice, api.AllowedToolsChoice) else [choice]
    built_in = [tool for tool in chosen if isinstance(tool, api.ToolReference) and not tool.is_callable]
    if built_in and len(built_in) == len(chosen):
        kind = built_in[0].type
        raise no_web_search("tool_choice") if kind.startswith(api.WEB_SEARCH) else unknown_built_in("tool_choice", kind)
    if choice != "none" and not tools.functions and any(isinstance(tool, api.BuiltInTool) for tool in request.tools):
        raise no_web_search("tools")


def _tool_choice(choice: str | api.ToolReference | api.AllowedToolsChoice, tools: ResponsesToolSet) -> str | Json:
    def name_of(tool: api.ToolReference) -> str:
        return function_name(tool.namespace, tool.name or tool.type)

    if isinstance(choice, api.ToolReference):
        return tools.chat_choice_of(name_of(choice))
    if isinstance(choice, api.AllowedToolsChoice):
        return tools.chat_choice(choice.mode, [name_of(tool) for tool in choice.tools if tool.is_callable])
    return tools.chat_choice(choice)


def _response_format(text_format: api.TextFormat) -> Json:
    if text_format.type == "json_schema" and text_format.definition is not None:
        return schema_format(text_format.definition)
    return {"type": text_format.type}


def _texts(parts: Iterable[api.Part]) -> list[str]:
    return [part.text for part in parts]


def _text(parts: Iterable[api.Part]) -> str:
    return "\n".join(_texts(parts))


def _is_only_reasoning(message: Json) -> bool:
    return "reasoning_content" in message and not (message["content"] or "tool_calls" in message)


def _is_preamble(item: api.Item) -> bool:
    is_instruction = isinstance(item, api.MessageItem) and item.role in ("system", "developer")
    return is_instruction or isinstance(item, api.AdditionalToolsItem)


def _messages(request: api.ResponsesRequest, tools: ResponsesToolSet) -> list[Json]:
    history = ChatHistory()
    if instructions := list(filter(None, [request.instructions, _VERBOSITY_INSTRUCTIONS.get(request.text.verbosity)])):
        history.add_message("system", ["\n\n".join(instructions)])
    preamble_length = len(list(takewhile(_is_preamble, request.input)))
    for index, item in enumerate(request.input):
        if isinstance(item, api.AdditionalToolsItem) and index < preamble_length:
            tools.declare(item.tools)
        else:
            _add_item(history, item, tools)
    return history.as_messages()


def _add_item(history: ChatHistory, item: api.Item, tools: ResponsesToolSet) -> None:
    match item:
        case api.MessageItem(role="assistant"):
            history.assistant.texts.extend(_texts(item.content))
        case api.MessageItem():
            history.add_message(item.role, _texts(item.content))
        case api.AgentMessageItem():
            history.add_message("user", [f"[A message from the agent {item.author}]\n{_text(item.content)}"])
        case api.ReasoningItem():
            reasoning = _text(item.content) or unpack_reasoning(item.encrypted_content) or _text(item.summary)
            history.assistant.reasoning.append(reasoning)
        case api.FunctionCallItem():
            history.assistant.add_call(item.call_id, function_name(item.namespace, item.name), item.arguments)
        case api.CustomCallItem():
            arguments = {CUSTOM_ARGUMENT: item.input}
            history.assistant.add_call(item.call_id, function_name(item.namespace, item.name), arguments)
        case api.CallOutputItem():
            history.add_result(item.call_id, _texts(item.output))
        case api.ToolSearchCallItem():
            history.assistant.add_call(item.call_id, TOOL_SEARCH, item.arguments)
        case api.ToolSearchOutputItem():
            found = tools.load(item.tools)
            history.add_result(item.call_id, [] if found else ["No tools were found."], found)
        case api.AdditionalToolsItem():
            _announce_tools(history, tools.load(item.tools), [])
        case api.ConfigurationItem():
            _announce_tools(history, *tools.update(item.tools))
        case api.OtherItem():
            _add_other_item(history, item.model_dump())


def _announce_tools(history: ChatHistory, added: list[str], removed: list[str]) -> None:
    if removed:
        history.add_message("system", [tools_removed(removed)])
    if added:
        history.add_message("system", [TOOLS_ADDED], added)


def _add_other_item(history: ChatHistory, item: Json) -> None:
    """Show the calls of built-in tools as ordinary calls if they have an output item, and anything else as a note."""
    kind, call_id = item["type"], item.get("call_id")
    if kind.endswith("_output"):
        is_picture = kind == "computer_call_output"
        text = MEDIA_NOTE if is_picture else exact_json.dumps(readable_fields(item)).decode()
        history.add_result(str(call_id or item.get("id")), [text])
    elif isinstance(call_id, str):
        history.assistant.add_call(call_id, kind.removesuffix("_call"), readable_fields(item | {"status": None}))
    elif kind.endswith("_call"):
        history.assistant.texts.append(note_for(item))
    else:
        history.add_message("user", [_COMPACTION_NOTE if kind == "compaction" else note_for(item)])
