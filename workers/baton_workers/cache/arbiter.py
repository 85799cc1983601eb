"""The GPU arbiter, which lets the workers on the same GPUs use them one at a time. It runs in the cache process.

Left to the driver's time slicing, each GPU would switch between the workers on its own schedule, and every collective
would spin until all of the GPUs happened to run the same worker. `gpu_lock.py` is the workers' side.
"""

import asyncio
import logging

from baton_workers.cache.messages import AcquireGpus, ArbiterRequest, AwaitGpuWaiter, GpuLockState, ReleaseGpus

log = logging.getLogger(__name__)


class _LockRequest:
    def __init__(self, message: AcquireGpus) -> None:
        self.message = message
        self.granted: asyncio.Future[float | None] = asyncio.Future()
        self.contended: asyncio.Future[float] = asyncio.Future()
        self.revocation: asyncio.TimerHandle | None = None


class GpuArbiter:
    """A first-come, first-served lock, which is taken away from a worker that overruns its time slice by too long.

    The lock is for performance and not correctness, so a worker that was only slow may finish what it has launched.
    """

    def __init__(self) -> None:
        self._queue: dict[str, _LockRequest] = {}  # by owner. The first has the lock, and the others wait in order.
        self._revocations = 0

    def handle_request(self, owner: str, request: ArbiterRequest) -> object:
        """Return the request's result, or a future of it."""
        match request:
            case AcquireGpus():
                self._remove(owner)
                queued = self._queue[owner] = _LockRequest(request)
                self._update()
                return queued.granted
            case AwaitGpuWaiter():
                # A worker that is not in the queue has lost the lock, so it must ask again at once.
                return self._queue[owner].contended if owner in self._queue else 0.0
            case ReleaseGpus():
                self.release(owner)
                return None
        return GpuLockState([queued.message.pid for queued in self._queue.values()], self._revocations)

    def release(self, owner: str) -> None:
        self._remove(owner)
        self._update()

    def _remove(self, owner: str) -> None:
        if queued := self._queue.pop(owner, None):
            for pending in queued.granted, queued.contended, queued.revocation:
                if pending:
                    pending.cancel()

    def _update(self) -> None:
        """Grant the lock to the first worker, and start its time slice if another is waiting."""
        if not self._queue:
            return
        (owner, first), *waiting = self._queue.items()
        slice_seconds = min((queued.message.slice_seconds for _, queued in waiting), default=None)
        if not first.granted.done():
            first.granted.set_result(slice_seconds)
        if slice_seconds is not None and not first.contended.done():
            first.contended.set_result(slice_seconds)
            seconds = slice_seconds + first.message.overrun_seconds
            first.revocation = asyncio.get_running_loop().call_later(seconds, self._revoke, owner, seconds)

    def _revoke(self, owner: str, seconds: float) -> None:
        message = self._queue[owner].message
        level = logging.DEBUG if message.is_starting else logging.WARNING
        log.log(level, "process %d loses the GPU lock after keeping a worker waiting for %.1f s", message.pid, seconds)
        self._revocations += 1
        self.release(owner)
