"""Runs one client request: sends it to a prefill worker and then a decode worker, and retries until it is complete."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import orjson

from baton_protocol.cluster import Fingerprint, Role
from baton_protocol.errors import ApiError
from baton_protocol.handoff import CREATED_HEADER, STATS_HEADER, RequestStats
from baton_runtime.settings.commands import RouterSettings
from baton_runtime.streaming import coalesce_chunks
from baton_server.router.metrics import RequestMetrics, RouterMetrics
from baton_server.router.parsed_request import GenerationInfo
from baton_server.router.pool import WorkerPool, pool_fingerprint
from baton_server.router.retries import Quarantine, Retries
from baton_server.router.routing import RoundRobin
from baton_server.router.worker import WorkerClient, WorkerError
from baton_server.router.worker_requests import StreamProgress, WorkerRequests

log = logging.getLogger(__name__)
Chunks = AsyncGenerator[bytes, None]

PREFETCH_BLOCKS = 16  # about 1,000 tokens; a shorter prompt is prefilled in one step, so prefetch gains nothing
MAX_CONCURRENT_PREFETCHES = 32  # limited because each needs a socket beyond the two that `FileBudget` allows a request
_STAGE_LABELS = {"prefill": "context", "decode": "generation"}  # the values of the metric label `leg`


@dataclass
class RouterState:
    """The state that all requests of a router share."""

    settings: RouterSettings
    pool: WorkerPool
    policy: RoundRobin
    metrics: RouterMetrics
    quarantine: Quarantine = field(default_factory=Quarantine)
    prefetches: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_CONCURRENT_PREFETCHES))


class Relay:
    def __init__(self, router: RouterState, path: str, fields: bytes, generation: GenerationInfo) -> None:
        self.pool, self.policy, self.metrics = router.pool, router.policy, router.metrics
        self.prefetches = router.prefetches
        self.path, self.stream, self.prefix = path, generation.stream, generation.prefix
        self.headers = {CREATED_HEADER: str(int(time.time()))}
        self.requests = WorkerRequests(fields, generation)
        self.progress = StreamProgress()
        self.retries = Retries(router.settings, router.quarantine)
        self.request_metrics = RequestMetrics(router.metrics)

        self.stage = "prefill"
        self.worker: WorkerClient | None = None  # the worker of the current stage
        self.lease: tuple[WorkerClient, str] | None = None  # the prefill worker and cache that may have a lease
        self.prefetch_worker: WorkerClient | None = None  # the decode worker, if selected during prefill
        self.fingerprint: Fingerprint | None = None  # of the model that started the output
        self.caches: set[str] = set()  # the ids of the caches already recorded as having this prompt
        self.may_skip_prefill = True

    async def output(self) -> Chunks:
        """Yield a stream's events, without `DONE`, or the chunks of a non-streaming response once it is complete."""
        outcome = "disconnected"
        try:
            while outcome != "ok":
                try:
                    async with aclosing(self._attempt()) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    outcome = "ok"
                except WorkerError as error:
                    log.warning("the %s request failed: %s", self.stage, error)
                    await self.retries.after_failure(error)
                    self.metrics.retries.labels(_STAGE_LABELS[self.stage]).inc()
                except ApiError as error:
                    await self._after_rejection(error)
        except ApiError as error:
            outcome = "failed" if error.status >= 500 else "refused"
            raise
        finally:
            self.retries.close()
            if outcome != "ok" or self.retries.failed:  # otherwise the decode worker consumed the lease
                self._release()
            self.request_metrics.finish(outcome)

    async def _after_rejection(self, error: ApiError) -> None:
        """Return if the request should be retried after a worker's 4xx, and raise the error otherwise."""
        if error.status == 409 and self.may_skip_prefill:  # the decode worker did not have the prompt cached
            self.may_skip_prefill = False
        elif error.status == 429:
            await self.retries.after_queue_full(error, self.worker)
        else:
            raise error

    @property
    def _has_begun(self) -> bool:
        return self.requests.prefilled or self.progress.events > 0

    async def _attempt(self) -> Chunks:
        """Run prefill, unless an earlier attempt completed it, and then decode."""
        await self.retries.before_attempt()
        if not self._has_begun:
            worker = await self._first_worker()
            if worker.info.role == "prefill":
                await self._prefill(worker)
        if self.requests.ended_in_prefill:
            async for chunk in coalesce_chunks(self.requests.response_from_prefill()):
                yield chunk
            return
        if self._has_begun:
            workers = await self._candidates("decode")
            if self.prefetch_worker and self.prefetch_worker in workers:
                worker = self._assign(self.prefetch_worker)
            else:
                worker = self._assign(self.policy.select_for_decode(workers))
        async with aclosing(self._decode(worker)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _first_worker(self) -> WorkerClient:
        """Select a decode worker that probably has the prompt cached or, failing that, a worker for the prefill."""
        self.requests.max_model_len = 0  # Nothing has been generated, so any worker will do.
        workers = await self._candidates("prefill", "decode")
        self.requests.max_model_len = self.pool.max_model_len
        avoided = self.retries.full | self.retries.failed
        decode_workers = [worker for worker in self.pool.ready("decode") if worker not in avoided]
        can_skip = self.may_skip_prefill and decode_workers
        if can_skip and (cached := self.policy.select_to_skip_prefill(decode_workers, self.prefix)):
            self.worker = cached  # not `_assign`: the hit is recorded only once the worker confirms it
            return cached
        return self._assign(self.policy.select_for_prefill(workers, self.prefix))

    async def _candidates(self, role: Role, *later: Role) -> list[WorkerClient]:
        """Wait until `role` and the `later` roles all have a ready worker, and return the usable workers for `role`."""
        self.worker = None
        while not (ready := self._ready(role)) or not all(self.pool.ready(need, "both") for need in later):
            await self.pool.wait(role, *later)
        if self.fingerprint is not None and self.fingerprint != pool_fingerprint(ready[0].info):
            raise ApiError(503, "The workers now serve another model than the one that began this response.")
        usable = self.retries.usable(ready)
        if not usable:
            raise ApiError(429, f"Every {role} worker's queue is full.", code="queue_full")
        return usable

    def _ready(self, role: Role) -> list[WorkerClient]:
        """The ready workers for `role`, without those that have a shorter context than this request began with.

        Those would end its output early. They get it only if no other worker comes back within `retry_seconds`.
        """
        ready = self.pool.ready(role, "both")
        long_enough = [worker for worker in ready if worker.info.max_model_len >= self.requests.max_model_len]
        return ready if ready and not long_enough and self.retries.out_of_time() else long_enough

    def _assign(self, worker: WorkerClient) -> WorkerClient:
        self.worker = worker
        cache = worker.info.cache
        if cache.id not in self.caches:
            self.caches.add(cache.id)
            self.policy.remember(cache, self.prefix)
        return worker

    async def _prefill(self, worker: WorkerClient) -> None:
        self._release()
        self.stage, self.lease = "prefill", (worker, worker.info.cache.id)
        fingerprint = pool_fingerprint(worker.info)
        body = self.requests.prefill_body(retried=bool(self.retries.failed))
        prefetch = asyncio.create_task(self._prefetch(worker)) if self.prefix.blocks >= PREFETCH_BLOCKS else None
        try:
            async with worker.post(self.path, body, self.headers) as response:
                await self.requests.read_prefill_response(worker, response.content.iter_any())
        finally:
            if prefetch:
                prefetch.cancel()
        self.fingerprint = fingerprint
        stats = self.requests.stats
        self.request_metrics.record_prompt(stats)
        # A stream's first token counts when it is sent to the client, and any other when the router learns of it.
        if self.requests.ended_in_prefill or (stats.completion_tokens and not self.stream):
            self.request_metrics.record_first_token()
        if self.requests.ended_in_prefill:
            self.request_metrics.record_tokens(stats.completion_tokens)
        else:
            self.request_metrics.start_handoff()
        self.retries.made_progress()

    async def _prefetch(self, source: WorkerClient) -> None:
        """Select the decode worker early, so that its cache can pull KV pages while the prefill is still running."""
        cache, decode_workers = source.info.cache, self.pool.ready("decode", "both")
        if all(worker.info.cache.id == cache.id for worker in decode_workers):
            return
        self.prefetch_worker = self.policy.select_for_decode(decode_workers)
        if self.prefetch_worker.info.cache.id != cache.id:
            body = orjson.dumps({"disagg_request_id": self.requests.disagg_id, "cache": cache.address})
            with suppress(WorkerError, ApiError):  # if this fails, the handoff transfers all of the pages
                async with self.prefetches:
                    await self.prefetch_worker.call("/prefetch", body)

    async def _decode(self, worker: WorkerClient) -> Chunks:
        self.stage, info, progress = "decode", worker.info, self.progress
        skips_prefill = not self._has_begun and info.role == "decode"
        body = self.requests.decode_body(progress, retried=bool(self.retries.failed), only_if_cached=skips_prefill)
        async with worker.post(self.path, body, self.headers) as response:
            self.fingerprint, content = pool_fingerprint(info), response.content
            stats = RequestStats.model_validate_json(response.headers.get(STATS_HEADER, "{}"))
            self.request_metrics.record_prompt(stats)
            if skips_prefill:
                self.metrics.prefill_skipped.inc()
                # This takes a while for a long prompt, so the first token goes out before it.
                asyncio.get_running_loop().call_soon(self.policy.remember, info.cache, self.prefix)
            if not self.stream:
                self.request_metrics.record_first_token(stats.seconds_since_first_token)
                buffered = [chunk async for chunk in content.iter_any()]  # so that a failure can still be retried
                for chunk in buffered:
                    yield chunk
                self.request_metrics.record_tokens(stats.completion_tokens)
                return
            if progress.events:
                self.metrics.resumes.inc()
            progress.begin_attempt()
            while data := await content.readany():  # read to EOF, so that the connection can be reused
                if events := progress.feed(data):
                    self.request_metrics.record_events(len(events))
                    self.request_metrics.record_tokens(progress.token_count)
                    self.retries.made_progress()
                    yield b"".join(events)
                if progress.error is not None:
                    raise worker.error(400, progress.error)
            if not progress.done:
                raise WorkerError(worker, "ended its stream early")

    def _release(self) -> None:
        if self.lease is not None:
            self.pool.release(*self.lease, self.requests.disagg_id)
            self.lease = None
