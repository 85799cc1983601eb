"""Measure the cost and the gain of speculative decoding.

    python -m benchmarks.speculation step      # on a GPU: decode steps with and without MTP, on V3.2's one-rank shard
    python -m benchmarks.speculation dspark    # the same with DSpark, on the shards of V4-Flash and V4.1-Flash
    python -m benchmarks.speculation edit      # the default model edits a file, with and without ngram drafts

Random weights say nothing about a real drafter's acceptance rate, so the first two report only the cost.
"""

import gc
import inspect
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from baton_workers.cache.paging import allocator
from baton_workers.cache.pools import block_tokens
from baton_workers.engine.drafts import DraftController
from baton_workers.engine.interface import Job, SamplingParams
from baton_workers.models.decoder import Decoder
from baton_workers.models.families import family_of
from baton_workers.models.interface import Placement
from testkit.cluster import Cluster
from testkit.configs import DSPARK_FLASH, v4_flash_shard, v41_flash_shard
from testkit.engine import LocalEngine, local_engine
from testkit.shard import Config, v32_shard

MTP_DRAFTS, NGRAM_DRAFTS = 3, 7
CONTEXT, STREAMS = 8192, (1, 8, 32, 128)
DEPTHS, PUBLISHED_DEPTH = (4, 20), 61
WARM_UP_STEPS, TIMED_STEPS = 24, 100
OUTPUT_TOKENS, EDIT_RUNS = 400, 3


def _step_ms(engine: LocalEngine, prompts: list[np.ndarray]) -> float:
    """Time decode steps in which every draft is rejected, as a random model's greedy drafts always are.

    This is the mean and not the median, so that it includes the steps in which the controller tries other draft
    lengths.
    """
    engine.run([Job("", prompt, 1) for prompt in prompts])  # Once the prompts are cached, the streams start together.
    max_tokens = engine.rank.capacity.max_model_len - CONTEXT
    numbers = engine.submit([Job("", prompt, max_tokens, SamplingParams(temperature=0)) for prompt in prompts])
    while not all(engine.outputs[number] for number in numbers):
        engine.step()
    for _ in range(WARM_UP_STEPS):
        engine.step()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        engine.step()
    seconds = time.perf_counter() - start
    assert not any(engine.outputs[number][-1].finish for number in numbers), "a stream ended while it was being timed"
    for number in numbers:
        engine.abort(number)
    engine.step()  # completes the step in flight
    return seconds / TIMED_STEPS * 1e3


@contextmanager
def _without_drafter(engine: LocalEngine) -> Iterator[None]:
    """DSpark's KV is written by the model's forward pass, so the CUDA graphs are captured again without that."""
    runner, model = engine.rank.runner, engine.rank.model
    assert isinstance(model, Decoder)
    with (
        mock.patch.object(runner, "_drafter", None),
        mock.patch.object(model, "begin", partial(Decoder.begin, model)),
        mock.patch.object(DraftController, "select", lambda *_, **__: (1, 0)),
    ):
        runner.capture_graphs(0, nullcontext)
        yield


def _steps(config: Config, method: str, drafts: int) -> dict[str, float]:
    speculation = json.dumps({"method": method, "num_speculative_tokens": drafts})
    pools = family_of(config, None, None).pools(Placement(torch.device("cuda"), torch.bfloat16, "fp8"))
    pages = (CONTEXT + 1024) // block_tokens(pools)
    sizes = {"max_model_len": CONTEXT + 1024, "max_num_seqs": max(STREAMS), "num_pages": pages * max(STREAMS)}
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with local_engine(Path(folder), load_format="dummy", speculative_config=speculation, **sizes) as engine:
            gc.freeze()  # as a rank process does, so that garbage collection does not scan the model's objects
            random = np.random.default_rng(0)
            prompts = list(
                random.integers(engine.rank.capacity.vocab_size, size=(max(STREAMS), CONTEXT), dtype=np.int32)
            )
            for streams in STREAMS:
                figures[f"rejected_{streams}"] = _step_ms(engine, prompts[:streams])
                with mock.patch.object(DraftController, "select", lambda *_, **__: (drafts + 1, drafts)):
                    figures[f"drafts_{streams}"] = _step_ms(engine, prompts[:streams])
            with _without_drafter(engine):
                for streams in STREAMS:
                    figures[f"plain_{streams}"] = _step_ms(engine, prompts[:streams])
    return figures


def step() -> dict[str, dict[str, float]]:
    """Step times in milliseconds at two layer counts, and extrapolated linearly to the published layer count."""
    configs = (v32_shard(layers) | {"num_nextn_predict_layers": 1} for layers in DEPTHS)
    shallow, deep = (_steps(config, "mtp", MTP_DRAFTS) for config in configs)
    reach = (PUBLISHED_DEPTH - DEPTHS[0]) / (DEPTHS[1] - DEPTHS[0])
    scaled = {name: shallow[name] + (deep[name] - shallow[name]) * reach for name in deep}
    return {f"{DEPTHS[0]} layers": shallow, f"{DEPTHS[1]} layers": deep, f"scaled to {PUBLISHED_DEPTH}": scaled}


def dspark() -> dict[str, dict[str, float]]:
    """Step times in milliseconds at full depth."""
    drafter = DSPARK_FLASH | {"dspark_noise_token_id": 9}
    experts = {"dspark_n_routed_experts": 16, "dspark_num_experts_per_tok": 3}
    configs = {
        "v4": v4_flash_shard() | drafter | {"dspark_target_layer_ids": [40, 41, 42]},
        "v41": v41_flash_shard(**drafter, **experts, dspark_target_layer_ids=[37, 38, 39]),
    }
    return {name: _steps(config, "dspark", drafter["dspark_block_size"]) for name, config in configs.items()}


def _edit_speed(prompt: str, *flags: str) -> tuple[float, str]:
    """Return the output tokens per second once the prompt is cached, and the generated text."""
    with Cluster() as cluster:
        router = cluster.serve("--num-pages", 128, "--max-num-seqs", 8, *flags)
        body = {"prompt": prompt, "temperature": 0, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
        router.post("/v1/completions", **body | {"max_tokens": 1}).raise_for_status()
        speeds = []
        for _ in range(EDIT_RUNS):
            start = time.perf_counter()
            response = router.post("/v1/completions", **body).raise_for_status().json()
            speeds.append(OUTPUT_TOKENS / (time.perf_counter() - start))
    return statistics.median(speeds), response["choices"][0]["text"]


def edit() -> dict[str, object]:
    source = inspect.getsource(allocator.Allocator)
    prompt = f"```python\n{source}```\n\nThe same file, with the class renamed to Pool:\n\n```python\nclass Pool:"
    speculation = json.dumps({"method": "ngram", "num_speculative_tokens": NGRAM_DRAFTS})
    plain, plain_text = _edit_speed(prompt)
    drafted, drafted_text = _edit_speed(prompt, "--speculative-config", speculation)
    return {
        "plain_tokens_per_second": plain,
        "ngram_tokens_per_second": drafted,
        "same_text": plain_text == drafted_text,
    }


def main() -> None:
    commands = {"edit": edit} | ({"step": step, "dspark": dspark} if torch.cuda.is_available() else {})
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    print(json.dumps(commands[sys.argv[1]](), indent=1))


if __name__ == "__main__":
    main()
