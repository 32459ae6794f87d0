"""GPU memory for the benchmarks, straight from the driver, so that they need no array library."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

import towline
from towline._gpu_arrays import Block

_OUT_OF_MEMORY = 2
_CURE = "run this where there is an NVIDIA GPU, or measure host memory"


@functools.cache
def driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(os.environ.get("TOWLINE_CUDA_LIBRARY", "").strip() or "libcuda.so.1")
    except OSError as error:
        raise towline.Unsupported(f"the CUDA driver cannot be loaded ({error}): {_CURE}") from None
    if result := library.cuInit(0):
        raise towline.Unsupported(f"the CUDA driver finds no GPU (error {result}): {_CURE}")
    return library


def _check(name: str, *arguments: object) -> None:
    if result := getattr(driver(), name)(*arguments):
        kind = MemoryError if result == _OUT_OF_MEMORY else towline.Error
        raise kind(f"{name} failed with CUDA error {result}")


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = ctypes.c_int(), c_void_p()
    _check("cuDeviceGet", byref(handle), device)
    _check("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    _check("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        _check("cuCtxPopCurrent_v2", byref(c_void_p()))


def call(name: str, *arguments: object, device: int = 0) -> None:
    with on(device):
        _check(name, *arguments)


@functools.cache
def _stream(device: int) -> c_void_p:
    stream = c_void_p()
    call("cuStreamCreateWithPriority", byref(stream), 1, 0, device=device)
    return stream


def copy(to: int, source: int, size: int, device: int = 0) -> None:
    """One copy between any two addresses, which waits for nothing else."""
    with on(device):
        _check("cuMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), _stream(device))
        _check("cuStreamSynchronize", _stream(device))


class Memory:
    """Bytes on a GPU. A slice is a view."""

    def __init__(self, size: int, device: int = 0, *, within: "tuple[Memory, int] | None" = None):
        self.nbytes, self.device, self._within = size, device, within
        self.address: int = within[0].address + within[1] if within else 0
        if not within:
            address = c_void_p()
            call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)), device=device)
            self.address = address.value or 0

    def __del__(self) -> None:
        if self.address and not self._within:
            with contextlib.suppress(Exception):  # The interpreter may be leaving.
                call("cuMemFree_v2", c_void_p(self.address), device=self.device)

    def __len__(self) -> int:
        return self.nbytes

    def __getitem__(self, part: slice) -> "Memory":
        start, stop, _ = part.indices(self.nbytes)
        return Memory(stop - start, self.device, within=(self, start))

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as a tensor does, into a new allocation."""
        return _arrived, (Block(self, Memory, self.device),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        shape, data = (self.nbytes,), (self.address, False)
        return {"version": 3, "shape": shape, "typestr": "|u1", "data": data}

    def store(self, array: NDArray[Any]) -> None:
        if array.nbytes:
            copy(self.address, array.ctypes.data, array.nbytes, self.device)

    def fetch(self) -> NDArray[np.uint8]:
        array = np.empty(self.nbytes, np.uint8)
        if array.nbytes:
            copy(array.ctypes.data, self.address, array.nbytes, self.device)
        return array


def _arrived(memory: Memory) -> Memory:
    return memory
