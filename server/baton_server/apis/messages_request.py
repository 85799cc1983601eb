"""Translates a Messages API request to a chat request."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from baton_protocol import exact_json
from baton_protocol import messages as api
from baton_protocol.notes import MEDIA_NOTE, note_for, readable_fields
from baton_server.apis.translation import (
    TOOLS_ADDED,
    ChatHistory,
    Json,
    ToolSet,
    Translation,
    chat_fields,
    chat_function,
    no_web_search,
    schema_format,
    tools_removed,
    unknown_built_in,
    unpack_reasoning,
)

# Claude Code starts its system prompt with this block. It is dropped, since it varies and would defeat prefix caching.
BILLING_HEADER = "x-anthropic-billing-header"
OMIT_THINKING = b"omit thinking"  # the writer's context if the client asks for thinking blocks without their text
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(request: api.MessagesRequest, body: Json) -> Translation:
    tools, choice = _declared_tools(request), request.tool_choice
    chat = _prompt_fields(request, body, tools)
    _check_no_search_is_expected(request, tools)
    is_named = choice.type == "tool"
    chat |= {
        "tool_choice": tools.chat_choice_of(choice.name) if is_named else tools.chat_choice(_TOOL_CHOICES[choice.type]),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences or body.get("stop"),
        "stream": request.stream,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},  # message_start has usage too
    }
    if output_format := request.output_config.format or request.output_format:
        chat["response_format"] = schema_format(output_format.definition)
    return Translation(chat, OMIT_THINKING if request.thinking.display == "omitted" else b"")


def translate_count(request: api.CountTokensRequest, body: Json) -> Translation:
    return Translation(_prompt_fields(request, body, _declared_tools(request)))


def _prompt_fields(request: api.CountTokensRequest, body: Json, tools: ToolSet) -> Json:
    messages = _messages(request, tools)
    kept_turns = request.context_management.kept_thinking_turns
    if kept_turns is not None:
        _clear_reasoning(messages, kept_turns)
    thinks = request.thinking.type != "disabled" if request.thinking.type else request.enable_thinking
    thinking = {
        "type": "enabled" if thinks else "disabled",
        "budget_tokens": request.thinking.budget_tokens,
        "clear_thinking": request.thinking.clear_thinking if kept_turns is None else False,
    }
    configs = [request.output_config, *(turn.output_config for turn in request.messages)]
    last = messages[-1] if messages else {}
    return chat_fields(body) | {
        "messages": messages,
        "tools": [] if request.tool_choice.type == "none" else tools.chat_tools(),
        "thinking": {name: value for name, value in thinking.items() if value is not None},
        "reasoning_effort": next((config.effort for config in reversed(configs) if config and config.effort), None),
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
    }


def _declared_tools(request: api.CountTokensRequest) -> ToolSet:
    # Baton does not run Anthropic's tool search. It lists the tools that the search would find instead.
    can_defer = not any(isinstance(tool, api.AnthropicTool) and tool.is_tool_search for tool in request.tools)
    tools = ToolSet()
    for index, tool in enumerate(request.tools):
        if isinstance(tool, api.ClientTool):
            tools.define(_function(tool), deferred=tool.defer_loading and can_defer)
        elif not (tool.is_web_tool or tool.is_tool_search):
            raise unknown_built_in(f"tools.{index}", tool.type)
    return tools


def _check_no_search_is_expected(request: api.MessagesRequest, tools: ToolSet) -> None:
    """Agents list web search beside their own tools by default. There it is only left out of the prompt."""
    names = [tool.name for tool in request.tools if isinstance(tool, api.AnthropicTool) and tool.is_web_tool]
    choice = request.tool_choice
    if choice.type == "tool" and choice.name in names:
        raise no_web_search("tool_choice")
    if names and not tools.functions and choice.type != "none":
        raise no_web_search("tools")


def _function(tool: api.ClientTool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = "\n".join(exact_json.dumps(example).decode() for example in tool.input_examples)
        description = f"{description or ''}\n\nExample inputs:\n{examples}".lstrip()
    return chat_function(tool.name, description, tool.input_schema, tool.strict)


def _clear_reasoning(messages: list[Json], kept_turns: float) -> None:
    """Remove all reasoning but that of the assistant's last turns. A turn runs from one user message to the next."""
    for is_user, group in groupby(reversed(messages), lambda message: message["role"] == "user"):
        if not is_user and (replies := [message for message in group if message["role"] == "assistant"]):
            kept_turns -= 1
            for message in replies if kept_turns < 0 else ():
                message.pop("reasoning_content", None)


