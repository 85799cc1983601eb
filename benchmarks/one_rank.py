"""Time one TP rank of eight on a long prefill, with and without the work that the ranks divide by token.

    python -m benchmarks.one_rank         # DeepSeek-V3.2, with and without splitting the indexer's queries
    python -m benchmarks.one_rank --v4    # DeepSeek-V4-Flash, with and without sequence parallelism

The other ranks are simulated by torch's fake process group, whose collectives move no data. The benchmark runs the last
rank, because its queries have the longest contexts.
"""

import argparse
import contextlib
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from baton_workers.engine.interface import Job, SamplingParams
from baton_workers.models.attention import indexer
from baton_workers.parallel import sequence
from baton_workers.parallel.groups import Group, Groups
from testkit.configs import slice_config, v4_flash_config
from testkit.engine import LocalEngine, local_engine

RANKS, LAYERS, RUNS = 8, 20, 2
PROMPTS = (32768, 131072)
FLAGS = {"role": "prefill", "load_format": "dummy", "max_model_len": 132000, "num_pages": 2100, "max_num_seqs": 1}


def _prompt_ms(engine: LocalEngine, tokens: int, own_tokens: range, random: np.random.Generator) -> float:
    """The median prefill time.

    The prompt uses only this rank's shard of the vocabulary, because the fake all-reduce does not add the other ranks'
    embeddings.
    """
    times = []
    for _ in range(RUNS):
        prompt = random.integers(own_tokens.start, own_tokens.stop, tokens, dtype=np.int32)
        start = time.perf_counter()
        engine.run([Job("", prompt, 1, SamplingParams())])
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def _keep_own_rows(output: torch.Tensor, rows: torch.Tensor, group: dist.ProcessGroup) -> None:
    """The fake reduce-scatter leaves its output uninitialized, and such activations would not be routed evenly."""
    output.copy_(rows[-len(output) :])


@mock.patch.object(dist, "reduce_scatter_tensor", _keep_own_rows)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--v4", action="store_true", help="run all layers of V4-Flash instead of 20 of V3.2")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if args.v4:
        config, feature = v4_flash_config(), "sequence parallelism"
        without = mock.patch.object(sequence, "MIN_TOKENS", math.inf)
    else:
        config, feature = slice_config(LAYERS), "the queries split"
        without = mock.patch.object(indexer, "is_split", lambda *_: False)
    dist.init_process_group("fake", rank=RANKS - 1, world_size=RANKS, store=FakeStore())
    ranks, random = Group(RANKS - 1, RANKS, dist.group.WORLD), np.random.default_rng(0)
    own_tokens = ranks.shard(config["vocab_size"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        # Each variant has its own engine, because a CUDA graph replays what was captured at start-up.
        for label, variant in ("with", contextlib.nullcontext()), ("without", without):
            with variant, local_engine(Path(folder), Groups(tensor=ranks, experts=ranks), **FLAGS) as engine:
                _prompt_ms(engine, min(PROMPTS), own_tokens, random)
                for tokens in PROMPTS:
                    ms = _prompt_ms(engine, tokens, own_tokens, random)
                    print(f"{tokens} tokens: {ms:.0f} ms {label} {feature}", flush=True)


if __name__ == "__main__":
    main()
