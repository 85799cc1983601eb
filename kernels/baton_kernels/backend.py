"""Backend selection for every operation, from the device, the shapes and a `BackendPolicy`.

GPU backends are imported only when they are selected, so the CPU path runs without Triton. An `fp8` argument says that
the model's weights are block fp8, in which case a kernel also quantizes its output for the GEMM that follows.

A batch-invariant policy gets the backends of `invariant.py`. The CPU's backends are always batch-invariant.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from baton_kernels.attention.compressed.interface import CompressedOps
from baton_kernels.attention.compressed.reference import TorchCompressed
from baton_kernels.attention.flashinfer_sm90 import FlashInferPaged, FlashInferRagged, FlashInferSparse
from baton_kernels.attention.interface import MaskedAttention, PagedAttention, RaggedAttention
from baton_kernels.attention.reference import TorchAttention, TorchMasked, TorchRagged
from baton_kernels.attention.sdpa import SdpaRagged
from baton_kernels.attention.support import LATENT_DIM, ROPE_DIM, require_gpu
from baton_kernels.attention.trtllm import TrtllmRagged, TrtllmSparse
from baton_kernels.batch import Batch
from baton_kernels.common.device import is_hopper
from baton_kernels.engram.interface import EngramOps
from baton_kernels.engram.reference import TorchEngram
from baton_kernels.gemm.interface import WEIGHT_BLOCK, GemmOps
from baton_kernels.gemm.reference import TorchGemm
from baton_kernels.hyper_connections.interface import HyperConnectionOps
from baton_kernels.hyper_connections.reference import TorchHyperConnections
from baton_kernels.indexer.interface import CandidateBlocks, CandidateIndexer, Indexer
from baton_kernels.indexer.reference import TorchCandidateIndexer, TorchIndexer
from baton_kernels.kv_cache.interface import KVCacheOps
from baton_kernels.kv_cache.layout import LayerCache
from baton_kernels.kv_cache.reference import TorchKVCacheOps
from baton_kernels.kv_cache.sliding_tables.interface import SlidingTables
from baton_kernels.kv_cache.sliding_tables.reference import TorchSlidingTables
from baton_kernels.mla.interface import MlaOps
from baton_kernels.mla.reference import UnfusedMla
from baton_kernels.moe.interface import MoeOps
from baton_kernels.moe.reference import TorchMoe
from baton_kernels.norm.interface import NormOps
from baton_kernels.norm.reference import TorchNorm
from baton_kernels.ordered_sum import reference as ordered_sum_reference
from baton_kernels.ordered_sum.interface import OrderedSum
from baton_kernels.sampling import reference as sampling_reference
from baton_kernels.sampling.interface import LogitsProcessor, Sampler
from baton_kernels.sampling.reference import TorchSampler
from baton_kernels.sampling.state.interface import SequenceStateOps
from baton_kernels.sampling.state.reference import TorchSequenceStateOps
from baton_kernels.spec import AttentionSpec, BackendPolicy, UnsupportedError
from baton_kernels.workspace import Workspace

ATTENTION_BACKENDS = ("auto", "baton", "flashinfer", "flashmla", "trtllm", "torch")

log = logging.getLogger(__name__)
T = TypeVar("T")
Build = Callable[[AttentionSpec, Workspace], T]


class Crossover(NamedTuple):
    """The sizes from which a backend is faster than our paged kernel, as measured on an H100."""

    name: str
    heads: int  # it wins with more heads than this
    tokens: int  # and with at least this many tokens in a decode step or in the average span


SM90_PREFILL = Crossover("baton-sparse-prefill", 32, 256)
DECODE_CROSSOVERS = {
    "fp8": [Crossover("flashmla", 64, 40)],
    "fp8-plain": [Crossover("flashinfer", 32, 24)],
    "unquantized": [],
}
PREFILL_CROSSOVERS = {
    "fp8": [Crossover("flashmla", 32, 256)],
    "fp8-plain": [Crossover("flashmla", 0, 128), Crossover("flashinfer", 32, 24)],
    "unquantized": [Crossover("flashmla", 16, 128)],
}


class SwitchByBatchSize:
    """Uses one backend for small steps and another for large ones."""

    def __init__(self, small: PagedAttention, large: PagedAttention, tokens: int) -> None:
        self.small, self.large, self.tokens = small, large, tokens
        self.name = f"{small.name} ({large.name} from {tokens} tokens)"

    def __call__(self, q: torch.Tensor, cache: LayerCache, batch: Batch, slots: torch.Tensor | None) -> torch.Tensor:
        large = slots is not None and len(batch) >= self.tokens * max(1, len(batch.spans))
        return (self.large if large else self.small)(q, cache, batch, slots)


def gathered_prefill_bytes(spec: AttentionSpec) -> int:
    """The workspace that a `GatheredPrefill` backend needs, or 0 if no GPU would select one for `spec`."""
    crossovers = SM90_PREFILL, *PREFILL_CROSSOVERS[spec.layout.kind]
    if not spec.top_k or all(spec.heads <= crossover.heads for crossover in crossovers):
        return 0
    return 2 * spec.limits.context * spec.layout.key_dim + 4 * spec.limits.tokens * spec.top_k


def require_supported(device: torch.device, policy: BackendPolicy) -> None:
    """Refuse a batch-invariant policy that the GPU or a named backend cannot meet."""
    if not policy.batch_invariant or device.type != "cuda":
        return
    if not is_hopper(device):
        raise UnsupportedError(f"--deterministic needs a Hopper GPU, not {torch.cuda.get_device_name(device)}")
    if others := {policy.decode, policy.prefill} - {"auto", "baton"}:
        raise UnsupportedError(f"--deterministic needs the attention backend auto or baton, not {min(others)}")


def select_gemm(device: torch.device, policy: BackendPolicy) -> GemmOps:
    if device.type != "cuda":
        return TorchGemm()
    from baton_kernels.gemm.gpu import TritonGemm
    from baton_kernels.invariant import InvariantGemm

    return (InvariantGemm if policy.batch_invariant else TritonGemm)(device)


def select_norm(device: torch.device, fp8: bool) -> NormOps:
    if device.type != "cuda":
        return TorchNorm()
    from baton_kernels.norm.gpu import TritonNorm

    return TritonNorm(device, fp8)


def select_moe(device: torch.device, policy: BackendPolicy, overlap_shared: bool = False) -> MoeOps:
    """With `overlap_shared`, a GPU runs the shared expert of a small batch on a second stream."""
    if device.type != "cuda":
        return TorchMoe(TorchGemm())
    from baton_kernels.invariant import InvariantMoe
    from baton_kernels.moe.gpu import TritonMoe

    return (InvariantMoe if policy.batch_invariant else TritonMoe)(device, overlap_shared)


def select_hyper_connections(
    device: torch.device, policy: BackendPolicy, streams: int, fp8: bool
) -> HyperConnectionOps:
    if device.type != "cuda":
        return TorchHyperConnections()
    from baton_kernels.hyper_connections.gpu import TritonHyperConnections
    from baton_kernels.invariant import InvariantHyperConnections

    return (InvariantHyperConnections if policy.batch_invariant else TritonHyperConnections)(device, streams, fp8)


def select_ordered_sum(device: torch.device) -> OrderedSum:
    if device.type != "cuda":
        return ordered_sum_reference.ordered_sum
    from baton_kernels.ordered_sum.gpu import ordered_sum

    return ordered_sum


def select_engram(device: torch.device) -> EngramOps:
    if device.type != "cuda":
        return TorchEngram()
    from baton_kernels.engram.gpu import TritonEngram

    return TritonEngram(device)


def select_kv_cache(device: torch.device) -> KVCacheOps:
    if device.type != "cuda":
        return TorchKVCacheOps()
    from baton_kernels.kv_cache.gpu import TritonKVCacheOps

    return TritonKVCacheOps()


def select_sliding_tables(device: torch.device) -> SlidingTables:
    if device.type != "cuda":
        return TorchSlidingTables()
    from baton_kernels.kv_cache.sliding_tables.gpu import TritonSlidingTables

    return TritonSlidingTables()


def select_sampler(device: torch.device) -> Sampler:
    if device.type != "cuda":
        return TorchSampler()
    from baton_kernels.sampling.gpu import TritonSampler

    return TritonSampler()


def select_logits_processor(device: torch.device) -> LogitsProcessor:
    if device.type != "cuda":
        return sampling_reference.process_logits
    from baton_kernels.sampling.gpu import process_logits

    return process_logits


def select_sequence_state(device: torch.device) -> SequenceStateOps:
    if device.type != "cuda":
        return TorchSequenceStateOps()
    from baton_kernels.sampling.state.gpu import TritonSequenceStateOps

    return TritonSequenceStateOps()


def select_indexer(spec: AttentionSpec, workspace: Workspace) -> Indexer:
    if spec.device.type != "cuda":
        return TorchIndexer(spec, workspace)
    from baton_kernels.indexer.gpu import TritonIndexer

    return TritonIndexer(spec, workspace)


def select_candidate_indexer(spec: AttentionSpec, workspace: Workspace, blocks: CandidateBlocks) -> CandidateIndexer:
    if spec.device.type != "cuda":
        return TorchCandidateIndexer(spec, workspace, blocks)
    from baton_kernels.indexer.candidates import TritonCandidateIndexer

    return TritonCandidateIndexer(spec, workspace, blocks)


def select_mla(spec: AttentionSpec, fp8: bool, norm: NormOps, cache: KVCacheOps, indexer: Indexer | None) -> MlaOps:
    """The fused kernels need Hopper, bfloat16 and DeepSeek's and GLM's MLA dimensions."""
    layout = spec.layout
    has_mla_dims = (layout.latent_dim, layout.rope_dim, layout.dtype) == (LATENT_DIM, ROPE_DIM, torch.bfloat16)
    if not (is_hopper(spec.device) and has_mla_dims and spec.v_dim % WEIGHT_BLOCK == 0):
        if spec.policy.batch_invariant and spec.device.type == "cuda":  # The unfused steps use cuBLAS.
            raise UnsupportedError(
                f"on a GPU, --deterministic needs MLA in bfloat16, with KV rows of {LATENT_DIM} + {ROPE_DIM} values"
                f" and a v_head_dim that is a multiple of {WEIGHT_BLOCK}"
            )
        return UnfusedMla(spec, norm, cache, indexer)
    from baton_kernels.invariant import InvariantMla
    from baton_kernels.mla.gpu import FusedMla

    return (InvariantMla if spec.policy.batch_invariant else FusedMla)(spec, norm, cache, indexer, fp8)


def select_compressed(spec: AttentionSpec, fp8: bool, norm: NormOps, indexer: Indexer) -> CompressedOps:
    """DeepSeek-V4's attention. One backend serves both decode and prefill."""
    automatic = "baton" if spec.device.type == "cuda" else "torch"
    names = {automatic if name == "auto" else name for name in (spec.policy.decode, spec.policy.prefill)}
    if others := names - {"baton", "torch"}:
        raise UnsupportedError(f"the backend {min(others)} does not serve DeepSeek-V4")
    if len(names) > 1:
        raise UnsupportedError("DeepSeek-V4 needs the same backend for decode and for prefill")
    if names == {"torch"}:
        return TorchCompressed(norm, indexer)
    require_gpu("baton", spec)
    from baton_kernels.attention.compressed.gpu import TritonCompressed
    from baton_kernels.invariant import InvariantCompressed

    return (InvariantCompressed if spec.policy.batch_invariant else TritonCompressed)(spec, fp8)


