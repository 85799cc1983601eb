"""The cache's socket: who may connect, and what is released when they go. `client.py` has the wire format."""

import asyncio
import contextlib
import hmac
from collections import Counter
from typing import Any

import orjson

from baton_runtime import lifetime
from baton_runtime.settings import CacheSettings
from baton_workers.cache.client import CONNECT_SECONDS, CacheError, line, tune
from baton_workers.cache.memory import CPU, Shape
from baton_workers.cache.service import Cache

LONGEST_LINE = 8 << 20
EXPIRY_INTERVAL_SECONDS = 0.25
GPU_GRACE_SECONDS = 1.0  # a killed process's socket may close before the driver has stopped its kernels


class CacheServer:
    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._socket = lifetime.bind(settings.host, settings.port)
        self._address = f"{settings.reachable_host}:{self._socket.getsockname()[1]}"
        self._cache: Cache | None = None
        self._connections: Counter[str] = Counter()  # a worker has one for each rank

    async def run(self) -> None:
        await asyncio.start_server(self._serve, sock=self._socket, limit=LONGEST_LINE)
        while True:
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)
            if self._cache:
                self._cache.ledger.expire()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            tune(writer.get_extra_info("socket"))
            owner = await self._authenticate(reader)
            if owner is None:
                writer.write(line([0, None, "the cluster secret is wrong"]))
                with contextlib.suppress(OSError, ValueError):  # closing over unread input would lose that line
                    await asyncio.wait_for(reader.readline(), CONNECT_SECONDS)
                return
            self._connections[owner] += 1
            try:
                async for message in reader:
                    if message.endswith(b"\n"):  # else the sender died in mid-line
                        self._answer(writer, owner, *orjson.loads(message))
            except OSError:
                pass
            finally:
                await self._leave(owner)

    async def _authenticate(self, reader: asyncio.StreamReader) -> str | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            greeting = orjson.loads(await asyncio.wait_for(reader.readline(), CONNECT_SECONDS))
            if hmac.compare_digest(greeting["secret"].encode(), self._settings.cluster_secret.encode()):
                return str(greeting["owner"])
        return None

    async def _leave(self, owner: str) -> None:
        self._connections[owner] -= 1
        if not self._connections[owner]:
            del self._connections[owner]
            if self._cache:
                if CPU not in self._cache.offer.shape.devices:
                    await asyncio.sleep(GPU_GRACE_SECONDS)
                self._cache.drop(owner)

    def _answer(self, writer: asyncio.StreamWriter, owner: str, number: int, name: str, arguments: list[Any]) -> None:
        def reply(result: Any, error: str | None = None) -> None:
            if number and not writer.is_closing():
                writer.write(line([number, result, error]))

        def reply_later(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                reply(None)
            elif task.exception():
                reply(None, repr(task.exception()))
            else:
                reply(task.result())

        try:
            if self._cache is None:
                if name != "join":
                    raise CacheError("no worker has joined this cache yet")
                self._cache = Cache(self._settings, self._address, Shape(**arguments[0]))
            result = self._cache.operations[name](owner, *arguments)
        except (CacheError, OSError) as error:
            reply(None, str(error))
            return
        if isinstance(result, asyncio.Task):
            result.add_done_callback(reply_later)
        else:
            reply(result)
