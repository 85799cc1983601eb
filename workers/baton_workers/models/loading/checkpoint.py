"""A checkpoint's files: finding them, downloading them, and telling one checkpoint from another."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton_runtime.errors import StartupError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# Downloaded after the optional files, so that having these means having those.
REQUIRED_FILES = ["config.json", "tokenizer.json"]
OPTIONAL_FILES = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "encoding/*.py",
    INDEX_FILE,
]
SAMPLES = 2048
SAMPLE_BYTES = 4096


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether they exist or not."""
    if not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    names = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map")
    return [folder / name for name in sorted(set(map(str, names.values())))]


def fetch(model: str, weights: bool) -> Path:
    """The folder of `model`, which is a folder or a name on the Hugging Face Hub. A complete copy needs no network."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if not model or folder.exists() or model.startswith((".", "/", "~")):
        raise StartupError(f"the model '{model}' is not a folder")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with suppress(ValueError):  # a malformed name, which the download reports
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            folder = Path(config).parent
            needed = [folder / name for name in REQUIRED_FILES] + (weight_files(folder) if weights else [])
            if all(path.exists() for path in needed):
                return folder
    try:  # The hub locks each file, so workers that start together download it once.
        folder = Path(snapshot_download(model, allow_patterns=OPTIONAL_FILES))
        last = REQUIRED_FILES + [str(path.relative_to(folder)) for path in weight_files(folder) if weights]
        return Path(snapshot_download(model, allow_patterns=last))
    except StartupError:
        raise
    except Exception as error:  # the hub's own errors, its HTTP client's and the disk's share no other base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(f"the model '{model}' is not a folder, and downloading it failed: {reason}") from error


def identity(folder: Path) -> str:
    """A hash of the config, the tokenizer and evenly spaced samples of the weights. A copy elsewhere has the same."""
    digest = hashlib.sha256()
    for name in REQUIRED_FILES:
        if (folder / name).exists():
            digest.update((folder / name).read_bytes())
    files = [path for path in weight_files(folder) if path.exists()]
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size * len(files) // SAMPLES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]
