"""The retry policy: whether a request is retried after a worker failure or a 429, and on which workers."""

import asyncio
import time

from baton_protocol.errors import RETRY_AFTER_SECONDS, ApiError
from baton_runtime.settings.commands import RouterSettings
from baton_server.router.worker import WorkerClient, WorkerError

QUARANTINE_FAILURES = 3
BACKOFF_SECONDS = 0.25  # from the second consecutive failure on, so that polls can detect other dead workers


class _RetriesExhaustedError(ApiError):
    @property
    def headers(self) -> dict[str, str]:
        return {"x-should-retry": "false"}  # or the OpenAI and Anthropic SDKs would retry and crash more workers


class Quarantine:
    """Runs requests whose workers have failed repeatedly one at a time.

    A request that crashes its worker also fails every other request in the batch, on every retry. When these requests
    run one at a time, only the one that causes the crash runs out of retries.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._owner: object = None

    async def enter(self, request: object) -> None:
        if self._owner is not request:
            await self._lock.acquire()
            self._owner = request

    def leave(self, request: object) -> None:
        if self._owner is request:
            self._owner = None
            self._lock.release()


class Retries:
    """The retry state of one request. The `after_` methods return to retry it, or raise the error for the client."""

    def __init__(self, settings: RouterSettings, quarantine: Quarantine) -> None:
        self._settings, self._quarantine = settings, quarantine
        self.failed: set[WorkerClient] = set()
        self.full: set[WorkerClient] = set()
        self._failures = 0  # worker failures since this request last made progress
        self._stalled_since: float | None = None  # when this request began to wait for a usable worker

    def usable(self, workers: list[WorkerClient]) -> list[WorkerClient]:
        """Return the workers whose queues are not full, preferring those on which this request has not failed."""
        not_full = [worker for worker in workers if worker not in self.full]
        return [worker for worker in not_full if worker not in self.failed] or not_full

    async def before_attempt(self) -> None:
        if self._failures >= QUARANTINE_FAILURES:
            queued_at = time.monotonic()
            await self._quarantine.enter(self)
            if self._stalled_since is not None:  # waiting for other requests does not count towards `retry_seconds`
                self._stalled_since += time.monotonic() - queued_at

    def made_progress(self) -> None:
        self._failures, self._stalled_since = 0, None
        self._quarantine.leave(self)

    def close(self) -> None:
        self._quarantine.leave(self)

    async def after_failure(self, error: WorkerError) -> None:
        self._quarantine.leave(self)
        self.failed.add(error.worker)
        if error.began:
            self._failures += 1
            self._stalled_since = time.monotonic()
        elif self.out_of_time():
            raise ApiError(503, "No worker accepts the request.", code="no_worker")
        if self._failures > self._settings.max_retries:
            raise _RetriesExhaustedError(
                502, f"The request's worker failed {self._failures} times in a row.", code="worker_failed"
            )
        if self._failures > 1:
            await asyncio.sleep(BACKOFF_SECONDS)

    async def after_queue_full(self, error: ApiError, worker: WorkerClient | None) -> None:
        """Handle a 429 from `worker`. None means that the queues of all workers are full."""
        if worker is not None:
            self.full.add(worker)
        elif self.failed and not self.out_of_time():
            self.full.clear()  # a request whose worker has failed waits instead of getting a 429
            await asyncio.sleep(RETRY_AFTER_SECONDS)
        else:
            raise error

    def out_of_time(self) -> bool:
        """Whether the request has waited `retry_seconds` for a usable worker. The first call may start that wait."""
        if self._stalled_since is None:
            self._stalled_since = time.monotonic()
        return time.monotonic() - self._stalled_since > self._settings.retry_seconds
