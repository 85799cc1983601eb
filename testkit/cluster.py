"""Baton as real processes on free loopback ports, for tests and benchmarks.

with Cluster() as cluster:
    router = cluster.serve("--model", folder)  # ready when this returns
    router.post("/v1/completions", prompt=[1, 2, 3], max_tokens=4).json()

with Cluster() as cluster:  # or process by process: these return at once, so that the processes load in parallel
    cache, router = cluster.cache(), cluster.router()
    workers = [cluster.worker(role, "--model", folder, cache=cache, router=router) for role in ("prefill", "decode")]
    router.wait_ready(workers=2)
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton_runtime import network, processes
from baton_runtime.flags import VLLM_VARIABLES

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 180  # only a failing test waits this long
# On a busy machine, restarting a worker can take longer than a router waits for one by default, and a process can
# stall for longer than a lease lasts.
LONG_TIMEOUTS = {"BATON_RETRY_SECONDS": str(TIMEOUT_SECONDS - 10), "BATON_LEASE_SECONDS": "40"}
SHUT_DOWN_SECONDS = 15
SECRET_VARIABLE = "BATON_CLUSTER_SECRET"
NIXL_BY_TCP = {"UCX_TLS": "tcp,cuda_copy"}  # as between two hosts without RDMA

T = TypeVar("T")
Json = dict[str, Any]


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = TIMEOUT_SECONDS) -> T:
    """Poll `condition()` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def alive(process: psutil.Process) -> bool:
    """Whether the process is running. A zombie counts as ended."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Service:
    """An HTTP client for a router or a worker."""

    def __init__(self, port: int, key: str | None = None) -> None:
        self.port, self.address, self.url = port, f"{HOST}:{port}", network.http_url(HOST, port)
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=TIMEOUT_SECONDS, trust_env=False, verify=False
        )

    def post(self, path: str, **body: Any) -> httpx.Response:
        return self.http.post(path, json=body)

    def healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def info(self) -> Json:
        return self.http.get("/cluster_info").raise_for_status().json()

    def workers(self, role: str | None = None) -> list[Json]:
        """A router's ready workers."""
        return [worker for worker in self.info()["workers"] if worker["ready"] and role in (None, worker["role"])]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def check_running(self) -> None:
        """Raise if the service can never become ready. Only a subclass that owns the process can tell."""

    def wait_ready(self, workers: int = 0, seconds: float = TIMEOUT_SECONDS) -> Self:
        """Wait until the service is healthy and, if it is a router, has at least `workers` ready workers."""

        def ready() -> bool:
            self.check_running()
            return self.healthy() and (not workers or len(self.workers()) >= workers)

        wait_until(ready, f"{self.url} to be ready", seconds)
        return self

    def wait_idle(self, seconds: float = TIMEOUT_SECONDS) -> Json:
        """Wait until a router's workers have no requests and every page and lease is released. Return /cluster_info."""

        def idle() -> Json | None:
            info = self.info()
            work = [worker["running"] + worker["waiting"] for worker in info["workers"]]
            in_use = [cache["pages_in_use"] + cache["leases"] for cache in info["caches"]]
            return info if in_use and not any(work + in_use) else None

        return wait_until(idle, "the requests to finish and the pages to be released", seconds)


class Process(Service):
    """A service that runs as a child process, with its output appended to a log file."""

    def __init__(
        self,
        command: list[str],
        port: int,
        key: str | None,
        log_path: Path,
        env: dict[str, str],
        peers: list["Process"],
    ) -> None:
        super().__init__(port, key)
        self.command, self.log_path, self.env, self.peers = command, log_path, env, peers
        self._log_start = log_path.stat().st_size if log_path.exists() else 0
        self.start()

    def start(self) -> None:
        """Start it, or start it again on the same port after it has ended."""
        self.started = time.monotonic()
        with self.log_path.open("ab") as output:
            self.process = processes.start(self.command, env=self.env, stdout=output, stderr=subprocess.STDOUT)
        self.pid = self.process.pid

    def log(self) -> str:
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def check_running(self) -> None:
        """Raise if this process has exited or another in the cluster has crashed, so that waiting stops early."""
        for peer in self.peers:
            code = peer.process.poll()
            if code == 1 or (code is not None and peer is self):
                raise RuntimeError(f"{peer.command} ended with code {code}:\n{peer.log()[-4000:]}")

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.pid).children(recursive=True) if self.process.poll() is None else []

    def wait(self) -> int:
        return self.process.wait(TIMEOUT_SECONDS)

    def stop(self, number: int = signal.SIGKILL) -> int:
        """Send a signal, and return the exit code once it and its descendants have ended."""
        descendants = self.descendants()
        self.process.send_signal(number)
        code = self.wait()
        wait_until(lambda: not any(map(alive, descendants)), f"the children of {self.command} to end")
        return code

    def shut_down(self) -> None:
        """Send SIGINT, then kill what is left. Another server's children may outlive it and keep using the GPU."""
        descendants = self.descendants()
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(SHUT_DOWN_SECONDS)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.stop()
        wait_until(lambda: not any(map(alive, descendants)), f"the children of {self.command} to end")


