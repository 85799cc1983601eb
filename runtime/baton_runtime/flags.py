"""Settings from flags and `BATON_*` variables, and back again for a child process."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from baton_runtime.errors import STARTUP_EXIT_CODE, StartupError

# A file that takes start-up errors in place of standard error, so that a launcher can show one for all its children.
ERROR_FILE_VARIABLE = "_BATON_ERROR_FILE"

S = TypeVar("S", bound=BaseModel)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "BATON_" + name.upper()


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


def _is_secret(field: FieldInfo) -> bool:
    return not field.repr


def _argument(field: FieldInfo) -> dict[str, Any]:
    text = field.description or ""
    if field.default and isinstance(field.default, str | int | float):
        text += f" (default: {field.default})"
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    if field.annotation is bool:
        options["action"] = argparse.BooleanOptionalAction
    elif _is_list(field):
        options["action"] = "append"
    elif get_origin(field.annotation) is Literal:
        options["metavar"] = "|".join(map(str, get_args(field.annotation)))
    return options


def _split_commas(texts: str | list[str]) -> list[str]:
    joined = texts if isinstance(texts, str) else ",".join(texts)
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
    """A flag wins over its variable, and an empty variable is unset. A list is repeated or has commas."""
    epilog = "Each --some-flag is also read from the variable BATON_SOME_FLAG."
    parser = Parser(prog=prog, description=kind.__doc__, epilog=epilog, allow_abbrev=False)
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    for name, field in fields.items():
        parser.add_argument(flag(name), **_argument(field))
    arguments = vars(parser.parse_args(argv))

    values, sources = {}, {}
    for name, field in fields.items():
        if arguments[name] is not None:
            value, sources[name] = arguments[name], flag(name)
        elif os.environ.get(variable(name)):
            value, sources[name] = os.environ[variable(name)], variable(name)
        else:
            continue
        values[name] = _split_commas(value) if _is_list(field) else value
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
        else:
            argv.append(f"{flag(name)}={value}")
    return argv


def to_env(settings: BaseModel) -> dict[str, str]:
    """The environment that goes with `to_argv`: ours, with the secrets and with no variable that would disagree."""
    env = dict(os.environ)
    for name, field in type(settings).model_fields.items():
        env.pop(variable(name), None)
        if _is_secret(field) and getattr(settings, name) is not None:
            env[variable(name)] = getattr(settings, name)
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
