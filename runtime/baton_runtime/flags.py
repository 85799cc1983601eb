"""Settings from flags, `BATON_*` variables and a file, and back again for a child process."""

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from baton_runtime import command_line, config_file
from baton_runtime.command_line import flag, is_list
from baton_runtime.errors import STARTUP_EXIT_CODE, StartupError
from baton_runtime.settings.base import KEEPS_COMMAS

# A file that takes start-up errors in place of standard error, so that a launcher can show one for all its children.
ERROR_FILE_VARIABLE = "_BATON_ERROR_FILE"

S = TypeVar("S", bound=BaseModel)


def variable(name: str) -> str:
    return "BATON_" + name.upper()


def _is_secret(field: FieldInfo) -> bool:
    return not field.repr


def _items(given: str | list[str], field: FieldInfo) -> list[str]:
    """Commas part a list's items, unless they are keys or names. A variable has one of those on each line."""
    if _is_secret(field) or KEEPS_COMMAS in field.metadata:
        return list(filter(None, given.splitlines())) if isinstance(given, str) else given
    joined = given if isinstance(given, str) else ",".join(given)
    return [item.strip() for item in joined.split(",") if item.strip()]


def _explain(error: ValidationError, fields: Mapping[str, FieldInfo], sources: Mapping[str, str]) -> str:
    """One line on the first fault, which names the flag or variable that it came from and shows no secret."""
    fault = error.errors()[0]
    reason = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:  # each setting is valid, but they do not go together
        return reason
    name = str(fault["loc"][0])
    if name not in sources:
        return f"set {variable(name)} or {flag(name)}"
    if _is_secret(fields[name]):
        return f"{sources[name]}: {reason}"
    return f"{sources[name]} {fault['input']!r}: {reason}"


def parse(kind: type[S], argv: Sequence[str] | None = None, prog: str | None = None) -> S:
    """A flag wins over its variable, and that over the file of `--config`. An empty variable is unset."""
    fields, arguments = command_line.fields_of(kind), command_line.read(kind, argv, prog)
    saved = config_file.read(arguments[command_line.CONFIG], fields) if command_line.CONFIG in arguments else {}

    values: dict[str, Any] = {}
    sources = {}
    for name, field in fields.items():
        if name in arguments:
            value, sources[name] = arguments[name], flag(name)
        elif os.environ.get(variable(name)):
            value, sources[name] = os.environ[variable(name)], variable(name)
        elif name in saved:
            value, sources[name] = saved[name]
        else:
            continue
        values[name] = _items(value, field) if is_list(field) else value
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise StartupError(_explain(error, fields, sources)) from None


def to_argv(settings: BaseModel) -> list[str]:
    """The flags that give these settings, without the secrets: anyone can read a command line."""
    argv = []
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if _is_secret(field) or value == field.default:
            continue
        if isinstance(value, bool):
            argv.append(flag(name) if value else flag(f"no_{name}"))
        elif isinstance(value, list):
            argv += [f"{flag(name)}={item}" for item in value]
        elif isinstance(value, dict):
            argv.append(f"{flag(name)}={json.dumps(value)}")
        else:
            argv.append(f"{flag(name)}={value}")
    return argv


def to_env(settings: BaseModel) -> dict[str, str]:
    """The environment that goes with `to_argv`: ours, with the secrets and with no variable that would disagree."""
    env = dict(os.environ)
    for name, field in type(settings).model_fields.items():
        env.pop(variable(name), None)
        if _is_secret(field) and (value := getattr(settings, name)):
            env[variable(name)] = "\n".join(value) if is_list(field) else value
    return env


def run_main(main: Callable[[], object]) -> None:
    """Run a program. A `StartupError` becomes one line and its exit code, and Ctrl-C prints no traceback."""
    try:
        main()
    except StartupError as error:
        line = " ".join(str(error).split())
        if path := os.environ.get(ERROR_FILE_VARIABLE):
            with open(path, "a", encoding="utf-8", errors="replace") as errors:
                print(line, file=errors)
        else:
            print(f"baton: error: {line}", file=sys.stderr)
        sys.exit(STARTUP_EXIT_CODE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
