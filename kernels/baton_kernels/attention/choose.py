"""The attention back ends that a name stands for. Those that need Triton are imported only when a card is there."""

from collections.abc import Callable
from typing import TypeVar

from baton_kernels.attention.flashinfer_hopper import FlashInferPaged, FlashInferRagged, FlashInferSparse
from baton_kernels.attention.interface import PagedAttention, RaggedAttention
from baton_kernels.attention.reference import TorchAttention, TorchRagged
from baton_kernels.attention.sdpa import SdpaRagged
from baton_kernels.attention.support import require_card
from baton_kernels.attention.trtllm import TrtllmRagged, TrtllmSparse
from baton_kernels.spec import AttentionSpec, UnsupportedError
from baton_kernels.workspace import Workspace

NAMES = ("auto", "baton", "flashinfer", "flashmla", "trtllm", "torch")

T = TypeVar("T")
Build = Callable[[AttentionSpec, Workspace], T]


def choose_decode(name: str, spec: AttentionSpec, workspace: Workspace) -> PagedAttention:
    return _first(_paged(name, spec, prefill=False), spec, workspace)


def choose_prefill(name: str, spec: AttentionSpec, workspace: Workspace) -> PagedAttention:
    return _first(_paged(name, spec, prefill=True), spec, workspace)


def choose_ragged(prefill_name: str, spec: AttentionSpec, workspace: Workspace) -> RaggedAttention:
    """The dense route. Our own kernels and FlashMLA have none, so those names get what `auto` does."""
    if _wants_torch(prefill_name, spec):
        return TorchRagged(spec, workspace)
    named: dict[str, list[Build[RaggedAttention]]] = {"flashinfer": [FlashInferRagged], "trtllm": [TrtllmRagged]}
    return _first(named.get(prefill_name, [FlashInferRagged, TrtllmRagged, SdpaRagged]), spec, workspace)


def _wants_torch(name: str, spec: AttentionSpec) -> bool:
    if name not in NAMES:
        raise UnsupportedError(f"there is no attention back end {name!r}; choose among {', '.join(NAMES)}")
    if name == "torch" or (name == "auto" and spec.device.type != "cuda"):
        return True
    require_card(name, spec)
    return False


def _paged(name: str, spec: AttentionSpec, prefill: bool) -> list[Build[PagedAttention]]:
    """The candidates, fastest first."""
    if _wants_torch(name, spec):
        return [TorchAttention]
    from baton_kernels.attention.flashmla import FlashMLADecode, FlashMLAPrefill
    from baton_kernels.attention.hopper import HopperAttention
    from baton_kernels.attention.portable import PortableAttention

    named: dict[str, list[Build[PagedAttention]]] = {
        "auto": [HopperAttention, FlashInferPaged, TrtllmSparse, PortableAttention],
        "baton": [HopperAttention, PortableAttention],
        "flashinfer": [FlashInferPaged if spec.layout.kind == "fp8-plain" else FlashInferSparse],
        "flashmla": [FlashMLAPrefill if prefill else FlashMLADecode],
        "trtllm": [TrtllmSparse],
    }
    return named[name]


def _first(candidates: list[Build[T]], spec: AttentionSpec, workspace: Workspace) -> T:
    """The first that serves `spec`, or the refusal of the last."""
    for build in candidates[:-1]:
        try:
            return build(spec, workspace)
        except UnsupportedError:
            continue
    return candidates[-1](spec, workspace)
