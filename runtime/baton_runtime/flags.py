"""Settings from flags and `BATON_*` variables, and back again for a child process."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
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


def parse(kind: type[S], argv: Sequence[str] | None = None, prog: str | None = None) -> S:
    """A flag wins over its variable, and an empty variable is unset. A list is repeated or has commas."""
    epilog = "Each --some-flag is also read from the variable BATON_SOME_FLAG."
    parser = Parser(prog=prog, description=kind.__doc__, epilog=epilog, allow_abbrev=False)
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    for name, field in fields.items():
        parser.add_argument(flag(name), **_argument(field))
    given = vars(parser.parse_args(argv))

    values = {}
    for name, field in fields.items():
        value = given[name] if given[name] is not None else os.environ.get(variable(name)) or None
        if value is not None and _is_list(field):
            joined = value if isinstance(value, str) else ",".join(value)
            value = [item.strip() for item in joined.split(",") if item.strip()]
        if value is not None:
            values[name] = value
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise StartupError(reason) from None
        name = str(first["loc"][0])
        if name not in values:
            raise StartupError(f"set {variable(name)} or {flag(name)}") from None
        source = variable(name) if given[name] is None else flag(name)
        shown = f" {first['input']!r}" if fields[name].repr else ""
        raise StartupError(f"{source}{shown}: {reason}") from None


def to_argv(settings: BaseModel) -> list[str]:
    """The flags that give these settings, without the secrets: anyone can read a command line."""
    argv = []
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if not field.repr or value == field.default:
            continue
        if isinstance(value, bool):
            argv.append(flag(name if value else f"no_{name}"))
        else:
            argv += [f"{flag(name)}={item}" for item in (value if isinstance(value, list) else [value])]
    return argv


def to_env(settings: BaseModel) -> dict[str, str]:
    """The environment that goes with `to_argv`: ours, with the secrets and with no variable that would disagree."""
    env = dict(os.environ)
    for name, field in type(settings).model_fields.items():
        env.pop(variable(name), None)
        if not field.repr and getattr(settings, name) is not None:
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
