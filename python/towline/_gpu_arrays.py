"""How arrays on a GPU are pickled, so that their bytes go from GPU to GPU.

A library has to give only two things: an array's bytes as a buffer, and a function that allocates
such a buffer in the receiver. The bytes travel at the end of the object's message, which arrives in
GPU memory of towline's where it can. They are then copied once more, into the library's memory.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

from towline import _core

Allocate: TypeAlias = Callable[[int, int], Any]
"""Gives a buffer of that size, for bytes that their sender has on the GPU of that number."""


class Block(_core._Bytes):
    """Bytes on a GPU, as its stream will have left them. It arrives as what `allocate` gives."""

    __slots__ = ("__weakref__", "allocate", "gpu")

    allocate: Allocate
    gpu: int

    def __new__(cls, flat: object, allocate: Allocate, gpu: int) -> Self:
        self = super().__new__(cls, flat)
        self.allocate, self.gpu = allocate, gpu
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For other picklers than towline's."""
        return filled, (self.allocate, self.gpu, self.on_host())

    def on_host(self) -> Any:
        import numpy

        copy = numpy.empty(self.nbytes, numpy.uint8)
        self.fetch_into(0, copy.data)
        return copy

    def copy(self) -> Any:
        """On a GPU, or in host memory if that has no room. It waits for the stream."""
        try:
            flat = self.allocate(self.nbytes, self.gpu)
        except (MemoryError, RuntimeError):  # CuPy's, and torch's.
            return self.on_host()
        copy = Block(flat, self.allocate, self.gpu)
        if copy.device != self.device:  # All blocks of a message are on one GPU.
            return self.on_host()
        copy.store(0, self)
        return copy


class Tail(NamedTuple):
    """The last bytes of a message, which have arrived on a GPU.

    `held` has that memory, and is empty once the bytes are in `place`, at the message's end.
    """

    held: list[_core._Bytes]
    place: memoryview | bytes

    def move_to_host(self) -> None:
        for memory in self.held.copy():
            memory.fetch_into(0, self.place)
        self.held.clear()


class Part(NamedTuple):
    """A block in a tail."""

    tail: Tail
    start: int
    size: int

    def now(self) -> Any:
        if held := self.tail.held.copy():
            return held[0].part(self.start, self.size)
        return self.tail.place[self.start : self.start + self.size]


def filled(allocate: Allocate, gpu: int, data: Any) -> Any:
    """`data` is on a GPU or on the host. The copy has ended on return, for every stream."""
    part = data if type(data) is Part else None
    size = part.size if part else _core._Bytes(data).nbytes
    flat = None
    with contextlib.suppress(MemoryError, RuntimeError):  # CuPy's, and torch's.
        flat = allocate(size, gpu)
    if flat is None:  # Our own buffers may be what fills the GPU.
        if part:
            part.tail.move_to_host()
        _core._trim_gpu()
        flat = allocate(size, gpu)
    _core._Bytes(flat).store(0, part.now() if part else data)
    return flat


def is_cupys(kind: type) -> bool:
    return kind.__name__ == "ndarray" and kind is getattr(sys.modules.get("cupy"), "ndarray", None)


def reduce_cupy(array: Any) -> Any:
    """Like CuPy's own way, it arrives in C order on the current GPU."""
    cupy = sys.modules["cupy"]
    if cupy.cuda.runtime.is_hip or not array.size or array.dtype.fields:
        return NotImplemented
    with array.device:
        flat = cupy.ascontiguousarray(array).reshape(-1).view("u1")
        block = Block(flat, _allocate_cupy, array.device.id)
    return _cupy_array, (block, array.shape, array.dtype)


def _allocate_cupy(size: int, _gpu: int) -> Any:
    cupy = importlib.import_module("cupy")
    try:
        return cupy.empty(size, "u1")
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise _core.Unsupported(
            f"the object has an array on a GPU, and CuPy can use none in this process ({error}): "
            "have the sender pass array.get()"
        ) from None


def _cupy_array(flat: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return type(flat)(shape, dtype, flat.data)
