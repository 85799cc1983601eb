"""One request's way through the workers: its legs, and what is done when one of them fails."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import orjson

from baton_protocol import chunks
from baton_protocol.cluster import Fingerprint, Role
from baton_protocol.errors import RETRY_AFTER_SECONDS, ApiError
from baton_protocol.handoff import CREATED_HEADER, HANDOFF_FIELDS, RequestType, split_ids
from baton_protocol.openai import ChatRequest, CompletionRequest
from baton_runtime.settings import RouterSettings
from baton_server.router.metrics import Metrics
from baton_server.router.pool import Pool, identity
from baton_server.router.routing import Prefix, RoundRobin
from baton_server.router.transcript import Transcript
from baton_server.router.worker import LegError, Worker

SUSPECT_STRIKES = 3
BACKOFF_SECONDS = 0.25  # from the second failure in a row on: time for the polls to find what else is down

log = logging.getLogger(__name__)
Pieces = AsyncGenerator[bytes, None]


@dataclass
class Shared:
    """What the requests of one router have in common."""

    settings: RouterSettings
    pool: Pool
    policy: RoundRobin
    metrics: Metrics
    in_flight: int = 0
    # A request that kills its worker takes its whole batch along, retry after retry. So requests that failed
    # SUSPECT_STRIKES times go one at a time, and only the guilty one runs out of retries.
    quarantine: asyncio.Lock = field(default_factory=asyncio.Lock)


class _GaveUp(ApiError):
    @property
    def headers(self) -> dict[str, str]:
        return {"x-should-retry": "false"}  # OpenAI's SDKs would send it again, to kill more workers


class Relay:
    def __init__(
        self, shared: Shared, path: str, body: dict[str, Any], request: ChatRequest | CompletionRequest
    ) -> None:
        self.shared, self.pool, self.policy, self.metrics = shared, shared.pool, shared.policy, shared.metrics
        self.path, self.request = path, request
        self.body = body | {"seed": secrets.randbits(63) if request.seed is None else request.seed}
        self.prompt_field = "messages" if isinstance(request, ChatRequest) else "prompt"
        self.choices = request.n * (1 if isinstance(request, ChatRequest) else len(request.prompts))
        self.prefix = Prefix.of(body, self.prompt_field)
        self.headers = {CREATED_HEADER: str(int(time.time()))}
        self.arrived = self.last_event = time.monotonic()

        self.transcript = Transcript()
        self.context: dict[str, Any] | None = None  # the prefill worker's reply
        self.ids: orjson.Fragment | None = None  # its base64, which is never parsed
        self.handed_off: float | None = None  # when it came, until the first event
        self.disagg_id = ""
        self.lease: tuple[Worker, str] | None = None  # the worker and cache that may hold pages under `disagg_id`
        self.identity: Fingerprint | None = None  # of the model that began the answer
        self.caches: set[str] = set()  # that were given the prompt
        self.may_skip_prefill = True
        self.leg = "context"

        self.worker: Worker | None = None
        self.full: set[Worker] = set()
        self.failed: set[Worker] = set()
        self.strikes = 0  # workers that failed under this request since it last made progress
        self.stalled: float | None = None  # since when it has found no worker to run on
        self.quarantined = False

    async def answer(self) -> Pieces:
        """A stream's events, or a whole response as one piece. Raises `ApiError` only before the first piece."""
        if self.shared.in_flight >= self.shared.settings.max_requests:
            self.metrics.requests.labels("refused").inc()
            raise ApiError(429, "The router has too many requests in flight.", code="queue_full")
        self.shared.in_flight += 1
        outcome = "disconnected"
        try:
            finished = False
            while not finished:
                try:
                    async with aclosing(self._attempt()) as pieces:
                        async for piece in pieces:
                            yield piece
                    finished = True
                except LegError as error:
                    await self._after_failure(error)
                except ApiError as error:
                    await self._after_refusal(error)
            outcome = "ok"
            self.metrics.latency.observe(time.monotonic() - self.arrived)
        except ApiError as error:
            outcome = "failed" if error.status >= 500 else "refused"
            if not self.transcript.events:
                raise
            log.warning("the stream ends in an error: %s", error.message)
            yield chunks.event(error.body)
        finally:
            self.shared.in_flight -= 1
            self._leave_quarantine()
            if outcome != "ok" or self.failed:  # else the decode worker took the lease
                self._release()
            self.metrics.requests.labels(outcome).inc()
        if self.request.stream:
            yield chunks.DONE

    async def _attempt(self) -> Pieces:
        """The legs that are still to be run."""
        if self.strikes >= SUSPECT_STRIKES and not self.quarantined:
            self.quarantined = await self.shared.quarantine.acquire()
        if self.context is None and not self.transcript.events:
            worker = await self._first_worker()
            if worker.info.role == "prefill":
                await self._context_leg(worker)
        if self.context is not None and all(choice["finish_reason"] for choice in self.context["choices"]):
            yield self._without_decode(self.context)
            return
        if self.context is not None or self.transcript.events:
            worker = self._take(self.policy.for_decode(await self._candidates("decode")))
        async with aclosing(self._generation_leg(worker)) as pieces:
            async for piece in pieces:
                yield piece

    async def _first_worker(self) -> Worker:
        workers = await self._candidates("prefill", "decode")
        decoders = [worker for worker in self.pool.ready("decode") if worker not in self.full]
        if self.may_skip_prefill and decoders and (holder := self.policy.shortcut(decoders, self.prefix)):
            self.worker = holder  # its cache is not credited with the prompt before it has agreed
            return holder
        return self._take(self.policy.for_prompt(workers, self.prefix))

    async def _candidates(self, role: Role, *later: Role) -> list[Worker]:
        """Workers for a leg, once the legs after it can be served too. Those that never failed us come first."""
        while not all(self.pool.ready(need, "both") for need in (role, *later)):
            await self.pool.wait(role, *later)
        ready = self.pool.ready(role, "both")
        if self.identity is not None and self.identity != identity(ready[0].info):
            raise ApiError(503, "The workers now serve another model than the one that began this answer.")
        with_room = [worker for worker in ready if worker not in self.full]
        if not with_room:
            self.worker = None
            raise ApiError(429, f"Every {role} worker's queue is full.", code="queue_full")
        return [worker for worker in with_room if worker not in self.failed] or with_room

    def _take(self, worker: Worker) -> Worker:
        self.worker, cache = worker, worker.info.cache
        if cache.id not in self.caches:
            self.caches.add(cache.id)
            self.policy.remember(cache.id, cache.pages_total, self.prefix)
        return worker

    def _params(self, request_type: RequestType, disagg_id: str) -> dict[str, Any]:
        return {"request_type": request_type, "disagg_request_id": disagg_id, "retried": bool(self.failed)}

    async def _context_leg(self, worker: Worker) -> None:
        self._release()
        self.leg, self.disagg_id, self.lease = "context", secrets.token_hex(16), (worker, worker.info.cache.id)
        params = self._params("context_only", self.disagg_id) | {"return_prompt_token_ids_b64": True, "ids_first": True}
        body = self.body | {"stream": False, "disaggregated_params": params}
        serving = identity(worker.info)
        ids, rest = split_ids(await worker.call(self.path, body, self.headers))
        if "error" in (reply := orjson.loads(rest)) or ids is None:
            raise worker.error(400, rest)
        self.ids = orjson.Fragment(b'"%b"' % ids)
        self.context, self.handed_off, self.identity = reply, time.monotonic(), serving
        self._made_progress()

    def _without_decode(self, context: dict[str, Any]) -> bytes:
        """The answer to a request whose first tokens ended it."""

        def public(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in fields.items() if name not in HANDOFF_FIELDS}

        response = public(context) | {"choices": [public(choice) for choice in context["choices"]]}
        if not self.request.stream:
            return orjson.dumps(response)
        self.metrics.first_token.observe(time.monotonic() - self.arrived)
        return b"".join(chunks.as_stream(response, self.request))

    def _generation_body(self, only_if_cached: bool) -> dict[str, Any]:
        delivered = [self.transcript.tokens[choice] for choice in range(self.choices)]
        if self.context is None:
            params = self._params("context_and_generation", secrets.token_hex(16))
            extra = {"resume_tokens": delivered} if self.transcript.events else {"only_if_cached": only_if_cached}
            return self.body | {"disaggregated_params": params | extra}
        common = self._params("generation_only", self.disagg_id) | {"ctx_usage": self.context["usage"]}
        each = [
            choice["disaggregated_params"]
            | common
            | ({"first_gen_tokens": tokens, "delivered_tokens": len(tokens)} if tokens else {})
            for choice, tokens in zip(self.context["choices"], delivered, strict=True)
        ]
        return {
            "prompt_token_ids_b64": self.ids,
            **{name: value for name, value in self.body.items() if name != self.prompt_field},
            "disaggregated_params": each[0] if len(each) == 1 else each,
        }

    async def _generation_leg(self, worker: Worker) -> Pieces:
        self.leg, info, transcript = "generation", worker.info, self.transcript
        skips_prefill = self.context is None and not transcript.events and info.role == "decode"
        async with worker.post(self.path, self._generation_body(skips_prefill), self.headers) as content:
            self.identity = identity(info)
            if skips_prefill:
                self.metrics.prefill_skipped.inc()
                self.policy.remember(info.cache.id, info.cache.pages_total, self.prefix)
            if not self.request.stream:
                yield await content.read()
                return
            self.metrics.resumes.inc(transcript.events > 0)
            transcript.begin_leg()
            while data := await content.readany():  # to the very end, or the connection could not be used again
                if events := transcript.feed(data):
                    self._note_events(len(events))
                    yield b"".join(events)
                if transcript.error is not None:
                    raise worker.error(400, transcript.error)
            if not transcript.done:
                raise LegError(worker, "ended its stream early")

    def _note_events(self, count: int) -> None:
        now = time.monotonic()
        if self.transcript.events == count:
            self.metrics.first_token.observe(now - self.arrived)
            if self.handed_off is not None:
                self.metrics.handoff.observe(now - self.handed_off)
            self.last_event, count = now, count - 1
        for _ in range(count):
            self.metrics.inter_token.observe((now - self.last_event) / count)
        self.last_event = now
        if self.stalled is not None:
            self._made_progress()

    def _made_progress(self) -> None:
        self.strikes, self.stalled = 0, None
        self._leave_quarantine()

    def _leave_quarantine(self) -> None:
        if self.quarantined:
            self.quarantined = False
            self.shared.quarantine.release()

    def _out_of_time(self) -> bool:
        self.stalled = self.stalled or time.monotonic()
        return time.monotonic() - self.stalled > self.shared.settings.retry_seconds

    async def _after_failure(self, error: LegError) -> None:
        """Return to try again, or raise what the client is told."""
        log.warning("the %s leg failed: %s", self.leg, error)
        self._leave_quarantine()
        self.failed.add(error.worker)
        if error.began:
            self.strikes, self.stalled = self.strikes + 1, time.monotonic()
        elif self._out_of_time():
            raise ApiError(503, "No worker takes the request.", code="no_worker")
        if self.strikes > self.shared.settings.max_retries:
            raise _GaveUp(502, f"The request's worker failed {self.strikes} times in a row.", code="worker_failed")
        self.metrics.retries.labels(self.leg).inc()
        if self.strikes > 1:
            await asyncio.sleep(BACKOFF_SECONDS)

    async def _after_refusal(self, error: ApiError) -> None:
        """Return to try again, or raise the error."""
        if error.status == 409 and self.may_skip_prefill:
            self.may_skip_prefill = False
        elif error.status == 429 and self.worker is not None:
            self.full.add(self.worker)
        elif error.status == 429 and self.failed and not self._out_of_time():
            self.full.clear()  # a request that a worker had already accepted waits for room
            await asyncio.sleep(RETRY_AFTER_SECONDS)
        else:
            raise error

    def _release(self) -> None:
        if self.lease is not None:
            self.pool.release(*self.lease, self.disagg_id)
            self.lease = None
