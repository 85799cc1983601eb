"""Compare a worker's engine with the GPU's roofline. The scheduler and runner use a real cache process, without HTTP.

    python -m benchmarks.model_loop [--json FILE] [--profile]

The weights are random. The default model is a few layers of DeepSeek-V3.2 at full width, with 27 GB of weights.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from baton_runtime.errors import StartupError
from baton_workers.engine.interface import Job, SamplingParams
from baton_workers.runner.graphs import CudaGraphRunner
from benchmarks.roofline import decode_bytes, is_v4, prefill_floor_us, record_routed_experts
from benchmarks.timing import bytes_per_us
from testkit.configs import slice_config, v4_flash_shard, v41_flash_shard
from testkit.engine import LocalEngine, local_engine

DECODE_STEPS = 48
WARM_UP_STEPS = 4
DECODE_ROOM = 2 * DECODE_STEPS  # tokens for the timed steps and those around them
PREFILL_RUNS = 3
PROFILE_LINES = 24

Figures = dict[str, Any]


class EngineBenchmark:
    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self.rank, self._random = engine, engine.rank, np.random.default_rng(0)
        gc.freeze()  # as a rank process does, so that garbage collection does not scan the model's objects

    def prefill(self, tokens: int, profile: bool = False) -> Figures:
        def run() -> None:
            self._start([self._prompt(tokens)], max_tokens=1)

        def median_seconds() -> float:
            return statistics.median([_seconds(run) for _ in range(1 + PREFILL_RUNS)][1:])

        seconds = median_seconds()
        if profile:
            _print_profile(f"prefill of {tokens}", run)
        figures = {"prefill_ms": seconds * 1e3, "prefill_tokens_per_second": tokens / seconds}
        if self.rank.model.skipping:
            with mock.patch.object(self.rank.model, "skipping", None):
                figures["prefill_ms_in_every_layer"] = median_seconds() * 1e3
        if not is_v4(self.rank.family):
            figures["prefill_roofline"] = (
                prefill_floor_us(self.rank.family, self.rank.placement, tokens) / 1e6 / seconds
            )
        return figures

    def decode(self, batch: int, context: int, profile: bool = False) -> Figures:
        """Time decode steps.

        Every sequence has its own prompt. The prompts are put in the prefix cache first, so that all the sequences
        start decoding together.
        """
        prompts = [self._prompt(context) for _ in range(batch)]
        self._start(prompts, max_tokens=1)
        numbers = self._start(prompts, max_tokens=self.rank.capacity.max_model_len - context)
        self._run_steps(WARM_UP_STEPS)
        seconds = statistics.median(_seconds(self._engine.step) for _ in range(DECODE_STEPS))
        if profile:
            _print_profile(f"decode of {batch}", lambda: self._run_steps(1))
        used = self._experts_used()
        for number in numbers:
            self._engine.abort(number)
        self._run_steps(2)
        floor = decode_bytes(self.rank.family, self.rank.placement, batch, context, used) / bytes_per_us()
        return {
            "decode_roofline": floor / 1e6 / seconds,
            "decode_ms": seconds * 1e3,
            "decode_tokens_per_second": batch / seconds,
            "decode_experts_used": used,
        }

    def _experts_used(self) -> float:
        """The mean number of distinct experts that a layer routes to in a step.

        CUDA graphs are turned off for these steps, because a replay runs no Python and would record nothing.
        """
        no_graphs = mock.patch.object(CudaGraphRunner, "can_replay", return_value=False)
        with record_routed_experts(self.rank.model) as chosen, no_graphs:
            self._run_steps(WARM_UP_STEPS)
        return statistics.fmean([len(layer.unique()) for layer in chosen] or [0])

    def _prompt(self, tokens: int) -> np.ndarray:
        return self._random.integers(self.rank.capacity.vocab_size, size=tokens, dtype=np.int32)

    def _start(self, prompts: list[np.ndarray], max_tokens: int) -> list[int]:
        """Submit jobs that sample at temperature 1, and step until each has a token. Return their request numbers."""
        jobs = [Job(str(seed), prompt, max_tokens, SamplingParams(seed=seed)) for seed, prompt in enumerate(prompts)]
        numbers = self._engine.submit(jobs)
        while not all(self._engine.outputs[number] for number in numbers):
            self._engine.step()
        return numbers

    def _run_steps(self, times: int) -> None:
        for _ in range(times):
            self._engine.step()


def _seconds(run: Callable[[], object]) -> float:
    """Each engine step waits for the previous one's results, so host time tracks GPU time without a synchronize."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder with a config.json to use instead of the V3.2 layers")
    parser.add_argument("--v4", action="store_true", help="use a one-rank shard of V4-Flash instead of V3.2")
    parser.add_argument("--v41", action="store_true", help="use a one-rank shard of V4.1-Flash instead of V3.2")
    parser.add_argument("--deterministic", action="store_true", help="use the batch-invariant backends")
    parser.add_argument("--layers", type=int, default=3, help="number of V3.2 layers; the first is dense")
    parser.add_argument("--batch", type=int, default=32, help="decode batch size")
    parser.add_argument("--context", type=int, default=8192, help="context length of each decoded sequence")
    parser.add_argument("--prefill-tokens", type=int, default=32768)
    parser.add_argument("--max-model-len", type=int, help="the engine's context limit; by default the model's own")
    parser.add_argument("--backend", default="auto", help="attention backend; `baton` uses only Baton's sparse kernels")
    parser.add_argument("--profile", action="store_true", help="print the GPU's time by kernel")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    if min(args.batch, args.context, args.prefill_tokens) < 1:
        parser.error("--batch, --context and --prefill-tokens must be positive")
    needed = max(args.prefill_tokens + 1, args.context + DECODE_ROOM)
    if args.max_model_len is not None and args.max_model_len < needed:
        parser.error(f"--max-model-len must be at least {needed} for this --context and --prefill-tokens")
    if not torch.cuda.is_available() and (args.profile or not args.model):
        parser.error("the default model and --profile need a GPU; give a small --model to try the benchmark on the CPU")
    flags = {"decode_backend": args.backend, "prefill_backend": args.backend, "max_num_seqs": args.batch}
    flags |= {"deterministic": args.deterministic, "max_model_len": args.max_model_len}
    config = v4_flash_shard() if args.v4 else v41_flash_shard() if args.v41 else slice_config(args.layers)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            with local_engine(args.model or Path(folder), role="prefill", load_format="dummy", **flags) as local:
                engine = EngineBenchmark(local)
                figures = engine.prefill(args.prefill_tokens) | engine.decode(args.batch, args.context)
                figures["backends"] = engine.rank.runner.backends
                if args.profile:  # profile last, because kernel launches stay slower after the profiler has run
                    engine.prefill(args.prefill_tokens, profile=True)
                    engine.decode(args.batch, args.context, profile=True)
    except StartupError as error:
        parser.error(str(error))
    print(text := json.dumps(figures, indent=1))
    if args.json:
        args.json.write_text(text)


if __name__ == "__main__":
    main()
