"""Every flag of the parts. A field `some_name` is the flag `--some-name` and the variable `BATON_SOME_NAME`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from baton_protocol.cluster import Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Backend = Literal["auto", "baton", "flashinfer", "flashmla", "trtllm", "torch"]
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LeaseSettings(Settings):
    lease_seconds: float = Field(default=10, gt=0, description="how long pages wait for a decode worker to claim them")
    transport: Literal["auto", "mapped", "nixl"] = Field(
        default="auto", description="how pages come from another cache; auto maps on one host and uses NIXL between"
    )


class ModelSettings(LeaseSettings):
    """What `baton serve` passes on to each worker."""

    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="hub name or folder")
    served_model_name: str | None = Field(default=None, description="the name in the API (default: the --model text)")
    load_format: Literal["auto", "dummy"] = Field(default="auto", description="dummy makes random weights")
    chat_template: str | None = Field(default=None, description="a Jinja file to use instead of the checkpoint's")
    trust_remote_code: bool = Field(default=False, description="run the checkpoint's own chat encoder")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto uses a GPU if there is one")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto", description="auto is bfloat16 on a GPU and float32 on the CPU"
    )
    tensor_parallel_size: int = Field(default=1, ge=1, description="ranks in a worker")
    kv_cache_dtype: Literal["fp8", "fp8-plain", "unquantized"] = Field(default="fp8", description="the cache's layout")
    kv_cache_scale: float = Field(default=1, gt=0, description="the one scale of an fp8-plain cache")
    num_pages: int | None = Field(default=None, ge=1, description="64-token pages in a cache (default: from memory)")
    max_model_len: int | None = Field(default=None, ge=2, description="longest prompt plus answer")
    max_num_batched_tokens: int | None = Field(default=None, ge=1, description="tokens in a step")
    max_num_seqs: int | None = Field(default=None, ge=1, description="sequences in a step")
    max_queued: int = Field(default=1024, ge=0, description="sequences that may wait in a worker before it answers 429")
    indexer_logits_mb: float = Field(default=512, gt=0, description="MiB of indexer scores held at one time")
    decode_backend: Backend = Field(default="auto", description="attention for decode tokens")
    prefill_backend: Backend = Field(default="auto", description="attention for prompts")
    stuck_seconds: float = Field(default=60, gt=0, description="a step longer than this marks a worker unhealthy")
    drain_seconds: float = Field(default=30, ge=0, description="how long running requests get after SIGTERM")


class PartSettings(Settings):
    host: str = Field(default="127.0.0.1", description="address to listen on")
    cluster_secret: str = Field(min_length=1, repr=False, description="shared by routers, workers and caches")


class CacheSettings(LeaseSettings, PartSettings):
    port: Port = Field(default=8200, description="port to listen on")
    advertise_host: str | None = Field(default=None, description="the name that others reach this part by")


class WorkerSettings(ModelSettings, PartSettings):
    role: Role = Field(default="both", description="which legs of a request this worker takes")
    port: Port = Field(default=8100, description="port to listen on")
    advertise_host: str | None = Field(default=None, description="the name that others reach this part by")
    cache: str | None = Field(default=None, description="HOST:PORT of this device's cache (default: start its own)")
    router: list[str] = Field(default=[], description="URL of a router to join; may be repeated")
    gpus: list[int] = Field(default=[], description="each rank's GPU (default: 0, 1, ...)")
    workers_per_device: int = Field(default=1, ge=1, description="workers that share this device's memory")
