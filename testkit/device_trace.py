"""Records when each rank's device works, by a clock that all processes share. It knows nothing of the GPU lock.

The traced work is every layer, every run of the sampler, and every replay of a CUDA graph, during start-up too.
"""

import importlib
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from baton_workers.models.decoder import DecoderLayer
from baton_workers.runner.runner import ModelRunner

TRACED = {
    "layer": (DecoderLayer, "__call__"),
    "sampler": (ModelRunner, "_run_sampler"),
    "graph": (torch.cuda.CUDAGraph, "replay"),
}
SITE_CUSTOMIZE = """import sys
if "baton_workers.rank" in sys.orig_argv:
    from testkit import device_trace
    device_trace.install({folder!r})
"""

Timestamp = Callable[[], int]  # waits for the device if it must, and returns nanoseconds


class Interval(NamedTuple):
    start: int
    end: int
    role: str
    pid: int
    kind: str


def environment(folder: Path) -> dict[str, str]:
    """The variables with which the ranks of any worker write their traces to `folder`."""
    (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE.format(folder=str(folder)))
    paths = [str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def read(folder: Path) -> list[Interval]:
    lines = [line for path in folder.glob("*.trace") for line in path.read_text().splitlines()]
    return sorted(Interval(*json.loads(line)) for line in lines)


def cpu_timestamp() -> Timestamp:
    now = time.monotonic_ns()
    return lambda: now


def install(folder: str) -> None:
    launched: queue.SimpleQueue[tuple[Timestamp, Timestamp, str]] = queue.SimpleQueue()
    role = next((word.removeprefix("--role=") for word in sys.orig_argv if word.startswith("--role=")), "both")

    def traced(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            on_gpu = torch.cuda.is_initialized()
            if on_gpu and torch.cuda.is_current_stream_capturing():
                return function(*arguments, **options)
            timestamp = importlib.import_module("testkit.gpu_clock").timestamp if on_gpu else cpu_timestamp
            start, result = timestamp(), function(*arguments, **options)
            launched.put((start, timestamp(), kind))
            return result

        return call

    def write() -> None:
        with Path(folder, f"{os.getpid()}.trace").open("w", buffering=1) as file:
            while True:
                start, end, kind = launched.get()
                file.write(json.dumps(Interval(start(), end(), role, os.getpid(), kind)) + "\n")

    for kind, (owner, method) in TRACED.items():
        setattr(owner, method, traced(kind, getattr(owner, method)))
    threading.Thread(target=write, daemon=True).start()
