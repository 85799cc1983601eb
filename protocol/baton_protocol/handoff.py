"""The fields that the router adds to an OpenAI request to split it into a prefill request and a decode request.

The field names are TensorRT-LLM's, in which "context" means prefill and "generation" means decode.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton_protocol import chunks
from baton_protocol.openai import MAX_CHOICES, TokenId, TokenIds
from baton_protocol.schema import Schema

HANDOFF_FIELDS = ("disaggregated_params", "prompt_token_ids_b64", "prompt_token_ids")  # clients may not send these
CREATED_HEADER = "x-baton-created"  # the response's `created` time, which must be the same on every worker
STATS_HEADER = "x-baton-stats"  # a `RequestStats`, on each successful response but an `ids_first` one
IDS_FIRST = b'{"prompt_token_ids_b64":"'  # the start of an `ids_first` response and of a request with token ids
LINE_END = b"\n"  # separates the choices of an `ids_first` response, if there are several

RequestType = Literal["context_only", "generation_only", "context_and_generation"]
Handle = Annotated[str, Field(max_length=1024)]  # limited because it is forwarded to the cache process
RequestId = Annotated[int, Field(ge=0, lt=2**64)] | Handle


class PromptDetails(Schema):
    cached_tokens: int = Field(default=0, ge=0)


class PrefillUsage(Schema):
    prompt_tokens: int = Field(ge=0)
    prompt_tokens_details: PromptDetails = Field(default_factory=PromptDetails)


class RequestStats(Schema):
    """Token counts and timings, sent in a header so that the router does not have to parse the response body."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # set only for a non-streaming response
    queued_seconds: float | None = None  # the wait for a slot; None if the request continues an earlier one
    seconds_since_first_token: float = 0  # lets the router compute the TTFT of a non-streaming response


class Echo(Schema):
    """What a response repeats about its prompt, which a decode worker cannot compute."""

    text: str  # With `logprobs`, this is what `echo=true` puts before a completion.
    logprobs: dict[str, list[Any]] | None = None
    prompt_logprobs: list[Any] | None = None


class DisaggregatedParams(Schema):
    request_type: RequestType
    disagg_request_id: RequestId | None = None
    retried: bool = False  # if so, `cached_tokens` is 0, because an earlier attempt may have cached the prompt
    max_model_len: int | None = Field(default=None, ge=2)  # the router's limit, which may be below this worker's own

    # The prefill request (context_only).
    return_prompt_token_ids_b64: bool = False
    # Send the token ids while the prefill still runs. A later failure is then a 200 whose body has `error`.
    ids_first: bool = False

    # The decode request (generation_only) has one of these objects for each choice, from the prefill response.
    first_gen_tokens: TokenIds = Field(default_factory=list)
    # For each of those tokens, its logprob and the top logprobs.
    first_gen_log_probs: list[tuple[float, list[tuple[TokenId, float]]]] = Field(default_factory=list)
    ctx_request_id: RequestId | None = None
    encoded_opaque_state: Handle | None = None  # the lease on the prompt's KV pages
    prompt_span: tuple[int, int] | None = None  # this choice's slice of the token ids; None means all of them
    in_reasoning: bool = False  # the prompt ends inside a reasoning block
    echo: Echo | None = None  # sent only with the first choice of each prompt; the others share it
    ctx_usage: PrefillUsage | None = None
    delivered_tokens: int = Field(default=0, ge=0)  # how many of `first_gen_tokens` the client already has

    # Prefill and decode on one worker (context_and_generation).
    only_if_cached: bool = False  # respond with 409 unless nearly all of the prompt is in the prefix cache
    resume_tokens: list[TokenIds] = Field(default_factory=list)  # for each choice, the tokens already streamed


class Handoff(Schema):
    """The handoff fields of a request body. A plain OpenAI request has none, and is served by one worker."""

    disaggregated_params: Annotated[
        list[DisaggregatedParams],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(lambda params: [params] if isinstance(params, dict) else params),
    ] = Field(default_factory=lambda: [DisaggregatedParams(request_type="context_and_generation")])
    prompt_token_ids_b64: str | None = None
    prompt_token_ids: TokenIds | None = None

    @property
    def is_decode(self) -> bool:
        return self.disaggregated_params[0].request_type == "generation_only"


class ReleaseRequest(Schema):
    disagg_request_id: RequestId


class PrefetchRequest(Schema):
    """Tells a decode worker where a request is being prefilled, so that its cache can start to pull the KV pages."""

    disagg_request_id: RequestId
    cache: Handle  # its address


def ids_frame(ids_b64: str) -> bytes:
    """Start a JSON object with the prompt's token ids as its first field. `closing_frames` completes it."""
    return IDS_FIRST + ids_b64.encode() + b'",'


def closing_frames(fields: dict[str, Any]) -> Iterator[bytes]:
    """Complete the object that `ids_frame` started. `fields` must not be empty."""
    pieces = chunks.response_parts(fields, LINE_END)
    yield next(pieces).removeprefix(b"{")
    yield from pieces


def split_ids(raw: bytes) -> tuple[bytes | None, bytes]:
    """Split the leading base64 token ids, if any, from the rest of a JSON object. This is faster than parsing it."""
    end = raw.find(b'"', len(IDS_FIRST)) if raw.startswith(IDS_FIRST) else -1
    if end < 0 or raw[end : end + 3] != b'","' or raw.find(b"\\", 0, end) >= 0:
        return None, raw
    return raw[len(IDS_FIRST) : end], b"{" + raw[end + 2 :]
