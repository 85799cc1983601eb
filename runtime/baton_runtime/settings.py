"""Every flag of the parts. A field `some_name` is the flag `--some-name` and the variable `BATON_SOME_NAME`."""

import secrets
import socket
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from baton_protocol.cluster import Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.username:
        raise ValueError("must be a URL like http://host:port")
    return url.rstrip("/")


def _fits_a_header(key: str) -> str:
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("must be printable ASCII, with no space at either end")
    return key


Url = Annotated[str, AfterValidator(base_url)]
Key = Annotated[str, Field(min_length=1), AfterValidator(_fits_a_header)]
Backend = Literal["auto", "baton", "flashinfer", "flashmla", "trtllm", "torch"]
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LeaseSettings(Settings):
    lease_seconds: float = Field(default=10, gt=0, description="how long pages wait for a decode worker to claim them")
    transport: Literal["auto", "mapped", "nixl"] = Field(
        default="auto", description="how pages come from another cache; auto maps on one host and uses NIXL between"
    )


class DrainSettings(Settings):
    drain_seconds: float = Field(default=30, ge=0, description="how long running requests get after SIGTERM")


class SpeculativeConfig(Settings):
    """The JSON of `--speculative-config`, in vLLM's words."""

    method: Literal["mtp", "ngram"]
    num_speculative_tokens: int = Field(ge=1, le=15)
    prompt_lookup_min: int = Field(default=2, ge=1, le=16)  # tokens that an ngram must match, at least and at most
    prompt_lookup_max: int = Field(default=8, ge=1, le=16)

    def __str__(self) -> str:
        return self.model_dump_json()

    @model_validator(mode="after")
    def _lookups_in_order(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(f"prompt_lookup_min is more than prompt_lookup_max, {self.prompt_lookup_max}")
        return self


def _read_speculative_config(given: object) -> object:
    try:
        return SpeculativeConfig.model_validate_json(given) if isinstance(given, str) else given
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])) from None


class ModelSettings(LeaseSettings, DrainSettings):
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
    tensor_parallel_size: int = Field(default=1, ge=1, description="ranks in a worker")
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
    speculative_config: Annotated[SpeculativeConfig | None, BeforeValidator(_read_speculative_config)] = Field(
        default=None, description='drafts to verify, as in {"method": "mtp", "num_speculative_tokens": 3}, or ngram'
    )
    stuck_seconds: float = Field(default=60, ge=1, description="a step longer than this marks a worker unhealthy")


class PartSettings(Settings):
    host: str = Field(default="127.0.0.1", description="address to listen on")
    cluster_secret: Key = Field(repr=False, description="shared by routers, workers and caches")


class PeerSettings(PartSettings):
    advertise_host: str | None = Field(default=None, description="the name that others reach this part by")

    @property
    def reachable_host(self) -> str:
        return self.advertise_host or (socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host)


class CacheSettings(LeaseSettings, PeerSettings):
    """Start a cache, which owns the pages of the workers on one device."""

    port: Port = Field(default=8200, description="port to listen on")


class WorkerSettings(ModelSettings, PeerSettings):
    """Start a worker."""

    role: Role = Field(default="both", description="which legs of a request this worker takes")
    port: Port = Field(default=8100, description="port to listen on")
    cache: str | None = Field(default=None, description="HOST:PORT of this device's cache (default: start its own)")
    router: list[Url] = Field(default=[], description="URL of a router to join; may be repeated")
    gpus: list[int] = Field(default=[], description="each rank's GPU (default: 0, 1, ...)")
    workers_per_device: int = Field(default=1, ge=1, description="workers that share this device's memory")


class GatewaySettings(DrainSettings, PartSettings):
    """What `baton serve` passes on to its router."""

    port: Port = Field(default=8000, description="port to listen on")
    api_key: Key | None = Field(default=None, repr=False, description="the bearer key that clients must send")
    cors_origin: list[str] = Field(default=[], description="an origin that browsers may call from; may be repeated")
    routing: Literal["prefix", "round-robin"] = Field(default="prefix", description="how a prompt's worker is chosen")
    max_requests: int = Field(default=4096, ge=1, description="requests in flight before the router answers 429")
    max_bodies_mb: int = Field(default=1024, ge=128, description="MiB of the bodies in flight; one may take a quarter")
    client_timeout: float = Field(default=60, gt=0, description="seconds for which a client may send or read nothing")
    keep_alive_seconds: float = Field(default=15, gt=0, description="silence after which a stream gets a keep-alive")
    worker_timeout: float = Field(default=10, ge=1, description="seconds of silence after which a part counts as hung")
    retry_seconds: float = Field(default=45, ge=0, description="how long requests wait for a lost worker's successor")
    max_retries: int = Field(default=5, ge=0, description="workers that may fail a request with no progress between")


class RouterSettings(GatewaySettings):
    """Start a router."""

    worker: list[Url] = Field(default=[], description="URL of a worker; may be repeated. Workers can also join")


class ServeSettings(GatewaySettings, ModelSettings):
    """Start a router, workers and their caches, and keep them running."""

    cluster_secret: Key = Field(
        default_factory=secrets.token_urlsafe, repr=False, description="shared by the parts (default: a random one)"
    )
    prefill: int | None = Field(default=None, ge=0, description="prefill workers (default: 1, or 0 with --colocated)")
    decode: int | None = Field(default=None, ge=0, description="decode workers (default: 1, or 0 with --colocated)")
    colocated: int = Field(default=0, ge=0, description="workers that take both legs of a request")
    prefill_tensor_parallel_size: int | None = Field(default=None, ge=1, description="ranks in a prefill worker")
    decode_tensor_parallel_size: int | None = Field(default=None, ge=1, description="ranks in a decode worker")

    @property
    def workers(self) -> list[tuple[Role, int]]:
        """Each worker's role and number of ranks."""
        usual = 0 if self.colocated else 1
        kinds: list[tuple[Role, int | None, int | None]] = [
            ("prefill", self.prefill, self.prefill_tensor_parallel_size),
            ("decode", self.decode, self.decode_tensor_parallel_size),
            ("both", self.colocated, None),
        ]
        return [
            (role, ranks or self.tensor_parallel_size)
            for role, count, ranks in kinds
            for _ in range(usual if count is None else count)
        ]

    @model_validator(mode="after")
    def _can_serve(self) -> Self:
        if not self.colocated and 0 in (self.prefill, self.decode):
            raise ValueError("--prefill and --decode must each be 1 or more, unless there is a --colocated worker")
        return self
