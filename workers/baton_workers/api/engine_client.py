"""The front end's client for the engine process. All of it runs on the event loop."""

import asyncio
import socket
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton_protocol.cluster import CacheInfo
from baton_protocol.errors import ApiError
from baton_runtime import logs
from baton_runtime.channel import decoder, frame, read_frame
from baton_runtime.settings.commands import WorkerSettings
from baton_workers.api import metrics
from baton_workers.cache.client import CacheClient
from baton_workers.cache.messages import EndPrefetch, GetInfo, MatchPrefix, Prefetch, RenewLeases, ResetPrefixCache
from baton_workers.engine.interface import DrainState, EngineLoad, Job, Output
from baton_workers.engine.messages import Abort, Command, EndLeases, Resume, SetDrainState, Submit, Suspend, Update
from baton_workers.parallel.ranks import Ready

RENEW_SECONDS = 0.25
MAX_UNREAD_OUTPUTS = 1024  # per request; at this many, its sequences are suspended until the client catches up


class Submission:
    """The `OutputStream` of one request. Choice `i` is the engine's sequence `first_seq_id + i`."""

    def __init__(self, engine: "EngineClient", first_seq_id: int, jobs: Sequence[Job]) -> None:
        self._engine, self._first_seq_id = engine, first_seq_id
        self._outputs: list[Output] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()
        self._unfinished = set(range(len(jobs)))
        self._suspended = False
        self.handoff_request_ids = {job.request_id for job in jobs if job.hand_off}

    async def outputs(self) -> list[Output]:
        if self._suspended:
            self._suspended = False
            self._engine.send(Resume(self._first_seq_id))
        while self._unfinished and not self._outputs:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        outputs, self._outputs = self._outputs, []
        return outputs

    def stop(self, choice: int) -> None:
        self._abort({choice})

    def close(self) -> None:
        self._abort(self._unfinished | {output.choice for output in self._outputs})

    def fail(self, error: ApiError) -> None:
        self._error = error
        self.close()

    def receive(self, output: Output) -> None:
        self._outputs.append(output)
        self._changed.set()
        if len(self._outputs) >= MAX_UNREAD_OUTPUTS and not self._suspended:
            self._suspended = True
            self._engine.send(Suspend(self._first_seq_id))
        if output.finish:
            self._mark_finished(output.choice)

    def _abort(self, choices: set[int]) -> None:
        self._outputs = [output for output in self._outputs if output.choice not in choices]
        for choice in choices:
            self._engine.send(Abort(self._first_seq_id + choice))
            if choice in self._unfinished:
                self._mark_finished(choice)

    def _mark_finished(self, choice: int) -> None:
        self._unfinished.remove(choice)
        del self._engine.live[self._first_seq_id + choice]
        self._changed.set()


class EngineClient:
    """Implements `Engine`. Cache queries and lease renewals go straight to the cache, so they never wait for a step."""

    def __init__(self, connection: socket.socket, ready: Ready, cache: CacheClient, settings: WorkerSettings) -> None:
        self.vocab_size, self.max_model_len, self.max_running = ready.vocab_size, ready.context, ready.sequences
        self.backends, self.fingerprint = ready.backends, ready.fingerprint
        self._connection, self._cache, self._blocks = connection, cache, ready.blocks
        self._capacity, self._stuck_seconds = ready.sequences + settings.max_queued, settings.stuck_seconds
        self.live: dict[int, Submission] = {}  # by the id of each unfinished sequence
        self._next_seq_id = 0
        self._running, self._last_update = 0, time.monotonic()
        self._drain_state = DrainState.SERVING
        metrics.running.set_function(lambda: self.load().running)
        metrics.waiting.set_function(lambda: self.load().waiting)

    async def connect(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
        self._tasks = [asyncio.create_task(self._read_updates(reader)), asyncio.create_task(self._renew_leases())]

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():  # otherwise the engine has died, and this process is about to exit
            self._writer.write(frame(command))

    def submit(self, jobs: Sequence[Job]) -> Submission:
        if self.live and len(self.live) + len(jobs) > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
        first_seq_id = self._next_seq_id
        self._next_seq_id += len(jobs)
        self.send(Submit.of(first_seq_id, jobs, logs.request_id.get()))
        submission = Submission(self, first_seq_id, jobs)
        self.live.update(dict.fromkeys(range(first_seq_id, self._next_seq_id), submission))
        return submission

    def end_leases(self, request_id: str) -> None:
        for submission in set(self.live.values()):
            if request_id in submission.handoff_request_ids:
                submission.fail(ApiError(409, "The request was released."))
        self.send(EndLeases(request_id))  # sent after the aborts, so that no new lease can follow it

    async def prefetch(self, request_id: str, cache_address: str) -> None:
        try:
            await asyncio.wrap_future(self._cache.ask(Prefetch(request_id, cache_address)))
        finally:
            self._cache.tell(EndPrefetch(request_id))

    async def cached_tokens(self, prompt: NDArray[np.int32], cache_salt: str) -> int:
        keys = self._blocks.keys(cache_salt, prompt, len(prompt) - 1)
        return self._blocks.tokens * await asyncio.wrap_future(self._cache.ask(MatchPrefix(keys)))

    async def reset_prefixes(self) -> None:
        await asyncio.wrap_future(self._cache.ask(ResetPrefixCache()))

    async def cache_info(self) -> CacheInfo:
        info = CacheInfo.model_validate(await asyncio.wrap_future(self._cache.ask(GetInfo())))
        metrics.observe_cache(info)
        return info

    def load(self) -> EngineLoad:
        stuck = time.monotonic() - self._last_update > self._stuck_seconds
        return EngineLoad(self._running, max(len(self.live) - self._running, 0), stuck)

    def sync_drain_state(self, own: DrainState) -> DrainState:
        self.send(SetDrainState(own))
        return self._drain_state

    async def _read_updates(self, reader: asyncio.StreamReader) -> None:
        """If this task fails or the engine stops sending updates, the worker reports itself as stuck."""
        updates = decoder(Update)
        while True:
            update: Update = updates.decode(await read_frame(reader))
            self._running, self._last_update = update.running, time.monotonic()
            self._drain_state = update.drain_state
            metrics.observe_update(update)
            for seq_id, output in update.outputs:
                if submission := self.live.get(seq_id):
                    submission.receive(output)
            for failure in update.failures:
                if submission := self.live.get(failure.seq_id):
                    submission.fail(failure.error())

    async def _renew_leases(self) -> None:
        """Keep the leases of a request's finished choices alive while its other choices are still being prefilled."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            if request_ids := {
                request_id for submission in self.live.values() for request_id in submission.handoff_request_ids
            }:
                self._cache.tell(RenewLeases(request_ids))
