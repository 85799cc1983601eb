"""A connection to a cache. The wire is one line of JSON a message.

-> {"secret": ..., "owner": ...}                  first
-> [number, operation, arguments]                 number 0 wants no reply
<- [number, result, error]
"""

import contextlib
import itertools
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

import orjson

from baton_workers.cache.memory import Offer, Shape
from baton_workers.cache.ticket import Ticket

CONNECT_SECONDS = 5.0
TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class CacheError(Exception):
    """The cache refused an operation, and the message says why."""


def line(message: Any) -> bytes:
    return orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)


def tune(connection: socket.socket) -> None:
    """Send at once, and notice a host that vanishes without closing: its pages are held until someone does."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in TCP_OPTIONS.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


class CacheClient:
    """Safe to use from any thread. The owner's pages are released when its last connection closes."""

    def __init__(self, address: str, secret: str, owner: str) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS)
        self._socket.settimeout(None)
        tune(self._socket)
        self._socket.sendall(line({"secret": secret, "owner": owner}))
        self._secret, self._advertised = secret, address
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._replies: dict[int, Future[Any]] = {}
        self._lost: Exception | None = None
        self.closed: Future[None] = Future()
        threading.Thread(target=self._read, name="cache-client", daemon=True).start()

    def ask(self, operation: str, *arguments: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()  # the cache will act on it whether or not the caller still waits
        with self._lock:
            if self._lost:
                reply.set_exception(self._lost)
                return reply
            number = next(self._numbers)
            self._replies[number] = reply
            self._send([number, operation, arguments])
        return reply

    def call(self, operation: str, *arguments: Any) -> Any:
        return self.ask(operation, *arguments).result()

    def tell(self, operation: str, *arguments: Any) -> None:
        with self._lock:
            self._send([0, operation, arguments])

    def join(self, wanted: Shape) -> Offer:
        """A worker's first call. The first worker to make it decides the cache's shape."""
        offer = Offer(**self.call("join", wanted.model_dump()))
        self._advertised = offer.address
        return offer

    def lease(self, hold: int, request_id: str, digest: str) -> str:
        """Turn a hold into a lease, and return its sealed ticket. The name is ours, so the handoff does not wait."""
        name, issued = secrets.token_urlsafe(16), time.time()
        self.tell("lease", hold, name, request_id, digest)
        return Ticket(self._advertised, name, issued).seal(self._secret)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the reader reports the loss
            self._socket.sendall(line(message))

    def _read(self) -> None:
        lost: Exception = ConnectionError("the cache closed the connection")
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
            for message in lines:
                number, result, error = orjson.loads(message)
                if not number:
                    lost = CacheError(error)
                elif error:
                    self._replies.pop(number).set_exception(CacheError(error))
                else:
                    self._replies.pop(number).set_result(result)
        with self._lock:
            self._lost = lost
            self._socket.close()
        for reply in self._replies.values():
            reply.set_exception(lost)
        self.closed.set_result(None)
