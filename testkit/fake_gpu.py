"""A mock GPU. Tensors are on torch's meta device, and launching a kernel only compiles it.

Baton's GPU path then runs on any machine that has Triton. That shows that its kernels compile for the GPU and
fit its shared memory, and says nothing of their results.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from baton_kernels.workspace import Workspace
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.cache.pools import Pool
from baton_workers.capacity import sizing
from baton_workers.capacity.sizing import Capacity
from baton_workers.engine.interface import SamplingParams
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, GrammarMasks, NewSequence, StepPlan
from baton_workers.models.interface import Family, LoadOptions
from baton_workers.runner.devices import has_fp8, select_placement, select_policy
from baton_workers.runner.runner import ModelRunner
from baton_workers.runner.startup import create_runner


class GpuProperties(NamedTuple):
    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int


GPUS = {
    "sm_80": GpuProperties("A100", 8, 0, 108, 166912),
    "sm_89": GpuProperties("L40S", 8, 9, 142, 101376),
    "sm_90": GpuProperties("H200", 9, 0, 132, 232448),
    "sm_100": GpuProperties("B200", 10, 0, 148, 232448),
}


class _OnMeta(TorchFunctionMode):
    """Redirects CUDA tensors to the meta device, where they have shapes but no data."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: object) -> object:
            return "meta" if isinstance(value, torch.device) and value.type == "cuda" else value

        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.to and args[0].is_meta and args[1:2] == ("cpu",):
            return torch.zeros_like(args[0], device="cpu")
        options = {name: moved(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(moved, args), **options)


class _NoGenerator:
    def __init__(self, device: torch.device) -> None: ...

    def manual_seed(self, seed: int) -> None: ...


@contextlib.contextmanager
def _without_modules(*names: str) -> Iterator[None]:
    """`mock.patch.dict` would also unload the modules imported meanwhile, and parts of torch cannot load twice."""
    loaded = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(loaded)


@contextlib.contextmanager
def pretend(gpu: GpuProperties) -> Iterator[set[str]]:
    """Yields the names of the kernels compiled so far. One process can mock only one kind of GPU."""
    compiled: set[str] = set()
    launch = JITFunction.run

    def compile_only(function: JITFunction, *arguments: Any, **options: Any) -> Any:
        kernel = launch(function, *arguments, **options | {"warmup": True})
        for parameter, value in zip(function.params, arguments, strict=False):
            # Such a kernel compiles, but its launcher cannot pass the argument.
            is_scalar = parameter.annotation in ("fp32", "i32")
            assert value is not None or not is_scalar, f"{kernel.name}: {parameter.name} is None"
        needed = kernel.metadata.shared
        assert needed <= gpu.shared_memory_per_block_optin, f"{kernel.name} needs {needed} bytes of shared memory"
        compiled.add(kernel.name)
        return kernel

    target = GPUTarget("cuda", 10 * gpu.major + gpu.minor, 32)
    mock_driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: gpu, get_current_stream=id
    )
    cuda: dict[str, Any] = {
        "get_device_properties": lambda _: gpu,
        "get_device_capability": lambda _: (gpu.major, gpu.minor),
        "get_device_name": lambda _: gpu.name,
        **dict.fromkeys(
            ["current_stream", "Stream", "stream", "CUDAGraph", "graph", "graph_pool_handle"], mock.MagicMock()
        ),
    }
    with (
        mock.patch.object(driver, "_active", mock_driver),
        _without_modules("flashinfer", "flash_mla"),  # these libraries would query the real GPU
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "Generator", _NoGenerator),
        _OnMeta(),
    ):
        yield compiled


def load_runner(family: Family, settings: WorkerSettings) -> tuple[ModelRunner, tuple[Pool, ...], Capacity]:
    device = torch.device("cuda", 0)
    placement = select_placement(settings, device, has_fp8(device))
    speculation, pools, workspace = settings.speculative_config, family.pools(placement), Workspace(device)
    query_len = 1 + speculation.num_speculative_tokens if speculation else 1
    capacity = Capacity(
        family.vocab_size, 256, max_model_len=8192, max_num_batched_tokens=4096, max_num_seqs=4, max_query_len=query_len
    )
    limits, policy = sizing.kernel_limits(settings, capacity), select_policy(settings, device)
    model = family.load(None, LoadOptions(placement, limits, workspace, policy))
    workspace.lock()
    memory = [torch.empty(capacity.num_pages * pool.page_bytes, dtype=torch.uint8, device=device) for pool in pools]
    return create_runner(settings, model, pools, memory, capacity, placement), pools, capacity


def run_steps(family: Family, settings: WorkerSettings, graphs: bool) -> dict[str, str]:
    """Run a long prefill with decode steps between its layers, and a mixed step. Returns the selected backends."""
    runner, pools, capacity = load_runner(family, settings)
    query_len = capacity.max_query_len
    if graphs:  # each captured batch size compiles more kernel variants
        runner.capture_graphs(max_prefill_tokens=0, exclusive=contextlib.nullcontext)
    sequence = NewSequence(
        0, capacity.max_model_len, np.zeros(1, np.int32), 1, SamplingParams(), None, [], 0, constrained=False
    )
    plans = []
    for start, count, decode_slots in (4096, 4096, []), (0, 100, [1, 2]), (0, 0, [1, 2]):
        chunks = [Chunk(0, start, np.zeros(count, np.int32), True, 0, NO_TOKENS)] if count else []
        plans.append(StepPlan([sequence], [], decode_slots, chunks, capacity.max_model_len, query_len, query_len - 1))
    prefill, mixed, decode = plans

    def run(plan: StepPlan) -> None:
        runner.launch(plan)
        runner.sample(GrammarMasks({}))

    if any(pool.skip_distance for pool in pools):
        prefill.chunks[0].needed_windows = ((capacity.max_model_len - 128, capacity.max_model_len),)
    prefill.pausable = True
    runner.launch(prefill)
    while not runner.run_layer():
        runner.synchronize()
        run(decode)
    runner.sample(GrammarMasks({}))
    run(mixed)
    run(decode)
    if runner.drafter_traits.ranks_drafts:
        decode.decode_query_len = 2  # too few tokens for all the drafts
        run(decode)
    return runner.backends
