"""The few CUDA driver calls that sharing memory takes.

torch's own sharing would load torch into the cache process, and leaves files in /dev/shm when a process is killed.
"""

import ctypes
import functools
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 64)]


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)  # a failure here shows in the next call
    return driver


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise OSError(f"{name}: {(text.value or b'unknown error').decode()}")


@functools.cache
def _context(gpu: int) -> c_void_p:
    device, context = ctypes.c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def _call_on(gpu: int, name: str, *arguments: Any) -> None:
    _call("cuCtxSetCurrent", _context(gpu))
    _call(name, *arguments)


def allocate(gpu: int, size: int) -> tuple[int, str]:
    """The new memory's address, and the handle by which another process attaches it."""
    address, handle = c_uint64(), _IpcHandle()
    _call_on(gpu, "cuMemAlloc_v2", byref(address), c_size_t(size))
    _call("cuIpcGetMemHandle", byref(handle), address)
    return address.value, bytes(handle).hex()


def attach(gpu: int, handle: str) -> int:
    address, opened = c_uint64(), _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _call_on(gpu, "cuIpcOpenMemHandle_v2", byref(address), opened, LAZY_ENABLE_PEER_ACCESS)
    return address.value


def detach(gpu: int, address: int) -> None:
    _call_on(gpu, "cuIpcCloseMemHandle", c_uint64(address))


def copy(gpu: int, blocks: Iterable[tuple[int, int, int]]) -> None:
    """Copy each (to, from, size). Nothing is still in flight when this returns or raises."""
    try:
        for target, source, size in blocks:
            _call_on(gpu, "cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), None)
    finally:
        _call_on(gpu, "cuCtxSynchronize")
