"""What all of V4's layers on a rank share: back ends, groups, pools and the tables of rotary angles."""

from dataclasses import replace

from baton_kernels.arithmetic import ceil_div
from baton_kernels.compressed.choose import choose_compressed
from baton_kernels.dense.choose import choose_dense
from baton_kernels.hyper.choose import choose_hyper
from baton_kernels.indexer.choose import choose_indexer
from baton_kernels.layout import CacheLayout
from baton_kernels.mixture.choose import choose_mixture
from baton_kernels.spec import AttentionSpec
from baton_workers.models.interface import LoadOptions
from baton_workers.models.layers.rope import cos_sin
from baton_workers.models.layers.v4.config import SPARSE, Config
from baton_workers.models.layers.v4.pools import Pools


class Context:
    def __init__(self, config: Config, options: LoadOptions) -> None:
        placement = options.placement
        self.config, self.groups, self.pools = config, placement.groups, Pools(config, placement)
        self.plain_cos_sin, self.stretched_cos_sin = (
            cos_sin(rope, options.limits.context).to(placement.device) for rope in config.ropes()
        )
        self.index_spec = _index_spec(config, options)
        self.dense = choose_dense(placement.device, config.fp8)
        self.indexer = choose_indexer(self.index_spec, options.workspace)
        names = {options.decode_backend, options.prefill_backend}
        self.compressed = choose_compressed(names, self.index_spec, self.dense, self.indexer, config.fp8)
        self.hyper = choose_hyper(placement.device, config.hc_mult, config.fp8)
        self.mixture = choose_mixture(placement.device, config.fp8, float(config.swiglu_limit))

    @property
    def backends(self) -> dict[str, str]:
        return {name: getattr(self, name).name for name in ("dense", "indexer", "compressed", "hyper", "mixture")}


def _index_spec(config: Config, options: LoadOptions) -> AttentionSpec:
    """The indexer is V3.2's, and takes each entry for a token."""
    placement, dim, rope_dim = options.placement, config.head_dim, config.qk_rope_head_dim
    return AttentionSpec(
        device=placement.device,
        layout=CacheLayout(placement.cache_kind, placement.dtype, dim - rope_dim, rope_dim, config.index_head_dim),
        limits=replace(options.limits, context=ceil_div(options.limits.context, SPARSE)),
        heads=config.num_attention_heads,
        scale=dim**-0.5,
        qk_dim=dim,
        v_dim=dim,
        top_k=config.index_topk,
        index_heads=config.index_n_heads,
    )
