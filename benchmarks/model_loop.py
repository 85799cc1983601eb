"""The bare model against an H100's rooflines: forward pass, logits and sampler, with no scheduler and no HTTP.

    python -m benchmarks.model_loop [--json FILE] [--profile]

Weights are random. The default model is a slice of DeepSeek-V3.2 at its true width, which has 27 GB of them.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from baton_kernels.batch import Batch, Span
from baton_kernels.layout import PAGE_SIZE
from baton_kernels.sampling.choose import choose_sampler
from baton_kernels.sampling.interface import Draw
from baton_kernels.spec import Limits
from baton_kernels.workspace import Workspace
from baton_runtime.errors import StartupError
from baton_workers.cache.keys import pages_for
from baton_workers.cache.pools import PageRun
from baton_workers.engine.sizing import GPU
from baton_workers.models.families import read_family
from baton_workers.models.interface import Family, LoadOptions, Placement
from baton_workers.runner.tables import PageTables
from benchmarks.roofline import chosen_experts, decode_floor_us, prefill_floor_us
from testkit.configs import slice_config

DECODE_STEPS = 48
PREFILL_RUNS = 3
LOGITS_BYTES = 512 << 20
PROFILE_LINES = 24

Figures = dict[str, Any]


class BareModel:
    """A model over a cache of its own. The prompt has the first pages, and the decoded sequences the others."""

    def __init__(self, family: Family, batch: int, context: int, prompt: int, backend: str) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.family, self.batch, self.context, self.prompt, self.device = family, batch, context, prompt, device
        self.placement = Placement(device, torch.bfloat16 if device.type == "cuda" else torch.float32, "fp8")
        self.limits = Limits(GPU.prompt_tokens, batch, max(prompt, context + DECODE_STEPS), LOGITS_BYTES)
        workspace = Workspace(device)
        model = family.load(None, LoadOptions(self.placement, self.limits, workspace, backend, backend))
        workspace.lock()
        self.model, self.sampler = model, choose_sampler(device)
        self.prompt_pages, self.sequence_pages = pages_for(prompt), pages_for(context + DECODE_STEPS)
        pages = self.prompt_pages + batch * self.sequence_pages
        self.declared = family.pools(self.placement)
        self.pools = [torch.zeros(pages, pool.page_bytes, dtype=torch.uint8, device=device) for pool in self.declared]

    def prefill(self, profile: bool = False) -> Figures:
        tokens, positions = self._random_tokens(self.prompt), self._range(self.prompt)
        sequences, draw = torch.zeros_like(positions), self._draw(positions[-1:])
        caches = self._caches(self._range(self.prompt_pages)[None])

        def run() -> None:
            for start in range(0, self.prompt, self.limits.tokens):
                end = min(start + self.limits.tokens, self.prompt)
                batch = Batch(positions[start:end], sequences[start:end], end, (Span(0, end - start, end),))
                hidden = self.model.forward(tokens[start:end], batch, caches)
            self.sampler(self.model.logits(hidden[-1:]), draw)

        run()
        seconds = statistics.median(self._seconds(run) for _ in range(PREFILL_RUNS))
        if profile:
            _print_profile("prefill", run)
        return {
            "prefill_roofline": prefill_floor_us(self.family, self.placement, self.prompt) / 1e6 / seconds,
            "prefill_ms": seconds * 1e3,
            "prefill_tokens_per_second": self.prompt / seconds,
        }

    def decode(self, profile: bool = False) -> Figures:
        """Call `prefill` first: every sequence's context is a copy of what it wrote."""
        pages = self._range(self.batch * self.sequence_pages)
        for pool in self.pools:
            pool[self.prompt_pages :] = pool[pages % max(self.prompt // PAGE_SIZE, 1)]
        caches = self._caches(self.prompt_pages + pages.view(self.batch, -1))
        tokens, sequences = self._random_tokens(self.batch), self._range(self.batch)
        positions = torch.full_like(sequences, self.context)
        draw = self._draw(positions)

        def step() -> torch.Tensor:
            """Returns the experts that each layer's tokens chose."""
            with chosen_experts(self.model) as chosen:
                hidden = self.model.forward(tokens, Batch(positions, sequences, self.limits.context), caches)
            tokens.copy_(self.sampler(self.model.logits(hidden), draw))
            positions.add_(1)
            return torch.stack(chosen) if chosen else tokens[:0]

        replay = _captured(step) if self.device.type == "cuda" else step
        if profile:
            _print_profile("decode", replay)
        positions.fill_(self.context)
        choices: list[torch.Tensor] = []
        seconds = self._seconds(lambda: choices.extend(replay() for _ in range(DECODE_STEPS))) / DECODE_STEPS
        used = statistics.fmean([len(layer.unique()) for layer in torch.cat(choices).cpu()] or [0])
        floor = decode_floor_us(self.family, self.placement, self.batch, self.context, used)
        return {
            "decode_roofline": floor / 1e6 / seconds,
            "decode_ms": seconds * 1e3,
            "decode_tokens_per_second": self.batch / seconds,
            "decode_experts_used": used,
        }

    def _range(self, count: int) -> torch.Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def _random_tokens(self, count: int) -> torch.Tensor:
        return torch.randint(self.family.vocab_size, (count,), dtype=torch.int32, device=self.device)

    def _draw(self, positions: torch.Tensor) -> Draw:
        """Plain sampling at temperature 1, with a seed for each row."""
        ones = torch.ones(len(positions), device=self.device)
        return Draw(ones, torch.zeros_like(positions), ones, ones * 0, self._range(len(ones)).long(), positions)

    def _caches(self, pages: torch.Tensor) -> PageTables:
        tables = PageTables(self.declared, self.pools, len(pages), self.limits.context)
        tables.add([(row, [PageRun(0, run)] * len(self.pools)) for row, run in enumerate(pages.tolist())])
        return tables

    def _seconds(self, run: Callable[[], object]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start


def _captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result.clone()

    return replay


def _print_profile(title: str, run: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{title}: {sum(kernel.device_time_total for kernel in kernels):.0f} us in kernels")
    for kernel in kernels[:PROFILE_LINES]:
        print(f"{kernel.device_time_total:10.0f} us {kernel.count:5} x {kernel.key[:90]}", flush=True)


@torch.inference_mode()
def measure(
    family: Family,
    batch: int = 32,
    context: int = 8192,
    prompt: int = 32768,
    backend: str = "auto",
    profile: bool = False,
) -> Figures:
    torch.manual_seed(0)
    bare = BareModel(family, batch, context, prompt, backend)
    return bare.prefill(profile) | bare.decode(profile) | {"backends": bare.model.backends}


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
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(slice_config(args.layers)))
            family = read_family(args.model or Path(folder))
        figures = measure(family, args.batch, args.context, args.prefill_tokens, args.backend, args.profile)
    except StartupError as error:
        parser.error(str(error))
    print(text := json.dumps(figures, indent=1))
    if args.json:
        args.json.write_text(text)


if __name__ == "__main__":
    main()
