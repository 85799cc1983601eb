"""What a family refuses, and the memory that its model takes."""

import itertools

import pytest
import torch

from baton_runtime.errors import StartupError
from baton_workers.models.interface import Placement
from baton_workers.parallel.groups import Groups

CUDA = torch.device("cuda")


def on_gpus(ranks, rank=0):
    return Placement(CUDA, torch.bfloat16, "fp8", groups=Groups.tensor_parallel(rank, ranks))


def refusal(call, *arguments):
    with pytest.raises(StartupError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def held_bytes(thing, seen):
    if isinstance(thing, torch.Tensor):
        storage = thing.untyped_storage()
        if thing.is_meta:  # stands for a matrix that fbgemm holds in float16
            return 2 * thing.numel()
        fresh = storage.data_ptr() not in seen
        seen.add(storage.data_ptr())
        return storage.nbytes() * fresh
    if type(thing).__module__.startswith("baton_workers.models.layers.") and not isinstance(thing, tuple):
        thing = list(vars(thing).values())
    return sum(held_bytes(part, seen) for part in thing) if isinstance(thing, list | tuple) else 0


def peak_bytes(harness, tokens):
    """Of a prefill."""
    with torch.profiler.profile(profile_memory=True) as profile:
        harness.hidden(prefill=[(0, tokens)])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
