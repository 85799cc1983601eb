"""Kill and freeze the processes of a real `baton serve` under load, and check every response, page and lease.

    python benchmarks/chaos.py [--requests 2000] [--kills 50] [--hangs 5] [--disconnects 200] [--json FILE]

The requests first run one at a time on a single worker without drafts, which gives the expected tokens and
log-probabilities. Then they run on the cluster without faults, and again in rounds. Each round has one fault, one
stress load and some clients that disconnect. The workers time-slice the CPU as they would a GPU, and every other kill
and freeze hits the worker that has the GPU lock.
"""

import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import Field
from tqdm import tqdm

if not __package__:  # when run as a script, the path has this folder and not the repository
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from baton_runtime import flags
from baton_runtime.settings.base import Settings
from baton_runtime.settings.engine import Speculation
from baton_workers.cache.client import CacheClient
from baton_workers.cache.messages import AcquireGpus, GetGpuLock
from benchmarks.chaos_loads import PAGES, Body, make_request, result_or_error, send, send_and_disconnect, stress_loads
from testkit.checkpoints import make_checkpoint
from testkit.client import abandoned
from testkit.cluster import SECRET_VARIABLE, Cluster, Json, Process, wait_until
from testkit.drafters import make_mtp_checkpoint
from testkit.dspark import make_dspark_checkpoint

CLIENTS = 16
# Requests must wait for a dead prefill worker to restart, but can fail over to the second decode worker.
PREFILL, DECODE = 1, 2
VICTIM_WEIGHTS = {
    "decode": 6,
    "prefill": 3,
    "cache": 1,
}  # how often each kind of process is picked, as relative weights
CHECKPOINT_MAKERS = {"mtp": make_mtp_checkpoint, "dspark": make_dspark_checkpoint}  # by the method of drafting
CACHE_FIGURES = "pages_in_use", "leases", "leases_expired", "bytes_pulled", "pulls_failed", "host_bytes_loaded"
STUCK_SECONDS = 10  # shorter than the default, so that a frozen rank is detected quickly
LEASE_SECONDS = 10  # the default, which `Cluster` would raise
SETTLE_SECONDS = 0.02  # for a rank to stop, and for its last message to reach the arbiter
MAX_LOCK_WAIT_SECONDS = STUCK_SECONDS / 2  # The lock must move on long before a frozen worker is restarted.
# The memory growth that is allowed after each stress load has run once. A heap grows a little whenever it meets a
# larger batch.
MAX_MEMORY_GROWTH = 1.1


class ChaosSettings(Settings):
    """Kill and freeze the processes of `baton serve` under load."""

    requests: int = Field(default=2000, ge=1, description="number of requests whose outputs are checked")
    kills: int = Field(default=50, ge=1, description="number of SIGKILLs to send")
    hangs: int = Field(default=5, ge=0, description="number of SIGSTOPs to send")
    disconnects: int = Field(default=200, ge=0, description="number of extra requests whose clients disconnect")
    kind: str = Field(default="v32", description="the tiny model to serve, such as v32 or v4")
    gpu_model: Path | None = Field(
        default=None, description="a checkpoint to serve on the GPU with --deterministic, in place of the tiny model"
    )
    seed: int = Field(default=0, description="random seed for the requests and the faults")
    kv_cache_dtype: str = Field(default="auto", description="passed to `baton serve`")
    speculative_config: Speculation = Field(
        default=None, description="passed to `baton serve`, to run with speculation"
    )
    target_itl_ms: float = Field(default=5, ge=0, description="passed to `baton serve`; 0 runs without time slicing")
    two_caches: bool = Field(default=False, description="give the decode workers a cache of their own")
    host_cache_gb: float = Field(default=0, ge=0, description="passed to `baton serve`, to run with the host tier")
    json_file: Path | None = Field(default=None, alias="json", description="where to write the figures")


@dataclass
class MemorySamples:
    """Samples of each process's resident memory in MiB, excluding shared pages."""

    samples: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    count: int = 0

    def sample(self, served: Process) -> None:
        self.count += 1
        for process in (psutil.Process(served.pid), *served.descendants()):
            with suppress(psutil.NoSuchProcess):
                name = next((word for word in process.cmdline() if word.startswith("baton_")), process.name())
                memory = process.memory_info()
                self.samples.setdefault((name, process.pid), []).append((memory.rss - memory.shared) / 2**20)

    def sizes(self, rounds: int) -> dict[str, tuple[int, int]]:
        """Return the peak over the first `rounds` and the final size, for each process that was never restarted."""
        return {
            f"{name} {pid}": (round(max(sizes[:rounds])), round(sizes[-1]))
            for (name, pid), sizes in self.samples.items()
            if len(sizes) == self.count
        }


def rank_of(worker: int) -> int:
    (rank,) = [child for child in psutil.Process(worker).children() if "baton_workers.rank" in child.cmdline()]
    return rank.pid


