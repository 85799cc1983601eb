"""Runs the GPU tests of plain Triton kernels on a CPU, through Triton's interpreter.

    TRITON_INTERPRET=1 pytest -m "gpu and interpreted" tests/kernels

The tests and the backends see a mock CUDA device whose tensors are in CPU memory. This checks the kernels' indexing,
masks and arithmetic. CTAs run one after another, so it cannot find a race, and it cannot run Gluon.
"""

import contextlib
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ADA = 8, 9  # has fp8, and selects no Gluon kernel for attention or the GEMMs
NUM_SMS = 4  # enough that small inputs are split among CTAs

interpreted = pytest.mark.interpreted

FLOAT_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The one-instruction inline PTX of the plain kernels. A prefetch has no result that is used.
INLINE_PTX = {"prefetch": lambda *_: None, "mov.b32": lambda x: x, "rcp.approx": lambda x: 1 / x}


def small(*values):
    """A case of a GPU test that is small enough for the interpreter too."""
    return pytest.param(*values, marks=interpreted)


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value) == "cuda" else value

        if function is torch.device:
            return function(*args, **kwargs or {})
        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


def convert_float(data, source, target, _rounding=None):
    """The interpreter's own conversion does not round to nearest even as a GPU does, so torch converts instead."""
    bits = torch.from_numpy(data.copy()).view(FLOAT_TYPES[source.name]).to(FLOAT_TYPES[target.name])
    return bits.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()


def inline_ptx(code, _constraints, operands, *_, **__):
    [instruction] = (function for name, function in INLINE_PTX.items() if name in code)
    return instruction(*operands)


@contextlib.contextmanager
def interpret(capability=ADA):
    """Mock the GPU and fill the gaps in Triton 3.6's interpreter. Yields the names of the kernels that have run."""
    import triton.language as tl
    from triton.language import target_info
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    builder, launched = interpreter.interpreter_builder, set()
    launch, cast = interpreter.InterpretedFunction.run, builder.cast_impl

    def record_launch(kernel, *arguments, **options):
        launched.add(f"{kernel.fn.__module__.removeprefix('baton_kernels.')}.{kernel.__name__}")
        return launch(kernel, *arguments, **options)

    def rounding_cast(x, target):
        is_float = x.dtype.scalar.is_floating() and target.scalar.is_floating()
        return builder.create_fp_to_fp(x, target, None) if is_float else cast(x, target)

    def float32_dot(a, b, acc, *_):
        """NumPy has no bfloat16, and its float32 matmul sums in an order that depends on the shapes."""
        wide_a, wide_b = (rounding_cast(each, tl.float32).data.astype(np.float64) for each in (a, b))
        return interpreter.TensorHandle((wide_a @ wide_b + acc.data).astype(acc.data.dtype), acc.dtype.scalar)

    def log1p(x):
        return tl.tensor(builder.unary_op(x.handle, np.log1p), x.type)

    # The interpreter patches `tl` again at every call of a device function, which takes most of its time. Once will do.
    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    language.set_attr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    language.set_attr(interpreter, "_convert_float", convert_float)
    language.set_attr(interpreter.InterpretedFunction, "run", record_launch)
    language.set_attr(builder, "cast_impl", rounding_cast)
    language.set_attr(builder, "create_dot", float32_dot)
    language.set_attr(builder, "options", replace(builder.options, sanitize_overflow=False))
    language.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())  # NumPy 2.4 refuses `int` of a vector
    language.set_attr(tl, "inline_asm_elementwise", inline_ptx)
    language.set_attr(libdevice, "log1p", log1p)
    language.set_attr(target_info, "current_target", lambda: None)  # which turns PDL off
    gpu = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        get_device_name=lambda _: "interpreter",
        get_device_capability=lambda *_: capability,
        get_device_properties=lambda _: SimpleNamespace(multi_processor_count=NUM_SMS),
        **dict.fromkeys(["Stream", "stream", "current_stream"], mock.MagicMock()),
    )
    plain_gemm = mock.patch("baton_kernels.gemm.split_k_sm90.supports", lambda _: False)
    try:
        with gpu, plain_gemm, CudaOnCpu(), np.errstate(all="ignore"):
            yield launched
    finally:
        language.restore()
