"""Parses, validates and translates a client's request body.

The result is mostly serialized JSON, so it is cheap to pass between processes and to assemble worker requests from.
"""

import hmac
import secrets
from contextlib import suppress
from typing import Any

import msgspec
from numpy.typing import ArrayLike
from pydantic import BaseModel

from baton_protocol import exact_json, token_ids
from baton_protocol.errors import ApiError, invalid_field
from baton_protocol.handoff import HANDOFF_FIELDS
from baton_protocol.openai import ChatRequest, CompletionRequest
from baton_runtime import bodies
from baton_runtime.settings.router import RouterOptions
from baton_server.apis.endpoints import ENDPOINTS
from baton_server.apis.translation import Json
from baton_server.router.routing import PrefixHashes

MAX_TEMPLATE_VALUES = 1 << 16
MAX_VALUES_PER_TOKEN = 2  # no tokenizer fits more JSON values of a schema or a tool call into one token


class GenerationInfo(msgspec.Struct):
    """What the router needs in order to route and relay a chat or completion request."""

    prompt: bytes  # a JSON object with only the prompt: `messages`, `prompt` or `prompt_token_ids_b64`
    prefix: PrefixHashes
    choices: int
    stream: bool
    include_usage: bool
    continuous_usage: bool


class ParsedRequest(msgspec.Struct, tag=True):
    model: str | None
    fields: bytes  # the worker's request body as JSON, without the fields that `_take_generation` removes
    writer_context: bytes  # see `Translation`
    generation: GenerationInfo | None = None


def parse_request(
    path: str, raw: bytes, content_type: str, tenant: bytes | None, shrink_to: int | None = None, seed: int = 0
) -> ParsedRequest:
    """Raises `ApiError` if the body is invalid. For a large body, pass the model's context length as `shrink_to`.

    `seed` is used if the request has none.
    """
    endpoint = ENDPOINTS[path]
    bodies.check_value_count(raw)
    prompt_ids, raw = token_ids.split_prompt_array(raw) if endpoint.schema is CompletionRequest else (None, raw)
    body = bodies.parse_json(raw, content_type)
    for name in HANDOFF_FIELDS:
        if body.pop(name, None) is not None:
            raise invalid_field(name, "only routers send this field")
    request = bodies.validate(endpoint.schema, body)
    writer_context = b""
    if endpoint.translate is not None:
        translation = endpoint.translate(request, body)
        body, writer_context = translation.body, translation.writer_context
        # The messages were validated in the client's API, and the worker validates them in this form. A third time
        # would cost a long chat several milliseconds, and only `_shrink` needs the result.
        checked = body if shrink_to is not None else body | {"messages": body["messages"][-1:]}
        request = bodies.validate(ENDPOINTS[endpoint.worker_path].schema, checked)
    if shrink_to is not None:
        body = _shrink(request, shrink_to)
    if not isinstance(request, ChatRequest | CompletionRequest):
        return ParsedRequest(body.get("model"), exact_json.dumps(body), writer_context)

    if tenant is not None:
        body["cache_salt"] = tenant_salt(tenant, request.cache_salt)
    generation = _take_generation(body, request, prompt_ids)
    body["seed"] = seed if request.seed is None else request.seed  # all workers must sample alike
    return ParsedRequest(request.model, exact_json.dumps(body), writer_context, generation)


def _take_generation(body: Json, request: ChatRequest | CompletionRequest, ids: ArrayLike | None) -> GenerationInfo:
    """Remove the prompt and `stream` from `body`, since they differ between the prefill and decode requests.

    A single prompt of token ids becomes base64. `ids` are those that were split from the body, if any.
    """
    if isinstance(request, ChatRequest):
        name, prompts = "messages", 1
    else:
        name, prompts = "prompt", len(request.prompts)
        if ids is None and prompts == 1 and not isinstance(request.prompts[0], str):
            ids = request.prompts[0]
    value = body.pop(name)
    prompt = exact_json.dumps({name: value} if ids is None else {token_ids.FIELD: token_ids.encode_ids(ids)})
    body.pop("stream", None)
    return GenerationInfo(
        prompt=prompt,
        prefix=PrefixHashes.of(prompt, body),
        choices=prompts * request.n,
        stream=request.stream,
        include_usage=request.stream_options.include_usage,
        continuous_usage=request.stream_options.continuous_usage_stats,
    )


def tenant_of(api_key: str | None, settings: RouterOptions) -> bytes | None:
    """Return the secret that isolates an API key's prefix cache, or None if all clients share the prefix cache.

    A prefix hit is visible in `cached_tokens` and in the TTFT, so clients that share a cache could test guesses at each
    other's prompts. The result is the same on every router and across restarts. It depends on the cluster secret, so
    that a client of a router without API keys cannot compute another client's salt.

    Without prefix caching, each request is a tenant of its own.
    """
    if not settings.enable_prefix_caching:
        return secrets.token_bytes()
    if api_key is None or settings.share_prefix_cache:
        return None
    return hmac.digest(settings.cluster_secret.encode(), b"prefix cache tenant\0" + api_key.encode(), "sha256")


def tenant_salt(tenant: bytes, cache_salt: str) -> str:
    """Return the `cache_salt` for the workers. A client's own salt only subdivides its tenant's prefix cache."""
    return hmac.digest(tenant, cache_salt.encode(), "sha256").hex()


def _shrink(request: BaseModel, max_model_len: int) -> Json:
    """Drop unknown fields at every depth. Raises a 400 if a chat cannot fit in the context with any tokenizer.

    A worker that parses a million JSON values stalls all of its streams. After this function, the number of values in
    a chat is bounded by a small multiple of the context length. The schemas of deferred tools that no message loads are
    the exception: they are not in the prompt, so only the limits on tools and on the body's size bound them.
    """
    if isinstance(request, ChatRequest):
        if request.tool_choice == "none":
            request.tools = []
        if _count_values(request.chat_template_kwargs) > MAX_TEMPLATE_VALUES:
            raise invalid_field("chat_template_kwargs", f"there are more than {MAX_TEMPLATE_VALUES:,} values")
        at_least = _min_prompt_tokens(request)
        if at_least > max_model_len:
            message = f"This model's maximum context length is {max_model_len} tokens. "
            message += (
                f"The prompt has at least {at_least} tokens, which is at least {at_least - max_model_len} too many."
            )
            raise ApiError(400, message, param="messages", code="context_length_exceeded")
    return request.model_dump(by_alias=True, exclude_unset=True)


def _min_prompt_tokens(request: ChatRequest) -> int:
    calls = [call.function for message in request.messages for call in message.tool_calls]
    loaded = {name for message in request.messages for name in message.tool_references}
    functions = [tool.function for tool in request.tools]
    schemas = [function.parameters for function in functions if not function.defer_loading or function.name in loaded]
    arguments = [_parse_arguments(call.arguments) for call in calls]
    references = sum(len(message.tool_references) for message in request.messages)
    later_parts = sum(len(message.content[1:]) for message in request.messages if message.content)
    values = _count_values(schemas + arguments) + later_parts
    return len(request.messages) + len(calls) + references + values // MAX_VALUES_PER_TOKEN


def _parse_arguments(arguments: str | Json) -> Any:
    if isinstance(arguments, str):
        with suppress(ValueError):
            return exact_json.loads(arguments)
    return arguments


def _count_values(top: dict[str, Any] | list[Any]) -> int:
    count, unvisited = 0, [top]
    while unvisited:
        container = unvisited.pop()
        values = container.values() if isinstance(container, dict) else container
        count += len(container)
        unvisited += [value for value in values if isinstance(value, dict | list)]
    return count
