"""Admission control: limits on the number of requests in flight and on the total size of their bodies.

A request counts against both limits from the arrival of its headers to the end of its response.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from fastapi import Request

from baton_protocol.errors import ApiError
from baton_runtime import bodies
from baton_runtime.settings.commands import RouterSettings

MIN_UPLOAD_RATE = 16 << 10  # bytes per second
# One body may use a quarter of the free budget, so that large bodies are rejected while small ones still fit.
FREE_MEMORY_DIVISOR = 4


@dataclass(frozen=True)
class FileBudget:
    """Divides the open-file limit. A request needs two sockets, one to its client and one to its worker."""

    requests: int
    client_connections: int  # more than `requests`, so that excess requests can be sent a 429
    idle_worker_connections: int  # keep-alive connections, to all workers together

    @classmethod
    def of(cls, files: int) -> Self:
        return cls(requests=files // 3, client_connections=files // 2, idle_worker_connections=files // 6)


@dataclass
class RequestReservation:
    """One admitted request, and the body bytes that are charged to it."""

    body_bytes: int = 0


class RequestLimiter:
    def __init__(self, settings: RouterSettings, files: FileBudget) -> None:
        self.max_requests = min(settings.max_requests, files.requests)
        self._max_bytes = settings.max_bodies_mb << 20
        self._client_timeout = settings.client_timeout
        self.requests = 0
        self.body_bytes = 0

    @contextmanager
    def admit(self) -> Iterator[RequestReservation]:
        if self.requests >= self.max_requests:
            raise ApiError(429, "The router has too many requests in flight.", code="queue_full")
        reservation = RequestReservation()
        self.requests += 1
        try:
            yield reservation
        finally:
            self.requests -= 1
            self.body_bytes -= reservation.body_bytes

    async def read_body(self, request: Request, reservation: RequestReservation) -> bytes:
        """Raises a 408 if the upload stalls or stays slower than `MIN_UPLOAD_RATE`.

        Each chunk extends the deadline in proportion to its size, but never to more than `client_timeout` from now.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._client_timeout
        chunks = []
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in bodies.iter_body(request, bodies.MAX_BODY_BYTES):
                    self._reserve_bytes(reservation, len(chunk))
                    chunks.append(chunk)
                    deadline = min(deadline + len(chunk) / MIN_UPLOAD_RATE, clock() + self._client_timeout)
                    timeout.reschedule(deadline)
        except TimeoutError:
            raise ApiError(408, "The body did not arrive in time.", code="request_timeout") from None
        return b"".join(chunks)

    def _reserve_bytes(self, reservation: RequestReservation, size: int) -> None:
        used_by_others = self.body_bytes - reservation.body_bytes
        if (reservation.body_bytes + size) * FREE_MEMORY_DIVISOR > self._max_bytes - used_by_others:
            raise ApiError(429, "The router has too little free memory for a body of this size now.", code="queue_full")
        reservation.body_bytes += size
        self.body_bytes += size
