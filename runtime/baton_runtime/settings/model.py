"""Which model is served, and with what sizes and kernels."""

from typing import Literal

from pydantic import Field

from baton_runtime.settings.base import DrainSettings
from baton_runtime.settings.cache import LeaseSettings
from baton_runtime.settings.layout import RankSettings
from baton_runtime.settings.speculation import Speculation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Backend = Literal["auto", "baton", "flashinfer", "flashmla", "trtllm", "torch"]


class ModelSettings(RankSettings, LeaseSettings, DrainSettings):
    """What `baton serve` passes on to each worker."""

    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="hub name or folder")
    served_model_name: str | None = Field(default=None, description="the name in the API (default: the --model text)")
    load_format: Literal["auto", "dummy"] = Field(default="auto", description="dummy makes random weights")
    chat_template: str | None = Field(default=None, description="a Jinja file to use instead of the checkpoint's")
    trust_remote_code: bool = Field(default=False, description="has no effect: a checkpoint's code never runs")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto uses a GPU if there is one")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="auto is bfloat16 on a GPU and float32 on the CPU"
    )
    kv_cache_dtype: Literal["fp8", "fp8-plain", "unquantized"] = Field(default="fp8", description="the cache's layout")
    kv_cache_scale: float = Field(default=1, gt=0, description="the one scale of an fp8-plain cache")
    num_pages: int | None = Field(
        default=None, ge=1, description="pages of 64 tokens, or V4's 256 (default: from memory)"
    )
    max_model_len: int | None = Field(default=None, ge=2, description="longest prompt plus answer")
    max_num_batched_tokens: int | None = Field(default=None, ge=1, description="tokens in a step")
    max_num_seqs: int | None = Field(default=None, ge=1, description="sequences in a step")
    max_queued: int = Field(default=1024, ge=0, description="sequences that may wait in a worker before it answers 429")
    indexer_logits_mb: float = Field(default=512, gt=0, le=2**20, description="MiB of indexer scores held at one time")
    decode_backend: Backend = Field(default="auto", description="attention for decode tokens")
    prefill_backend: Backend = Field(default="auto", description="attention for prompts")
    speculative_config: Speculation = Field(
        default=None, description='drafts to verify, as in {"method": "mtp", "num_speculative_tokens": 3}, or ngram'
    )
    stuck_seconds: float = Field(default=60, ge=1, description="a step longer than this marks a worker unhealthy")
