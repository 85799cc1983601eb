"""What a worker does for each route, apart from HTTP. Slow text work leaves the event loop here."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from baton_protocol import token_ids
from baton_protocol.errors import ApiError
from baton_protocol.fields import refusal
from baton_protocol.handoff import Handoff
from baton_protocol.openai import (
    ChatOptions,
    ChatRequest,
    CompletionOptions,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from baton_runtime import logs
from baton_runtime.bodies import validate
from baton_workers.api.answer import Answer
from baton_workers.api.plan import Leg, Planner
from baton_workers.api.prompts import MAX_TOKENIZE_TOKENS, PromptReader
from baton_workers.engine.interface import Engine
from baton_workers.text.model_text import ModelText

# A decode worker prefills a prompt itself only if so little is missing that its running streams will not notice.
MIN_CACHED_SHARE = 0.8
MAX_MISSING_TOKENS = 256
GRAMMAR_THREADS = 4


class Service:
    def __init__(self, engine: Engine, text: ModelText, model: str) -> None:
        self._engine, self._text, self._model = engine, text, model
        self._prompts = PromptReader(text, engine.max_model_len)
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)  # their own, so slow schemas delay no other prompt

    async def answer(self, body: dict[str, Any], *, chat: bool, created: int) -> Answer:
        arrived = time.monotonic()
        if token_ids.FIELD in body and "messages" not in body and "prompt" not in body:
            leg = self._read(body, chat)  # nothing to tokenize, and the client is waiting for its first token
        else:
            leg = await asyncio.to_thread(self._read, body, chat)
        if leg.params.only_if_cached and not await self._is_cached(leg):
            raise ApiError(409, "This worker's cache lacks too much of the prompt.", code="not_cached")
        planner = Planner(leg, self._text, self._engine.max_model_len, logs.request_id.get())
        if leg.is_constrained:
            plan = await asyncio.wrap_future(self._grammar_threads.submit(copy_context().run, planner.plan))
        else:
            plan = planner.plan() if leg.is_quick_to_plan else await asyncio.to_thread(planner.plan)
        return Answer(plan, self._engine, model=self._model, created=created, arrived=arrived)

    def tokenize(self, body: dict[str, Any]) -> dict[str, Any]:
        request = validate(TokenizeRequest, body)
        self._check_model(request.model)
        tokens = self._prompts.tokenize(request)
        return {"count": len(tokens), "max_model_len": self._engine.max_model_len, "tokens": tokens}

    def detokenize(self, body: dict[str, Any]) -> dict[str, Any]:
        request = validate(DetokenizeRequest, body)
        self._check_model(request.model)
        if len(request.tokens) > (limit := max(self._engine.max_model_len, MAX_TOKENIZE_TOKENS)):
            raise refusal("tokens", f"there are {len(request.tokens)}, and the limit is {limit}")
        token_ids.checked_ids(request.tokens, self._engine.vocab_size, "tokens")
        return {"prompt": self._text.vocabulary("tokens").decode(request.tokens)}

    def _read(self, body: dict[str, Any], chat: bool) -> Leg:
        handoff = validate(Handoff, body)
        request: ChatOptions | CompletionOptions
        if handoff.disaggregated_params[0].request_type == "generation_only":
            request = validate(ChatOptions, body) if chat else validate(CompletionOptions, body)
        else:
            request = validate(ChatRequest, body) if chat else validate(CompletionRequest, body)
        self._check_model(request.model)
        if isinstance(request, ChatRequest):
            return Leg(request, handoff, self._prompts.chat(request))
        if isinstance(request, CompletionRequest):
            prompts = self._prompts.completion(request)
            del body["prompt"], request.prompt  # freeing 64k ids takes a millisecond, which the reply must not wait for
            return Leg(request, handoff, prompts)
        return Leg(request, handoff, self._prompts.handed_off(handoff, request))

    def _check_model(self, name: str | None) -> None:
        if name and name != self._model:
            raise ApiError(404, f"This server's model is {self._model}.", param="model", code="model_not_found")

    async def _is_cached(self, leg: Leg) -> bool:
        if leg.needs_prompt_logprobs:
            return False
        total = sum(len(prompt.ids) for prompt in leg.prompts)
        cached = sum([await self._engine.cached_tokens(prompt.ids, leg.request.cache_salt) for prompt in leg.prompts])
        return cached >= MIN_CACHED_SHARE * total and total - cached <= MAX_MISSING_TOKENS
