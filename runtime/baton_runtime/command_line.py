"""The words of a command line, as vLLM's users type them, and the help that lists them."""

import argparse
import difflib
import inspect
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from baton_runtime.errors import StartupError
from baton_runtime.settings import base

CONFIG = "config"
SHORT_FLAGS = {"tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}
EPILOG = "Each --some-flag is also read from the variable BATON_SOME_FLAG."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fields_of(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


def suggestion(unknown: str, known: Iterable[str]) -> str:
    """The end of a sentence that refuses `unknown`. Empty if nothing is near it."""
    nearest = difflib.get_close_matches(unknown, list(known), n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def read(kind: type[BaseModel], argv: Sequence[str] | None, prog: str | None) -> dict[str, Any]:
    """What was given, by the field's name, and the file of settings under `CONFIG`."""
    parser = _parser(kind, prog)
    words = _join_dotted([_with_dashes(word) for word in (sys.argv[1:] if argv is None else argv)])
    known, others = parser.parse_known_args(words)
    given = {name: value for name, value in vars(known).items() if value is not None}
    for word in others:
        if word.startswith("-"):
            name = word.partition("=")[0]  # its value may be a secret
            hint = suggestion(name, map(flag, vars(known)))
            raise StartupError(f"{name} is not a flag of {parser.prog}{hint or ': see its --help'}")
    if others:
        positional = getattr(kind, "positional", None)
        if not positional or positional in given or len(others) > 1:
            raise StartupError(f"{others[-1]!r} belongs to no flag")
        given[positional] = others[0]
    return given


def _with_dashes(word: str) -> str:
    """`--max_model_len` is `--max-model-len`."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word.removeprefix(name)


def _join_dotted(words: list[str]) -> list[str]:
    """`--some-flag.a 1 --some-flag.b x` is `--some-flag '{"a": 1, "b": "x"}'`."""
    plain, rest = [], iter(words)
    objects: dict[str, dict[str, Any]] = {}
    for word in rest:
        path, equals, text = word.partition("=")
        name, _, key = path.partition(".")
        if not (word.startswith("--") and key):
            plain.append(word)
            continue
        value: Any = text if equals else next(rest, "--")
        if value.startswith("--"):
            raise StartupError(f"{path} needs a value")
        with suppress(ValueError):
            value = json.loads(value)
        objects.setdefault(name, {})[key] = value
    if twice := objects.keys() & {word.partition("=")[0] for word in plain}:
        raise StartupError(f"give {twice.pop()} as JSON or key by key, not both")
    return plain + [f"{name}={json.dumps(keys)}" for name, keys in objects.items()]


def _parser(kind: type[BaseModel], prog: str | None) -> Parser:
    positional = getattr(kind, "positional", None)
    parser = Parser(
        prog=prog,
        usage=f"%(prog)s [{positional.upper()}] [flags]" if positional else "%(prog)s [flags]",
        description=inspect.cleandoc(kind.__doc__ or ""),
        epilog=EPILOG,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(flag(CONFIG), metavar="FILE", help="YAML with these flags as keys. Flags and variables win")
    groups: dict[str, Any] = {"": parser}
    for attribute, field in kind.model_fields.items():
        name, topic = field.alias or attribute, _topic(kind, attribute)
        if topic not in groups:
            groups[topic] = parser.add_argument_group(topic)
        short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
        groups[topic].add_argument(flag(name), *short, **_argument(name, field))
    return parser


def _topic(kind: type[BaseModel], attribute: str) -> str:
    """Each module of settings is a topic, and its docstring the heading. A command's own flags have none."""
    definer = next(each for each in reversed(kind.__mro__) if attribute in inspect.get_annotations(each))
    if definer.__module__ in (kind.__module__, base.__name__):
        return ""
    return (sys.modules[definer.__module__].__doc__ or "").partition("\n")[0].removesuffix(".")


def _argument(name: str, field: FieldInfo) -> dict[str, Any]:
    text = field.description or ""
    if field.default and isinstance(field.default, str | int | float):
        text += f" (default: {field.default})"
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    if field.annotation is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is Literal:
        return options | {"metavar": "|".join(map(str, get_args(field.annotation)))}
    if is_list(field):
        options |= {"action": "extend", "nargs": "+"}
    return options | {"metavar": name.rpartition("_")[2].upper()}