class Cluster(ExitStack):
    """Starts processes that share a cluster secret, and kills them on exit.

    Use it from a thread that outlives the processes, because they die with the thread that started them. Each process
    logs to its own temporary file, unless `log` names one file for all of them.
    """

    def __init__(self, env: Mapping[str, str] | None = None, log: Path | None = None) -> None:
        super().__init__()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("BATON_", *VLLM_VARIABLES.values()))
        }
        self.env = inherited | LONG_TIMEOUTS | {SECRET_VARIABLE: secrets.token_hex(16)} | dict(env or {})
        self.secret = self.env[SECRET_VARIABLE]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        self.processes: list[Process] = []
        self._log = log

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        if isinstance(error, Exception):
            print(self.logs(), file=sys.stderr)
        return super().__exit__(kind, error, traceback)

    def logs(self, lines: int = 40) -> str:
        shown = []
        for process in self.processes:
            shown += [f"--- {process.command[2:4]}", *process.log().splitlines()[-lines:]]
        return "\n".join(shown)

    def free_port(self) -> int:
        """Reserve a port until the cluster exits."""
        return self.enter_context(network.reserve(HOST))

    def _add(self, command: list[str], port: int, key: str | None, env: Mapping[str, str] | None = None) -> Process:
        log_path = self._log or self.folder / f"{len(self.processes)}.log"
        process = Process(command, port, key, log_path, self.env | dict(env or {}), self.processes)
        self.processes.append(process)
        self.callback(process.http.close)
        return process

    def launch(self, command: Sequence[str], port: int = 0, key: str | None = None) -> Process:
        """Start any command. `port` is the port that it listens on, if it has one."""
        process = self._add(list(command), port, key)
        self.callback(process.shut_down)
        return process

    def start(
        self,
        module: str,
        *arguments: object,
        key: str | None = None,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Process:
        """Start `python -m module arguments --port PORT`. `key` is the bearer token that its HTTP client sends."""
        port = port or self.free_port()
        process = self._add([sys.executable, "-m", module, *map(str, arguments), "--port", str(port)], port, key, env)
        self.callback(process.stop)
        return process

    def serve(
        self,
        *flags: object,
        api_key: str | None = None,
        wait: bool = True,
        module: str = "baton_server",
        **options: Any,
    ) -> Process:
        flags += ("--api-key", api_key) if api_key else ()
        process = self.start(module, "serve", *flags, key=api_key, **options)

        def announced() -> bool:
            process.check_running()
            return "Baton serves" in process.log()

        if wait:
            wait_until(announced, "baton serve to be ready")
        return process

    def router(
        self, *flags: object, workers: Sequence[Service] = (), api_key: str | None = None, **options: Any
    ) -> Process:
        flags += ("--api-key", api_key) if api_key else ()
        named = [f"--worker={worker.url}" for worker in workers]
        return self.start("baton_server", "router", *flags, *named, key=api_key, **options)

    def cache(self, *flags: object, **options: Any) -> Process:
        return self.start("baton_server", "cache", *flags, **options)

    def worker(
        self, role: str, *flags: object, cache: Service | None = None, router: Service | None = None, **options: Any
    ) -> Process:
        flags += ("--cache", cache.address) if cache else ()
        flags += ("--router", router.url) if router else ()
        return self.start("baton_server", "worker", "--role", role, *flags, key=self.secret, **options)
