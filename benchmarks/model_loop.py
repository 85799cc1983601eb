"""A worker's engine against an H100's rooflines: its scheduler and runner over a real cache, without HTTP.

    python -m benchmarks.model_loop [--json FILE] [--profile]

Weights are random. The default model is a slice of DeepSeek-V3.2 at its true width, which has 27 GB of them.
"""

import argparse
import contextlib
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from baton_runtime.errors import StartupError
from baton_runtime.settings import WorkerSettings
from baton_workers.engine.holds import Holds
from baton_workers.engine.inbox import Inbox
from baton_workers.engine.interface import Job, SamplingParams
from baton_workers.engine.loop import EngineLoop
from baton_workers.engine.messages import Abort, Submit, Update
from baton_workers.engine.scheduler import Scheduler
from baton_workers.parallel.groups import Groups
from baton_workers.runner import startup
from baton_workers.text.model_text import LazyGrammars
from benchmarks.roofline import chosen_experts, decode_floor_us, prefill_floor_us
from testkit.cluster import Cluster
from testkit.configs import slice_config

DECODE_STEPS = 48
SETTLING_STEPS = 4
PREFILL_RUNS = 3
PROFILE_LINES = 24

Figures = dict[str, Any]


class BareEngine:
    """What rank 0 of a worker runs, with this object in the front end's place."""

    def __init__(self, settings: WorkerSettings) -> None:
        folder = Path(settings.model)
        startup.use_device(settings, 0)
        self.rank = rank = startup.build(settings, folder, Groups(), owner="benchmark", on_lost=lambda: None)
        holds, sizes = Holds(rank.cache, rank.geometry.pools), rank.sizes
        scheduler = Scheduler(holds, sizes.tokens, sizes.sequences, rank.runner.width)
        self._inbox = Inbox(scheduler, rank.cache, LazyGrammars(folder, sizes.vocabulary).start)
        self._loop = EngineLoop(self._inbox, scheduler, rank.runner, self._receive)
        self._numbers, self._random = itertools.count(), np.random.default_rng(0)
        self._answered: set[int] = set()
        gc.freeze()  # as a rank does

    def prefill(self, tokens: int, profile: bool = False) -> Figures:
        def run() -> None:
            self._start([self._prompt(tokens)], max_tokens=1)

        seconds = statistics.median([_seconds(run) for _ in range(1 + PREFILL_RUNS)][1:])
        if profile:
            _print_profile(f"prefill of {tokens}", run)
        return {
            "prefill_roofline": prefill_floor_us(self.rank.family, self.rank.placement, tokens) / 1e6 / seconds,
            "prefill_ms": seconds * 1e3,
            "prefill_tokens_per_second": tokens / seconds,
        }

    def decode(self, batch: int, context: int, profile: bool = False) -> Figures:
        """Every sequence has a prompt of its own. They are computed first, so that all the answers start together."""
        prompts = [self._prompt(context) for _ in range(batch)]
        self._start(prompts, max_tokens=1)
        numbers = self._start(prompts, max_tokens=self.rank.sizes.context - context)
        self._turn(SETTLING_STEPS)
        seconds = statistics.median(_seconds(self._loop.turn) for _ in range(DECODE_STEPS))
        if profile:
            _print_profile(f"decode of {batch}", lambda: self._turn(1))
        used = self._experts_used()
        for number in numbers:
            self._inbox.receive(Abort(number))
        self._turn(2)
        floor = decode_floor_us(self.rank.family, self.rank.placement, batch, context, used)
        return {
            "decode_roofline": floor / 1e6 / seconds,
            "decode_ms": seconds * 1e3,
            "decode_tokens_per_second": batch / seconds,
            "decode_experts_used": used,
        }

    def _experts_used(self) -> float:
        """By a layer, on average. A graph's replay calls no Python, so these steps run without."""
        with chosen_experts(self.rank.model) as chosen, mock.patch.object(self.rank.runner, "_model_graphs", None):
            self._turn(SETTLING_STEPS)
        return statistics.fmean([len(layer.unique()) for layer in chosen] or [0])

    def _prompt(self, tokens: int) -> np.ndarray:
        return self._random.integers(self.rank.sizes.vocabulary, size=tokens, dtype=np.int32)

    def _start(self, prompts: list[np.ndarray], max_tokens: int) -> list[int]:
        """Submit jobs that sample at temperature 1, and run until each has a token. Returns their numbers."""
        numbers = [next(self._numbers) for _ in prompts]
        jobs = [Job("", prompt, max_tokens, SamplingParams(seed=seed)) for seed, prompt in enumerate(prompts)]
        self._inbox.receive(Submit(numbers[0], jobs, log_id=""))
        while not self._answered.issuperset(numbers):
            self._loop.turn()
        return numbers

    def _turn(self, times: int) -> None:
        for _ in range(times):
            self._loop.turn()

    def _receive(self, update: Update) -> None:
        self._answered.update(number for number, _ in update.outputs)


def _seconds(run: Callable[[], object]) -> float:
    """Each turn of the loop waits for the step before, so the host's clock follows the device's."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _print_profile(title: str, run: Callable[[], object]) -> None:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{title}: {sum(kernel.device_time_total for kernel in kernels):.0f} us in kernels")
    for kernel in kernels[:PROFILE_LINES]:
        print(f"{kernel.device_time_total:10.0f} us {kernel.count:5} x {kernel.key[:90]}", flush=True)


@contextlib.contextmanager
def bare_engine(folder: Path, **flags: Any) -> Iterator[BareEngine]:
    """Over a cache in a process of its own. `flags` are a worker's. Its steps are as large as a prefill worker's."""
    with Cluster() as cluster:
        given = {"cache": cluster.cache().address, "cluster_secret": cluster.secret, "model": str(folder)}
        yield BareEngine(WorkerSettings(**given, role="prefill", load_format="dummy", **flags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder with a config.json, in place of the slice")
    parser.add_argument("--layers", type=int, default=3, help="of the slice; the first is dense")
    parser.add_argument("--batch", type=int, default=32, help="sequences that are decoded")
    parser.add_argument("--context", type=int, default=8192, help="of each of them")
    parser.add_argument("--prefill-tokens", type=int, default=32768)
    parser.add_argument("--backend", default="auto", help="of attention; baton uses no other library's sparse kernels")
    parser.add_argument("--profile", action="store_true", help="print the GPU's time by kernel")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    if min(args.batch, args.context, args.prefill_tokens) < 1:
        parser.error("--batch, --context and --prefill-tokens must be positive")
    if not torch.cuda.is_available() and (args.profile or not args.model):
        parser.error("the slice and --profile need a GPU; give a small --model to try the benchmark on the CPU")
    flags = {"decode_backend": args.backend, "prefill_backend": args.backend, "max_num_seqs": args.batch}
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(slice_config(args.layers)))
            with bare_engine(args.model or Path(folder), **flags) as engine:
                figures = engine.prefill(args.prefill_tokens) | engine.decode(args.batch, args.context)
                figures["backends"] = engine.rank.runner.backends
                if args.profile:  # last, since launches stay slower once the profiler has run
                    engine.prefill(args.prefill_tokens, profile=True)
                    engine.decode(args.batch, args.context, profile=True)
    except StartupError as error:
        parser.error(str(error))
    print(text := json.dumps(figures, indent=1))
    if args.json:
        args.json.write_text(text)


if __name__ == "__main__":
    main()
