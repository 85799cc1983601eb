"""What the parts share: a report that is saved as it grows, and servers that end with the benchmark."""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from baton_runtime import flags, lifetime
from baton_server.tools.bench.client import Client, ClientSettings, connect
from baton_server.tools.bench.load import Trace

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"
SECRET = secrets.token_hex()
START_SECONDS = 600
STOP_SECONDS = 10
POLL_SECONDS = 0.05
LOG_LINES_SHOWN = 15

Figures = dict[str, Any]


class Report:
    """Each part's figures under its name. A part that fails has an `error` there, and the others go on."""

    def __init__(self, path: Path, headlines: dict[str, Callable[[Figures], float]], wanted: Sequence[str]) -> None:
        self.path, self.headlines, self.wanted = path, headlines, wanted
        self.details: Figures = {}
        self.log = path.with_suffix(".log")  # the output of every process that is started
        self.log.write_bytes(b"")
        self.save()

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc(limit=-3)
            print(*self.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:], sep="\n", file=sys.stderr)
            self.add(name, {"error": repr(error)})

    async def measure(self, name: str, part: Callable[[], Awaitable[Figures]], seconds: float | None = None) -> None:
        if name in self.wanted:
            with self.guard(name):
                start = time.perf_counter()
                figures = await asyncio.wait_for(part(), seconds)
                self.add(name, figures | {"part_seconds": time.perf_counter() - start})

    def add(self, name: str, figures: Figures) -> None:
        self.details[name] = figures
        print(name, json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3)), flush=True)
        self.save()

    def summary(self) -> Figures:
        summary: Figures = dict.fromkeys(self.headlines)
        for key, compute in self.headlines.items():
            with suppress(KeyError):  # its part has not run, or has failed
                summary[key] = compute(self.details)
        return summary

    def save(self) -> None:
        self.path.write_text(json.dumps(self.summary() | {"details": self.details}, indent=2) + "\n")


def answered(traces: Sequence[Trace], tokens: int) -> Sequence[Trace]:
    """A figure means nothing unless every request was answered in full."""
    if bad := [trace for trace in traces if trace.error or trace.output_tokens != tokens]:
        reason = bad[0].error or f"{bad[0].output_tokens} tokens, not {tokens}"
        raise RuntimeError(f"{len(bad)} of {len(traces)} requests failed: {reason}")
    return traces


@contextmanager
def running(log: Path, module: str, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        env = os.environ | {flags.variable("cluster_secret"): SECRET}
        process = lifetime.start(command, cwd=ROOT, env=env, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


async def figures_from(log: Path, module: str, *arguments: object) -> Figures:
    """Run a program that takes `--json FILE`. In a process of its own, it gives all of its memory back."""
    path = log.with_suffix(".part.json")
    try:
        with running(log, module, *arguments, "--json", path) as process:
            while process.poll() is None:
                await asyncio.sleep(POLL_SECONDS)
        if process.returncode:
            raise RuntimeError(f"{module} exited with {process.returncode}")
        return dict(json.loads(path.read_text()))
    finally:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Server:
    client: Client
    pid: int
    ready_seconds: float

    async def cluster_info(self) -> Figures:
        async with self.client.session.get(f"{self.client.url}/cluster_info", raise_for_status=True) as response:
            return dict(await response.json())


async def _until_healthy(url: str, process: subprocess.Popen[bytes]) -> None:
    async with asyncio.timeout(START_SECONDS), aiohttp.ClientSession() as session:
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                async with session.get(f"{url}/health", raise_for_status=True):
                    return
            await asyncio.sleep(POLL_SECONDS)
    raise RuntimeError(f"the server exited with {process.returncode} before it was ready")


@asynccontextmanager
async def listening(log: Path, module: str, *arguments: object) -> AsyncIterator[tuple[str, int]]:
    """The URL and process id of a program that takes `--port` and answers `/health`."""
    with lifetime.reserve(HOST) as port:
        url = lifetime.http_url(HOST, port)
        with running(log, module, *arguments, "--port", port) as process:
            await _until_healthy(url, process)
            yield url, process.pid


@asynccontextmanager
async def baton(log: Path, *arguments: object) -> AsyncIterator[Server]:
    """`baton serve` or `baton router`, with a client of it."""
    start = time.perf_counter()
    async with listening(log, "baton_server", *arguments) as (url, pid):
        ready_seconds = time.perf_counter() - start
        async with connect(ClientSettings(url=url)) as client:
            yield Server(client, pid, ready_seconds)