def select_decode(spec: AttentionSpec, workspace: Workspace) -> PagedAttention:
    return _select_paged(spec.policy.decode, spec, workspace, prefill=False)


def select_prefill(spec: AttentionSpec, workspace: Workspace) -> PagedAttention:
    return _select_paged(spec.policy.prefill, spec, workspace, prefill=True)


def select_ragged(spec: AttentionSpec, workspace: Workspace) -> RaggedAttention | None:
    """The backend for dense prefill. `auto` skips FlashInfer's, which compiles for minutes to gain a few percent."""
    if not spec.dense_context:
        return None
    if _wants_torch(spec.policy.prefill, spec):
        return TorchRagged(spec, workspace)
    candidates: dict[str, list[Build[RaggedAttention]]] = {
        "auto": [TrtllmRagged, SdpaRagged],
        "baton": [SdpaRagged],
        "flashinfer": [FlashInferRagged],
        "flashmla": [SdpaRagged],
        "trtllm": [TrtllmRagged],
    }
    return _first_supported(candidates[spec.policy.prefill], spec, workspace)


def select_masked(spec: AttentionSpec, workspace: Workspace) -> MaskedAttention | None:
    """The backend for masked prefill. If there is none, the sparse prefill backend takes those tokens too."""
    if not spec.top_k or spec.policy.batch_invariant:
        return None
    if _wants_torch(spec.policy.prefill, spec):
        return TorchMasked(spec, workspace)
    if spec.policy.prefill in ("auto", "baton"):
        from baton_kernels.attention.sm90.masked_prefill import Sm90MaskedPrefill

        with _optional():
            return Sm90MaskedPrefill(spec, workspace)
    return None


