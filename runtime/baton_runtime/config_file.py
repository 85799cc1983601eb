"""The YAML file of `--config`, whose keys are flags."""

import json
from collections.abc import Collection
from pathlib import Path

import yaml
from yaml.constructor import SafeConstructor

from baton_runtime.command_line import suggestion
from baton_runtime.errors import StartupError

NULL_TAG = "tag:yaml.org,2002:null"

Given = str | list[str]


def read(path: str, names: Collection[str]) -> dict[str, tuple[Given, str]]:
    """Each setting as it would be typed, and where it stands. YAML's own types would read the name 3.10 as 3.1."""
    try:
        documents = yaml.compose_all(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
        pairs = [pair for document in documents for pair in _pairs(path, document)]
        return _settings(path, pairs, names)
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        mark = error.problem_mark or error.context_mark
        raise StartupError(f"{path}, line {mark.line + 1 if mark else 1}: this is not YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise StartupError(f"{path} is not plain text: save it as UTF-8") from None


def _pairs(path: str, document: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    if document.tag == NULL_TAG:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise StartupError(f"{path} must hold a flag on each line, such as `max-model-len: 32k`")
    return document.value


def _settings(
    path: str, pairs: list[tuple[yaml.Node, yaml.Node]], names: Collection[str]
) -> dict[str, tuple[Given, str]]:
    found, lines = {}, dict[str, int]()
    for key, value in pairs:
        line = key.start_mark.line + 1
        name = _text(key).removeprefix("--").replace("-", "_")
        source = f"{path}, line {line}: {_text(key)}"
        if name not in names:
            hint = suggestion(_text(key), (each.replace("_", "-") for each in names))
            raise StartupError(f"{source} is not a flag{hint}")
        if name in lines:
            raise StartupError(f"{source} is already on line {lines[name]}")
        lines[name] = line
        given = [_text(item) for item in value.value] if isinstance(value, yaml.SequenceNode) else _text(value)
        if given != "" and value.tag != NULL_TAG:
            found[name] = given, source
    return found


def _text(node: yaml.Node) -> str:
    """Some flags take JSON, which the file may write as YAML."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    return json.dumps(SafeConstructor().construct_document(node), default=str)
