"""With --deterministic, steps of every size launch the same compiled kernels, apart from the GEMMs' tile shapes.

Triton compiles a kernel again for other constants or alignments, and the new one may sum in another order.
"""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from baton_kernels.spec import UnsupportedError
from baton_runtime.errors import StartupError
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.engine.sequence import NO_TOKENS
from baton_workers.engine.step import Chunk, GrammarMasks, StepPlan
from baton_workers.models.families import family_of
from tests.compiling.test_architectures import DEFAULT_MODEL, V4, V32, V41

fake_gpu = pytest.importorskip("testkit.fake_gpu")

# The decoding sequences and the prefill tokens of each step.
STEPS = [(1, 0), (3, 0), (0, 2), (2, 17), (0, 100), (1, 256), (3, 700), (0, 4096)]
GEMMS = {
    *("_split_k_gemm", "split_k_gemm_sm90", "_serial_k_gemm", "_gemm_sm90", "absorb_queries", "project_values"),
    *(
        "_grouped_gemm",
        "_grouped_gemm_short_k",
        "_gate_up_sm90",
        "_mxfp4_gemm",
        "mxfp4_gemm_small_m",
        "mxfp4_gemm_sm90",
    ),
}
# These take decode and prefill tokens in different tiles, and are written to sum in one order.
INDEXERS = {"score_decode", "score_prefill"}
# These compute no sum of floats, other than that of split-K partials, which is in order.
ORDER_FREE = {"_reduce_and_quantize", "_sort_by_expert", "select_slots", "_resolve", "_accept", "_process_logits"}


class RecordTorchOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def trace(config, deterministic):
    """The names of the kernels whose variants differ between steps, and of the torch operations that ran."""
    launches, by_step = defaultdict(set), []

    def record(kernel, *arguments, grid, warmup, **options):
        binder = kernel.device_caches["mock"][-1]
        _, specialization, compile_options = binder(*arguments, **options)
        launches[kernel.__name__].add(str((specialization, compile_options)))

    with fake_gpu.pretend(fake_gpu.GPUS["sm_90"]), mock.patch("triton.runtime.JITFunction.run", record):
        settings = WorkerSettings(cluster_secret="x", deterministic=deterministic)
        runner, _, capacity = fake_gpu.load_runner(family_of(config), settings)
        with RecordTorchOps() as torch_ops:
            for decodes, count in STEPS:
                launches.clear()
                chunks = [Chunk(0, 3000, np.zeros(count, np.int32), True, 0, NO_TOKENS)] if count else []
                runner.launch(StepPlan([], [], list(range(1, 1 + decodes)), chunks, capacity.max_model_len))
                runner.sample(GrammarMasks({}))
                by_step.append(dict(launches))
    names = {name for step in by_step for name in step}
    return {name for name in names if any(step.get(name) != by_step[0].get(name) for step in by_step)}, torch_ops.names


@pytest.mark.parametrize("config", [V32, V4, V41, DEFAULT_MODEL], ids=["v32", "v4", "v41", "default"])
def test_only_the_gemms_tiles_depend_on_the_step(config):
    varying, torch_ops = trace(config, deterministic=True)
    assert varying <= GEMMS | INDEXERS | ORDER_FREE
    # The default model's batched GEMMs have one non-zero term in each sum.
    assert torch_ops & {"mm", "matmul", "addmm", "linear", "bmm", "sum", "mean"} == (
        {"bmm"} if config is DEFAULT_MODEL else set()
    )


def test_without_the_flag_other_kernels_do():
    varying, torch_ops = trace(V32, deterministic=False)
    assert {"_attend_paged_fp8", "write_kv"} <= varying and "bmm" in torch_ops


@pytest.mark.parametrize(
    ("architecture", "flags", "words"),
    [
        ("sm_89", {}, "needs a Hopper GPU, not L40S"),
        ("sm_90", {"decode_backend": "flashinfer"}, "auto or baton, not flashinfer"),
        ("sm_90", {"prefill_backend": "torch"}, "auto or baton, not torch"),
        ("sm_90", {"dtype": "float32"}, "needs MLA in bfloat16"),
    ],
)
def test_what_cannot_be_batch_invariant_is_refused(architecture, flags, words):
    settings = WorkerSettings(cluster_secret="x", deterministic=True, **flags)
    with fake_gpu.pretend(fake_gpu.GPUS[architecture]), pytest.raises((UnsupportedError, StartupError), match=words):
        fake_gpu.load_runner(family_of(V32), settings)
