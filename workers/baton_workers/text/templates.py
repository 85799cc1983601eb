"""The ways to turn a conversation into a prompt's text, and the choice among them."""

import json
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_protocol.openai import refusal
from baton_runtime.errors import StartupError
from baton_runtime.settings import ModelSettings
from baton_workers.text.parser import CALL, DSML, END_THINK, THINK, Dialect

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json], Json], str]  # messages, tools, the template's other variables

ENCODER_FILE = "encoding/encoding_dsv32.py"
_BEGIN, _END, _USER, _ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"


@dataclass(frozen=True)
class Template:
    render: Render
    dialect: Dialect
    reasons: bool  # answers may start with a reasoning block
    knows_tools: bool = True  # otherwise tools are explained to the model in plain messages


def choose_template(
    folder: Path, settings: ModelSettings, tokenizer_config: Json, *, deepseek: bool
) -> Template | None:
    """In order: the flag, the checkpoint's Jinja template, its own encoder if trusted, and DeepSeek's turn markers."""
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
    if settings.trust_remote_code and (folder / ENCODER_FILE).is_file():
        return Template(_own_encoder(folder / ENCODER_FILE), Dialect.DSML, reasons=True)
    if deepseek or (folder / ENCODER_FILE).is_file():
        return Template(_deepseek_turns, Dialect.DSML, reasons=True)
    return None


class _GenerationTag(Extension):
    """Templates mark the assistant's part with `{% generation %}`, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """JSON as models saw it in training: spaces after separators, and neither HTML nor Unicode escaped."""
    layout: Json = {name: options.get(name) for name in ("indent", "separators", "sort_keys")}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _jinja(source: str, origin: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        template, variables = sandbox.from_string(source), meta.find_undeclared_variables(sandbox.parse(source))
    except TemplateSyntaxError as error:
        raise StartupError(f"the chat template {origin} is broken at line {error.lineno}: {error.message}") from None

    def render(messages: list[Json], tools: list[Json], options: Json) -> str:
        return template.render(options | {"messages": messages, "tools": tools or None})

    dialect = Dialect.DSML if DSML in source else Dialect.GLM if "<arg_key>" in source else Dialect.JSON
    knows_tools = "tools" in variables and (dialect is not Dialect.JSON or CALL in source)
    return Template(render, dialect if knows_tools else Dialect.JSON, END_THINK in source, knows_tools)


def _own_encoder(file: Path) -> Render:
    try:
        encode = runpy.run_path(str(file))["encode_messages"]
    except Exception as error:
        raise StartupError(f"cannot load the chat encoder {file}: {error!r}") from None

    def render(messages: list[Json], tools: list[Json], options: Json) -> str:
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = to_json(call["function"]["arguments"])
        if tools:  # the encoder reads them from a system message
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages[0]["tools"] = tools
        return encode(messages, thinking_mode="thinking" if options.get("thinking") else "chat")

    return render


def _deepseek_turns(messages: list[Json], tools: list[Json], options: Json) -> str:
    if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
        advice = "this model needs its own encoder for tools: start the server with --trust-remote-code"
        raise refusal("tools" if tools else "messages", advice)
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    parts = [_BEGIN]
    for index, message in enumerate(messages):
        thinks = options.get("thinking") and index >= last_user
        if message["role"] == "user":
            parts += [_USER, message["content"], _ASSISTANT, THINK if thinks else END_THINK]
        elif message["role"] == "assistant":
            parts += [message.get("reasoning_content", "") + END_THINK if thinks else "", message["content"], _END]
        else:
            parts.append(message["content"])
    return "".join(parts)