def _messages(request: api.CountTokensRequest, tools: ToolSet) -> list[Json]:
    history = ChatHistory()
    system = [block.text for block in request.system if not block.text.startswith(BILLING_HEADER)]
    if any(system):
        history.add_message("system", system)
    for role, turns in groupby(_visible_turns(request.messages), lambda turn: turn[0]):  # merge turns of one role
        blocks = [block for _, content in turns for block in content]
        if role == "assistant":
            _add_assistant_blocks(history, blocks, tools)
        else:
            _add_client_blocks(history, role, blocks, tools)
    return history.as_messages()


def _visible_turns(turns: list[api.Turn]) -> Iterator[tuple[str, list[api.Block]]]:
    """Yield each turn's role and blocks, without the text of system turns that have expired."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        blocks = turn.content
        if turn.clear_at == "next_user_message" and index < last_user:
            blocks = [block for block in blocks if not isinstance(block, api.TextBlock)]
        if blocks or turn.role != "system":
            yield turn.role, blocks


def _add_assistant_blocks(history: ChatHistory, blocks: list[api.Block], tools: ToolSet) -> None:
    if not blocks:
        history.assistant.texts.append("")
    for block in blocks:
        if isinstance(block, api.ThinkingBlock):
            history.assistant.reasoning.append(block.thinking or unpack_reasoning(block.signature))
        elif isinstance(block, api.ToolUseBlock):
            history.assistant.add_call(block.id, block.name, block.input)
        elif isinstance(block, api.ToolResultBlock | api.ServerResultBlock):
            _add_result(history, block, tools)
        elif isinstance(block, api.CompactionBlock):
            if block.content:
                _add_client_blocks(history, "user", [block], tools)
        elif not isinstance(block, api.FallbackBlock):
            history.assistant.texts.extend(_read_blocks([block], tools)[0])


def _add_client_blocks(history: ChatHistory, role: str, blocks: list[api.Block], tools: ToolSet) -> None:
    others = []
    for block in blocks:
        if isinstance(block, api.ToolResultBlock | api.ServerResultBlock):
            _add_result(history, block, tools)
        else:
            others.append(block)
    if others or not blocks:
        history.add_message(role, *_read_blocks(others, tools))


def _add_result(history: ChatHistory, result: api.ToolResultBlock | api.ServerResultBlock, tools: ToolSet) -> None:
    if isinstance(result, api.ServerResultBlock):
        history.add_result(result.tool_use_id, [exact_json.dumps(readable_fields({"result": result.content})).decode()])
        return
    texts, loads = _read_blocks(result.content, tools)
    if result.is_error:
        texts[:1] = ["Error: " + "".join(texts[:1])]
    history.add_result(result.tool_use_id, texts, loads)


def _read_blocks(blocks: Sequence[api.Block], tools: ToolSet) -> tuple[list[str], list[str]]:
    """Return the blocks' texts and the names of the tools that they load. Their changes are applied to `tools`."""
    texts, loads, announces_tools = [], [], False
    for block in _with_tool_changes(blocks):
        if isinstance(block, api.ToolReferenceBlock):
            loads.append(block.tool_name)
        elif not isinstance(block, api.ToolChangeBlock):
            texts.append(_text(block))
        elif block.type == "tool_removal":
            tools.removed.add(block.tool.label)
            texts.append(tools_removed([block.tool.label]))
        else:
            if isinstance(block.tool.definition, api.ClientTool):
                tools.define(_function(block.tool.definition), deferred=True)
            tools.removed.discard(block.tool.label)
            loads.append(block.tool.label)
            announces_tools = True
    return [*texts, TOOLS_ADDED] if announces_tools else texts, loads


def _with_tool_changes(blocks: Sequence[api.Block]) -> Iterator[api.Block]:
    for block in blocks:
        yield block
        if isinstance(block, api.CompactionBlock):
            yield from block.tool_changes


def _text(block: api.Block) -> str:
    if isinstance(block, api.TextBlock):
        return block.text
    if isinstance(block, api.SearchResultBlock):
        lines = [block.title, block.source, *map(_text, block.content)]
    elif isinstance(block, api.DocumentBlock):
        source = block.source
        by_type = {"text": [source.data], "content": list(map(_text, source.content))}
        lines = [block.title, block.context, *by_type.get(source.type, [MEDIA_NOTE])]
    elif isinstance(block, api.CompactionBlock):
        lines = [block.content]
    else:
        lines = [note_for(block.model_dump())]
    return "\n".join(filter(None, lines))
