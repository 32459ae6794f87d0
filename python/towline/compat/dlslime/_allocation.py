"""GPU memory that the layer allocates, where DLSlime allocates fabric memory.

towline reaches ordinary GPU memory from other processes and hosts, so that is what this is.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

_live: weakref.WeakValueDictionary[bytes, "Allocation"] = weakref.WeakValueDictionary()


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(os.environ.get("TOWLINE_CUDA_LIBRARY", "").strip() or "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"allocating GPU memory needs NVIDIA's driver: {error}") from None


def _call(function: str, *args: Any) -> None:
    if code := getattr(_driver(), function)(*args):
        _driver().cuGetErrorName(code, ctypes.byref(name := ctypes.c_char_p()))
        raise RuntimeError(f"{function} failed: {(name.value or b'error %d' % code).decode()}")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextlib.contextmanager
def _on_gpu(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


class Allocation:
    """It is freed when the last pool that holds it lets go."""

    address = 0

    def __init__(self, gpu: int, length: int) -> None:
        if length <= 0:
            raise ValueError(f"an allocation's length must be positive, not {length}")
        self.gpu, self.length, self.key = gpu, length, secrets.token_bytes(16)
        with _on_gpu(gpu):
            address = ctypes.c_uint64()
            _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(length))
            self.address = address.value
        _live[self.key] = self

    def __del__(self) -> None:
        if self.address:
            # The driver refuses at exit and in a forked child, where nothing is left to free.
            with contextlib.suppress(RuntimeError), _on_gpu(self.gpu):
                _call("cuMemFree_v2", ctypes.c_uint64(self.address))


def find(key: bytes) -> Allocation:
    if (allocation := _live.get(key)) is None:
        raise RuntimeError(
            "the allocation was freed, or is another process's, which towline does not map: "
            "pass its entry to register_remote_memory_region(), and read or write it"
        )
    return allocation