def _wants_torch(name: str, spec: AttentionSpec) -> bool:
    if name not in ATTENTION_BACKENDS:
        raise UnsupportedError(f"there is no attention backend {name!r}; choose among {', '.join(ATTENTION_BACKENDS)}")
    if name == "torch" or (name == "auto" and spec.device.type != "cuda"):
        return True
    require_gpu(name, spec)
    return False


def _select_paged(name: str, spec: AttentionSpec, workspace: Workspace, prefill: bool) -> PagedAttention:
    if _wants_torch(name, spec):
        return TorchAttention(spec, workspace)
    from baton_kernels.attention.flashmla import FlashMLADecode, FlashMLAPrefill
    from baton_kernels.attention.portable import PortableAttention
    from baton_kernels.attention.sm90.paged_fp8 import Sm90PagedAttention
    from baton_kernels.attention.sm90.sparse_prefill import Sm90SparsePrefill
    from baton_kernels.invariant import InvariantPortableAttention, InvariantSm90Attention

    if spec.policy.batch_invariant:
        invariant: list[Build[PagedAttention]] = [InvariantSm90Attention, InvariantPortableAttention]
        return _first_supported(invariant, spec, workspace)
    candidates: dict[str, list[Build[PagedAttention]]] = {
        "auto": [Sm90PagedAttention, TrtllmSparse, PortableAttention],
        "baton": [Sm90PagedAttention, PortableAttention],
        "flashinfer": [FlashInferPaged if spec.layout.kind == "fp8-plain" else FlashInferSparse],
        "flashmla": [FlashMLAPrefill if prefill else FlashMLADecode],
        "trtllm": [TrtllmSparse],
    }
    default = _first_supported(candidates[name], spec, workspace)
    for crossover in (PREFILL_CROSSOVERS if prefill else DECODE_CROSSOVERS)[spec.layout.kind]:
        if name == "auto" and spec.heads > crossover.heads:
            with _optional():
                large = _first_supported(candidates[crossover.name], spec, workspace)
                return SwitchByBatchSize(default, large, crossover.tokens)
    if prefill and name in ("auto", "baton") and spec.heads > SM90_PREFILL.heads:
        with _optional():
            return SwitchByBatchSize(default, Sm90SparsePrefill(spec, workspace), SM90_PREFILL.tokens)
    return default


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        log.info("selecting another backend: %s", error)


def _first_supported(candidates: list[Build[T]], spec: AttentionSpec, workspace: Workspace) -> T:
    """Build the first candidate that supports `spec`. If none does, the last one's error is raised."""
    for build in candidates[:-1]:
        with _optional():
            return build(spec, workspace)
    return candidates[-1](spec, workspace)
