"""Typed messages between processes. On the socket, each is its length in four bytes and then MessagePack.

A numpy array travels as its bytes, and must be a vector of int32.
"""

import asyncio
import contextlib
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import msgpack

LENGTH = struct.Struct("<I")

T = TypeVar("T")


def _array_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array.astype(np.int32, casting="equiv", copy=False)).data


def decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind, dec_hook=lambda _, data: np.frombuffer(data, np.int32))


def frame(message: object) -> bytes:
    body = msgpack.encode(message, enc_hook=_array_bytes)
    return LENGTH.pack(len(body)) + body


async def read_frame(reader: asyncio.StreamReader, limit: int = 1 << 32) -> bytes:
    """The next message's bytes. Raises `EOFError` once the sender has gone."""
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    if length > limit:
        raise ValueError(f"a message of {length} bytes is over the limit of {limit}")
    return await reader.readexactly(length)


class Channel(Generic[T]):
    """One end of a connection, with blocking calls. Any thread may send, and one may receive messages of `kind`."""

    def __init__(self, connection: socket.socket, kind: Any) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._decoder: msgpack.Decoder[T] = decoder(kind)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """A lost peer is no error here: the receiver is the one to learn of it."""
        data = frame(message)
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def receive(self) -> T:
        """Raises `EOFError` once the peer has gone."""
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return self._decoder.decode(self._read(length))

    def __iter__(self) -> Iterator[T]:
        with contextlib.suppress(EOFError):
            while True:
                yield self.receive()

    def shut_down(self) -> None:
        """End the connection at both ends, which wakes the receiver."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._reader.close()
            self._socket.close()

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except OSError as error:
            raise EOFError(error) from None
        if len(data) < size:
            raise EOFError
        return data
