"""Selects a model's chat template, which is either Jinja or one of the built-in formats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_runtime.errors import StartupError
from baton_runtime.settings.model import ModelSettings
from baton_workers.text.chat.deepseek_v4 import effort_prompts_for, render_v4
from baton_workers.text.chat.deepseek_v32 import render_v32
from baton_workers.text.chat.deepseek_v41 import render_v41
from baton_workers.text.chat.tool_prompts import calls_as_text, to_json, with_tool_prompt
from baton_workers.text.schemas import Json
from baton_workers.text.tool_calls.formats import CALL, DSML, END_THINK, V3_CALL, ToolCallFormat

Render = Callable[[list[Json], list[Json], Json], str]  # takes the messages, the tools and the other template variables

# Detects a template that concatenates a call's arguments without `tojson`, and so needs them as a string.
_JOINS_ARGUMENTS = re.compile(r"""\+\s*\w+\[.function.\]\[.arguments.\]\s*\+""")


@dataclass(frozen=True)
class ChatTemplate:
    render: Render
    tool_format: ToolCallFormat
    supports_reasoning: bool  # the output may start with a reasoning block
    trained_on_tools: bool = True  # false if Baton has to teach the model a tool-call format in the prompt
    source: str | None = None  # None for a built-in format
    part_separator: str = "\n"  # what joins the text parts of one message


def select_template(folder: Path, settings: ModelSettings, tokenizer_config: Json, config: Json) -> ChatTemplate | None:
    """Prefer `--chat-template`, then the checkpoint's Jinja template, then the built-in format for its model type."""
    file = Path(settings.chat_template) if settings.chat_template else folder / "chat_template.jinja"
    if settings.chat_template or file.is_file():
        try:
            return _jinja(file.read_text(encoding="utf-8-sig"), str(file))
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read the chat template {file}: {getattr(error, 'strerror', error)}") from None
    source = tokenizer_config.get("chat_template")
    if isinstance(source, list):
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    if source:
        return _jinja(source, "in tokenizer_config.json")
    if config.get("model_type") == "deepseek_v32":
        return ChatTemplate(render_v32, ToolCallFormat.DSML, supports_reasoning=True)
    if config.get("model_type") == "deepseek_v4":
        render = partial(render_v4, effort_prompts_for(config))
        return ChatTemplate(render, ToolCallFormat.DSML_V4, supports_reasoning=True, part_separator="\n\n")
    if config.get("model_type") == "deepseek_v41":
        return ChatTemplate(render_v41, ToolCallFormat.DSML_V41, supports_reasoning=True, part_separator="\n\n")
    return None


class _GenerationTag(Extension):
    """Ignores `{% generation %}`, with which templates mark the assistant's tokens for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _jinja(source: str, origin: str) -> ChatTemplate:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        template, variables = sandbox.from_string(source), meta.find_undeclared_variables(sandbox.parse(source))
    except TemplateSyntaxError as error:
        raise StartupError(f"the chat template {origin} is broken at line {error.lineno}: {error.message}") from None

    native_format = _detect_tool_format(source)
    uses_tools = "tools" in variables
    # The DeepSeek-V3 and V3.1 templates render calls and results, but expect the server to list the tools.
    is_v3 = native_format in (ToolCallFormat.V3, ToolCallFormat.V31)
    writes_calls = is_v3 or (native_format is not None and uses_tools)
    tool_format = native_format if native_format and writes_calls else ToolCallFormat.JSON
    lists_tools = writes_calls and uses_tools
    joins_arguments = bool(_JOINS_ARGUMENTS.search(source))

    def render(messages: list[Json], tools: list[Json], options: Json) -> str:
        if not writes_calls:
            messages = calls_as_text(messages)
        if tools and not lists_tools:
            messages, tools = with_tool_prompt(messages, tools, tool_format), []
        if joins_arguments:
            for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
                function["arguments"] = to_json(function["arguments"])
        return template.render(options | {"messages": messages, "tools": tools or None})

    return ChatTemplate(
        render, tool_format, supports_reasoning=END_THINK in source, source=source, trained_on_tools=writes_calls
    )


def _detect_tool_format(source: str) -> ToolCallFormat | None:
    if DSML in source:
        if " calls>" in source:
            return ToolCallFormat.DSML_V41
        return ToolCallFormat.DSML_V4 if "tool_calls>" in source else ToolCallFormat.DSML
    if V3_CALL in source:
        return ToolCallFormat.V3 if "```json" in source else ToolCallFormat.V31
    if "<arg_key>" in source:
        return ToolCallFormat.GLM
    return ToolCallFormat.JSON if CALL in source else None
