"""Baton as real processes on free loopback ports, for tests and benchmarks.

with Cluster() as cluster:
    router = cluster.serve("--model", folder)  # ready when this returns
    router.post("/v1/completions", prompt=[1, 2, 3], max_tokens=4).json()

with Cluster() as cluster:  # or part by part: these return at once, so that the parts load side by side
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
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton_runtime import lifetime

HOST = "127.0.0.1"
PATIENCE_SECONDS = 180  # only a failing test waits this long


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return value


def alive(process):
    """For a `psutil.Process`. A zombie has ended."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Endpoint:
    """An HTTP client for a router or a worker."""

    def __init__(self, port, key=None):
        self.port, self.address, self.url = port, f"{HOST}:{port}", lifetime.http_url(HOST, port)
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=PATIENCE_SECONDS, trust_env=False, verify=False
        )

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def info(self):
        return self.http.get("/cluster_info").raise_for_status().json()

    def workers(self, role=None):
        """A router's ready workers."""
        return [worker for worker in self.info()["workers"] if worker["ready"] and role in (None, worker["role"])]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def check_running(self):
        """Raise if there is no point in waiting."""

    def wait_ready(self, workers=0):
        """Wait until it is healthy and, if it is a router, has at least so many ready workers."""

        def ready():
            self.check_running()
            return self.healthy() and (not workers or len(self.workers()) >= workers)

        wait_until(ready, f"{self.url} to be ready")
        return self

    def wait_idle(self, seconds=PATIENCE_SECONDS):
        """Wait until a router's workers run nothing, and no page or lease is held. Returns /cluster_info."""

        def idle():
            info = self.info()
            work = [worker["running"] + worker["waiting"] for worker in info["workers"]]
            held = [cache["pages_in_use"] + cache["leases"] for cache in info["caches"]]
            return held and not any(work + held) and info

        return wait_until(idle, "the work to end and the pages to come back", seconds)


class Part(Endpoint):
    """A process. What it prints goes to a file."""

    def __init__(self, command, port, key, log_path, env, peers):
        super().__init__(port, key)
        self.command, self.log_path, self.env, self.peers = command, log_path, env, peers
        self.start()

    def start(self):
        """Start it, or start it again on the same port after it has ended."""
        with self.log_path.open("ab") as output:
            self.process = lifetime.start(self.command, env=self.env, stdout=output, stderr=subprocess.STDOUT)
        self.pid = self.process.pid

    def log(self):
        return self.log_path.read_text(errors="replace")

    def check_running(self):
        """Raise if it has ended, or if another part has crashed: there is then no point in waiting."""
        for part in self.peers:
            if (code := part.process.poll()) == 1 or (code is not None and part is self):
                raise RuntimeError(f"{part.command} ended with code {code}:\n{part.log()[-4000:]}")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True) if self.process.poll() is None else []

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def stop(self, number=signal.SIGKILL):
        """Send a signal, and return the exit code once it and its descendants have ended."""
        descendants = self.descendants()
        self.process.send_signal(number)
        code = self.wait()
        wait_until(lambda: not any(map(alive, descendants)), f"the children of {self.command} to end")
        return code


class Cluster(ExitStack):
    """Starts parts that share a secret, and kills them on exit. Use it from a thread that outlives the parts."""

    def __init__(self, env=None):
        super().__init__()
        self.secret = secrets.token_hex(16)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
        self.env = inherited | {"BATON_CLUSTER_SECRET": self.secret} | (env or {})
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        self.parts = []

    def __exit__(self, kind, error, traceback):
        if isinstance(error, Exception):
            print(self.logs(), file=sys.stderr)
        return super().__exit__(kind, error, traceback)

    def logs(self, lines=40):
        return "\n".join(
            line for part in self.parts for line in (f"--- {part.command[2:4]}", *part.log().splitlines()[-lines:])
        )

    def free_port(self):
        """A port that stays ours until exit."""
        return self.enter_context(lifetime.reserve(HOST))

    def start(self, module, *arguments, key=None, port=None, env=None):
        """`python -m module arguments --port PORT`. `key` is what the part's client sends."""
        port = port or self.free_port()
        command = [sys.executable, "-m", module, *map(str, arguments), "--port", str(port)]
        part = Part(command, port, key, self.folder / f"{len(self.parts)}.log", self.env | (env or {}), self.parts)
        self.parts.append(part)
        self.callback(part.http.close)
        self.callback(part.stop)
        return part

    def serve(self, *flags, api_key=None, wait=True, **options):
        flags += ("--api-key", api_key) if api_key else ()
        part = self.start("baton_server", "serve", *flags, key=api_key, **options)
        if wait:
            wait_until(lambda: part.check_running() or "Baton serves" in part.log(), "baton serve to be ready")
        return part

    def router(self, *flags, workers=(), api_key=None, **options):
        flags += ("--api-key", api_key) if api_key else ()
        named = [f"--worker={worker.url}" for worker in workers]
        return self.start("baton_server", "router", *flags, *named, key=api_key, **options)

    def cache(self, *flags, **options):
        return self.start("baton_server", "cache", *flags, **options)

    def worker(self, role, *flags, cache=None, router=None, **options):
        flags += ("--cache", cache.address) if cache else ()
        flags += ("--router", router.url) if router else ()
        return self.start("baton_server", "worker", "--role", role, *flags, key=self.secret, **options)
