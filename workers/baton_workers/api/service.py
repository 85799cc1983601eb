"""The logic behind a worker's routes. It decides which text processing is slow enough to leave the event loop."""

import asyncio
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from opentelemetry import trace

from baton_protocol import token_ids
from baton_protocol.errors import ApiError, invalid_field
from baton_protocol.handoff import Handoff, split_ids
from baton_protocol.openai import (
    ChatOptions,
    ChatRequest,
    CompletionOptions,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from baton_runtime import bodies, logs
from baton_runtime.bodies import validate
from baton_runtime.serial_executor import SerialExecutor
from baton_workers.api.echo import split_params
from baton_workers.api.processor import RequestProcessor, WorkerRequest
from baton_workers.api.prompts import MAX_TOKENIZE_TOKENS, PromptEncoder
from baton_workers.api.response import ResponseWriter
from baton_workers.engine.interface import Engine
from baton_workers.text.model_text import ModelText
from baton_workers.text.token_cache import TooMuchNewText

# A decode worker prefills a prompt itself only if the uncached part is too small to affect its ITL.
MIN_CACHED_FRACTION = 0.8
MAX_MISSING_TOKENS = 256
GRAMMAR_THREADS = 4
INLINE_SECONDS = 0.005  # a request with token ids that is cheaper than this is parsed on the event loop
MAX_NEW_CHARS = 1 << 16  # a prompt with more uncached text than this is tokenized apart from the cached ones
TOKENIZE_SECONDS_PER_CHAR, BASE64_SECONDS_PER_BYTE = 0.5e-6, 0.5e-9
TOKENIZER_THREADS = min(os.cpu_count() or 1, 8)  # for those prompts; the tokenizer releases the GIL
MAX_PARSED_BYTES = 1 << 20  # a larger decode request may carry prompt logprobs, which are left unparsed
MAX_JSON_DEPTH = 2 * bodies.MAX_DEPTH  # translation from another API to chat can add nesting
# Calls to /tokenize run one at a time, and cost time per byte however few tokens result, so their size is limited.
MAX_TOKENIZE_BYTES, BYTES_PER_TOKEN = 5 << 20, 8
SPAN_NAMES = {"context_only": "prefill", "generation_only": "decode", "context_and_generation": "prefill and decode"}


def _parse_json(raw: bytes) -> dict[str, Any]:
    return bodies.parse_json(raw, max_depth=MAX_JSON_DEPTH)


def _parse_body(ids: bytes | None, rest: bytes) -> dict[str, Any]:
    """Parse a request body, given the two parts from `split_ids`."""
    if ids is None:
        return _parse_json(rest)
    unparsed: dict[str, Any] = {token_ids.FIELD: ids.decode("latin-1")}
    if len(rest) > MAX_PARSED_BYTES and b'"echo":{' in rest:
        unparsed["disaggregated_params"], rest = split_params(rest)
    return _parse_json(rest) | unparsed


def _schema_of(handoff: Handoff, chat: bool) -> type[ChatOptions | CompletionOptions]:
    """A request whose prompt is in its handoff fields has only options beside them."""
    if chat:
        return ChatOptions if handoff.is_decode else ChatRequest
    return CompletionOptions if handoff.is_decode or handoff.prompt_token_ids_b64 is not None else CompletionRequest


class WorkerService:
    def __init__(self, engine: Engine, text: ModelText, names: list[str]) -> None:
        self._engine, self._text, self._model, self._names = engine, text, names[0], names
        # Each kind of slow work has its own executor, so that it cannot delay short prompts.
        self._long_prompts, self._large_uncached_requests = SerialExecutor(), SerialExecutor()
        self._uncached_prompts = itertools.cycle([SerialExecutor() for _ in range(TOKENIZER_THREADS)])
        self._large_requests, self._tokenize_calls, self._echoes = SerialExecutor(), SerialExecutor(), SerialExecutor()
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)

    async def generate(self, raw: bytes, *, chat: bool, created: int) -> ResponseWriter:
        arrived = time.monotonic()
        request = await self._parse_on_executor(raw, chat)
        trace.get_current_span().update_name(SPAN_NAMES[request.params.request_type])
        if request.params.only_if_cached and not await self._is_cached(request):
            raise ApiError(409, "This worker's prefix cache has too little of the prompt.", code="not_cached")
        processor = RequestProcessor(request, self._text, logs.request_id.get())
        if request.is_constrained:
            state = await asyncio.wrap_future(self._grammar_threads.submit(copy_context().run, processor.process))
        else:
            state = processor.process() if request.is_cheap_to_process else await asyncio.to_thread(processor.process)
        return ResponseWriter(state, self._engine, self._echoes, model=self._model, created=created, arrived=arrived)

    async def tokenize(self, raw: bytes) -> dict[str, Any]:
        bodies.check_size(len(raw), max(MAX_TOKENIZE_BYTES, BYTES_PER_TOKEN * self._engine.max_model_len))
        return await self._tokenize_calls.run(partial(self._tokenize, raw), bodies.estimate_parse_seconds(raw))

    async def detokenize(self, raw: bytes) -> dict[str, Any]:
        return await self._tokenize_calls.run(partial(self._detokenize, raw), bodies.estimate_parse_seconds(raw))

    async def _parse_on_executor(self, raw: bytes, chat: bool) -> WorkerRequest:
        """Parse and tokenize a request on the executor for requests of its cost."""
        ids, rest = split_ids(raw)
        parse, cost = partial(self._parse_request, ids, rest, chat), bodies.estimate_parse_seconds(rest)
        cost += len(ids or b"") * BASE64_SECONDS_PER_BYTE
        if ids is not None and cost < INLINE_SECONDS:
            return parse()  # nothing to tokenize, and the client is waiting for its first token
        if cost <= bodies.SHORT_BODY_SECONDS:
            return await asyncio.to_thread(parse)
        is_large = cost > bodies.LARGE_BODY_SECONDS  # such bodies share single threads, which bounds their memory
        # Only the token cache can tell an agent's next turn from a new prompt of the same length. The new prompt is
        # parsed twice, which costs little beside tokenizing it, and keeps only its body in memory while it waits.
        try:
            return await (self._large_requests if is_large else self._long_prompts).run(
                partial(parse, MAX_NEW_CHARS), cost
            )
        except TooMuchNewText as new_text:
            cost += new_text.chars * TOKENIZE_SECONDS_PER_CHAR
        return await (self._large_uncached_requests if is_large else next(self._uncached_prompts)).run(parse, cost)

    def _tokenize(self, raw: bytes) -> dict[str, Any]:
        request = validate(TokenizeRequest, _parse_json(raw))
        self._check_model(request.model)
        tokens = PromptEncoder(self._text, self._engine.max_model_len).tokenize(request)
        return {"count": len(tokens), "max_model_len": self._engine.max_model_len, "tokens": tokens}

    def _detokenize(self, raw: bytes) -> dict[str, Any]:
        request = validate(DetokenizeRequest, _parse_json(raw))
        self._check_model(request.model)
        if len(request.tokens) > (limit := max(self._engine.max_model_len, MAX_TOKENIZE_TOKENS)):
            raise invalid_field("tokens", f"there are {len(request.tokens)}, and the limit is {limit}")
        token_ids.checked_ids(request.tokens, self._engine.vocab_size, "tokens")
        return {"prompt": self._text.tokenizer("tokens").decode(request.tokens)}

    def _parse_request(
        self, ids: bytes | None, rest: bytes, chat: bool, max_new_chars: int = sys.maxsize
    ) -> WorkerRequest:
        body = _parse_body(ids, rest)
        handoff = validate(Handoff, body)
        options = validate(_schema_of(handoff, chat), body)
        self._check_model(options.model)
        max_model_len = min(self._engine.max_model_len, handoff.disaggregated_params[0].max_model_len or sys.maxsize)
        encoder = PromptEncoder(self._text, max_model_len)
        if isinstance(options, ChatRequest):
            prompts = encoder.chat(options, max_new_chars)
        elif isinstance(options, CompletionRequest):
            prompts = encoder.completion(options, max_new_chars)
            # Freeing 64k ints takes a millisecond. Do it now rather than while the response is being sent.
            del body["prompt"], options.prompt
        else:
            prompts = encoder.from_handoff(handoff, options)
        return WorkerRequest(options, handoff, prompts, max_model_len)

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._names:
            raise ApiError(404, f"This server's model is {self._model}.", param="model", code="model_not_found")

    async def _is_cached(self, request: WorkerRequest) -> bool:
        if request.needs_prompt_logprobs:
            return False
        total = sum(len(prompt.ids) for prompt in request.prompts)
        salt = request.options.cache_salt
        cached = sum([await self._engine.cached_tokens(prompt.ids, salt) for prompt in request.prompts])
        return cached >= MIN_CACHED_FRACTION * total and total - cached <= MAX_MISSING_TOKENS