def raise_if_error(got: Any) -> Any:
    """Return the result of `result_or_error`, or raise it if it is an error."""
    if isinstance(got, Exception):
        raise got
    return got


class ChaosRun:
    def __init__(self, settings: ChaosSettings, router: Process, clients: ThreadPoolExecutor) -> None:
        self.settings, self.router, self.clients = settings, router, clients
        self.generator = random.Random(settings.seed)
        self.faults = [signal.SIGKILL] * settings.kills + [signal.SIGSTOP] * settings.hangs
        self.generator.shuffle(self.faults)
        bodies = [make_request(self.generator) for _ in range(settings.requests)]
        self.rounds = [bodies[index :: len(self.faults)] for index in range(len(self.faults))]
        self.loads = stress_loads(self.generator)
        self.expected: list[list[Any]] = []  # by round
        self.expected_load_results: dict[str, Any] = {}
        self.counts = Counter(dict.fromkeys(("requests", "wrong", "lost", "disconnects", "stress_loads"), 0))
        self.caches: dict[str, Json] = {}  # the last report of every cache process so far, by its id
        self.injected: Counter[signal.Signals] = Counter()
        self.longest_lock_wait = 0.0  # in seconds, after a fault of the worker that had the GPU lock

    def record_expected(self, reference: Process) -> None:
        rounds, round_over = tqdm(self.rounds, "one at a time"), threading.Event()
        self.expected = [[raise_if_error(send(reference, body)) for body in bodies] for bodies in rounds]
        round_over.set()
        for name in list(self.loads)[: len(self.rounds)]:
            self.expected_load_results[name] = raise_if_error(self.loads[name](reference, "reference", round_over))

    def wait_idle(self, memory: MemorySamples) -> None:
        """Wait until every page and lease is released, then sample memory.

        This runs after every round, because killing a cache process would hide the pages that it had leaked.
        """
        for cache in self.router.wait_ready(PREFILL + DECODE).wait_idle()["caches"]:
            self.caches[cache["id"]] = cache
        memory.sample(self.router)

    def inject_fault(self, signal_number: signal.Signals) -> None:
        self.injected[signal_number] += 1
        if self.settings.target_itl_ms and self.injected[signal_number] % 2:
            self.hit_lock_owner(signal_number)
            return
        (kind,) = self.generator.choices(list(VICTIM_WEIGHTS), list(VICTIM_WEIGHTS.values()))
        victims = self.router.info()["caches"] if kind == "cache" else self.router.workers(kind)
        pid = self.generator.choice(victims)["pid"]
        if kind != "cache" and self.generator.random() < 0.5:
            kind, pid = f"{kind} rank", rank_of(pid)
        os.kill(pid, signal_number)
        self.counts[f"{signal_number.name} {kind}"] += 1

    def hit_lock_owner(self, signal_number: signal.Signals) -> None:
        """Send the signal to a rank while it has the GPU lock, and time how long the next in the queue must wait."""
        address = self.generator.choice(self.router.info()["caches"])["address"]
        with closing(CacheClient(address, self.router.env[SECRET_VARIABLE], owner="chaos")) as arbiter:
            pid = wait_until(partial(self.freeze_lock_owner, arbiter), "a worker to take the GPU lock")
            os.kill(pid, signal_number)
            started = time.monotonic()
            arbiter.call(AcquireGpus(slice_seconds=0, overrun_seconds=0, pid=os.getpid(), is_starting=True))
            self.longest_lock_wait = max(self.longest_lock_wait, time.monotonic() - started)
        self.counts[f"{signal_number.name} rank with the GPU lock"] += 1

    def freeze_lock_owner(self, arbiter: CacheClient) -> int | None:
        """Return the pid of a rank that was frozen with the lock, or None if none was caught within a second."""
        deadline = time.monotonic() + 1
        # This request keeps the workers busy, in case the round's own have finished.
        with abandoned(self.router, prompt=[5] * 200, max_tokens=100, ignore_eos=True, cache_salt=str(deadline)):
            while time.monotonic() < deadline:
                if owner := arbiter.call(GetGpuLock()).pids[:1]:
                    os.kill(owner[0], signal.SIGSTOP)
                    time.sleep(SETTLE_SECONDS)
                    if arbiter.call(GetGpuLock()).pids[:1] == owner:
                        return owner[0]
                    os.kill(owner[0], signal.SIGCONT)
        return None

    def check(self, got: Any, expected: Any) -> None:
        if got != expected:
            self.counts["lost" if isinstance(got, Exception) else "wrong"] += 1
            tqdm.write(f"expected {expected!r:.2000}\n     got {got!r:.2000}", file=sys.stderr)

    @contextmanager
    def stress_load(self, name: str, salt: str) -> Iterator[None]:
        """Run a stress load concurrently with the block."""
        round_over = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(result_or_error, partial(self.loads[name], self.router, salt, round_over))
            try:
                yield
            finally:
                round_over.set()
        self.counts["stress_loads"] += 1
        self.check(future.result(), self.expected_load_results[name])

    def run_faulty_round(
        self, bodies: list[Body], baseline: list[Any], signal_number: signal.Signals, disconnects: int
    ) -> None:
        generator = self.generator
        # Pair each call with its expected result, which is None for a client that disconnects.
        calls = [(partial(send, self.router, body), expected) for body, expected in zip(bodies, baseline, strict=True)]
        for _ in range(disconnects):
            # Cubing makes most clients disconnect early.
            call = partial(send_and_disconnect, self.router, make_request(generator), generator.random() ** 3)
            calls.insert(generator.randint(0, len(calls)), (call, None))
        futures = {self.clients.submit(call): expected for call, expected in calls}
        fault_at = generator.randint(0, len(bodies) // 2)
        for count, future in enumerate(as_completed(futures)):
            if count == fault_at:
                self.inject_fault(signal_number)
            got, expected = future.result(), futures[future]
            self.counts["disconnects" if expected is None else "requests"] += 1
            self.check(got, expected)

    def run(self) -> dict[str, Any]:
        baseline_memory, faulty_memory = MemorySamples(), MemorySamples()
        names = list(self.loads)
        for index, bodies in enumerate(tqdm(self.rounds, "baseline")):
            salted = [body | {"cache_salt": "baseline"} for body in bodies]
            with self.stress_load(names[index], "baseline") if index < len(names) else nullcontext():
                results = self.clients.map(partial(send, self.router), salted)
                for got, expected in zip(results, self.expected[index], strict=True):
                    self.check(got, expected)
            self.wait_idle(baseline_memory)
        for index, signal_number in enumerate(tqdm(self.faults, "with faults")):
            # The disconnects are spread evenly over the rounds.
            disconnects = len(range(index, self.settings.disconnects, len(self.faults)))
            with self.stress_load(names[index % len(names)], salt=f"round {index}"):
                self.run_faulty_round(self.rounds[index], self.expected[index], signal_number, disconnects)
            self.wait_idle(faulty_memory)
        return dict(sorted(self.counts.items())) | {
            "longest_lock_wait_seconds": round(self.longest_lock_wait, 2),
            "requests_retried": self.router.metric("baton:retries_total"),
            "streams_resumed": self.router.metric("baton:resumes_total"),
            "prefills_skipped": self.router.metric("baton:prefill_skipped_total"),
            **{name: sum(cache[name] for cache in self.caches.values()) for name in CACHE_FIGURES},
            "memory_mib": {
                "baseline": baseline_memory.sizes(len(names)),
                "with_faults": faulty_memory.sizes(len(names)),
            },
        }


def main() -> None:
    settings = flags.parse(ChaosSettings, prog="benchmarks/chaos.py")
    drafts = settings.speculative_config
    make_model = CHECKPOINT_MAKERS.get(drafts.method if drafts else "", make_checkpoint)
    one_thread = {"OMP_NUM_THREADS": "1"}  # otherwise the workers' threads compete for the same cores
    with Cluster(env=one_thread) as cluster, ThreadPoolExecutor(CLIENTS) as clients:
        if settings.gpu_model:
            model = ("--model", settings.gpu_model, "--device", "cuda", "--deterministic", "--max-num-seqs", CLIENTS)
        else:
            model = ("--model", make_model(settings.kind, cluster.folder / "model"), "--device", "cpu")
        shared = (
            *model,
            *("--client-timeout", 300),  # one stream stays unread for a whole round, which can be slow
            *("--max-bodies-mb", 128),  # the router's heap does not shrink, so a high peak would hide a leak
            *("--num-pages", PAGES, "--kv-cache-dtype", settings.kv_cache_dtype),
        )
        router = cluster.serve(
            *shared,
            *("--prefill", PREFILL, "--decode", DECODE, "--retry-seconds", 150, "--stuck-seconds", STUCK_SECONDS),
            *(("--speculative-config", drafts) if drafts else ()),
            *(("--target-itl-ms", settings.target_itl_ms) if settings.target_itl_ms else ()),
            *("--host-cache-gb", settings.host_cache_gb, "--lease-seconds", LEASE_SECONDS),
            module="testkit.two_caches" if settings.two_caches else "baton_server",
        )
        run, reference = ChaosRun(settings, router, clients), cluster.serve(*shared, "--colocated", 1)
        run.record_expected(reference)
        reference.shut_down()
        figures = run.run()
    print(json.dumps(figures))
    if settings.json_file:
        settings.json_file.write_text(json.dumps(figures))
    growth = max(last / first for sizes in figures["memory_mib"].values() for first, last in sizes.values())
    if figures["wrong"] or figures["lost"] or growth > MAX_MEMORY_GROWTH:
        sys.exit("failed: a response was wrong or lost, or a process's memory grew")
    if figures["longest_lock_wait_seconds"] > MAX_LOCK_WAIT_SECONDS:
        sys.exit("failed: a dead or frozen worker kept the GPU lock")


if __name__ == "__main__":
    flags.run_main(main)
