"""Page memory that several processes map: shared memory on the CPU, CUDA IPC on a GPU."""

import ctypes
import mmap
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from baton_protocol.cluster import Fingerprint
from baton_workers.cache import cuda

CPU = -1  # in place of a GPU's number
POOL_ALIGNMENT = 4096


class Block(NamedTuple):
    """Bytes to copy, as offsets into two regions."""

    target: int
    source: int
    size: int


class Shape(BaseModel):
    """A cache's memory: the latent pool and then the indexer's, with a whole replica on each device.

    Each pool ends in one more page, number `pages`, which is never handed out. Workers warm up on it.
    """

    fingerprint: Fingerprint
    pages: int
    page_bytes: tuple[int, int]  # in each pool, all layers side by side
    devices: list[int]

    def offset(self, pool: int, page: int = 0) -> int:
        latent_pool = -(-(self.pages + 1) * self.page_bytes[0] // POOL_ALIGNMENT) * POOL_ALIGNMENT
        return pool * latent_pool + page * self.page_bytes[pool]

    @property
    def size(self) -> int:
        return self.offset(1, self.pages + 1)

    def blocks(self, pages: Sequence[int], source: "Shape", source_pages: Sequence[int]) -> list[Block]:
        """The copies that fill our `pages` from another cache's. Neighbouring pages go as one block."""
        runs: list[list[int]] = []
        for ours, theirs in zip(pages, source_pages, strict=True):
            if runs and ours - runs[-1][0] == theirs - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([ours, theirs, 1])
        return [
            Block(self.offset(pool, ours), source.offset(pool, theirs), count * size)
            for pool, size in enumerate(self.page_bytes)
            for ours, theirs, count in runs
            if size
        ]


class Offer(BaseModel):
    """What a cache tells a worker or a peer that joins it."""

    cache_id: str
    address: str  # by which other caches reach it
    machine: str
    shape: Shape
    handles: list[str]  # one for each of the shape's devices
    addresses: list[int]  # in the cache's own process, for NIXL


def machine() -> str:
    """Equal in two processes that can attach each other's memory."""
    if sys.platform != "linux":
        return socket.gethostname()
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


class Region:
    """One device's replica. Without a `handle` it is allocated, and with one it is attached."""

    def __init__(self, device: int, size: int, handle: str | None = None) -> None:
        self.device, self.size = device, size
        if device != CPU:
            self.address, self.handle = (cuda.attach(device, handle), handle) if handle else cuda.allocate(device, size)
            return
        self.handle = handle or self._create_file()
        with open(self.handle, "r+b") as file:
            self.buffer = mmap.mmap(file.fileno(), size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))

    def _create_file(self) -> str:
        if sys.platform == "linux":  # a file with no name vanishes with its last user, even after SIGKILL
            path = f"/proc/{os.getpid()}/fd/{os.memfd_create('baton-cache')}"
        else:
            _, path = tempfile.mkstemp(prefix="baton-cache-")
            remove_at_end_of_input = ["sh", "-c", 'cat; rm -f "$0"', path]  # which comes however this process ends
            self._remover = subprocess.Popen(remove_at_end_of_input, stdin=subprocess.PIPE, start_new_session=True)
        os.truncate(path, self.size)
        return path

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 3}

    def copy_from(self, source: "Region", blocks: Iterable[Block]) -> None:
        copies = ((self.address + block.target, source.address + block.source, block.size) for block in blocks)
        if self.device != CPU:
            cuda.copy(self.device, copies)
        else:
            for copy in copies:
                ctypes.memmove(*copy)

    def detach(self) -> None:
        if self.device != CPU:
            cuda.detach(self.device, self.address)
        else:
            self.buffer.close()
