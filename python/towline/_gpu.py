"""The CUDA array interface: reading it, and offering it for raw GPU memory."""

import math
import operator
import sys
from typing import Any

from towline._core import _Bytes

_DEFAULT_STREAM = 1


class GpuBuffer:
    """What towline.buffer() gives for an address in GPU memory."""

    __slots__ = ("__cuda_array_interface__", "_stream", "nbytes")

    def __init__(self, address: int, size: int, stream: object) -> None:
        self.nbytes = size
        self._stream = stream  # Keeps the object, and so the CUDA stream, alive.
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "stream": _address_of(stream) or _DEFAULT_STREAM,
        }

    def __len__(self) -> int:
        return self.nbytes

    def tobytes(self) -> bytes:
        return _Bytes(self).fetch(0, self.nbytes)

    def __setitem__(self, part: slice, data: Any) -> None:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("GPU memory is assigned to by a slice without a step")
        where, source = range(self.nbytes)[part], _Bytes(data)
        if source.nbytes != len(where):
            raise ValueError(f"the slice has {len(where)} bytes, and its new value {source.nbytes}")
        _Bytes(self).store(where.start, source.fetch(0, len(where)) if source.on_gpu else source)

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a memoryview, it arrives as bytes: its address means nothing elsewhere."""
        return bytes, (self.tobytes(),)


def _address_of(stream: Any) -> int:
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # torch; CuPy.
    if not isinstance(address, int):
        raise TypeError(f"stream must be a CUDA stream or its address, not {type(stream).__name__}")
    if not 0 <= address < 2**64:
        raise ValueError(f"no CUDA stream can be at address {address}")
    return address


def describe(array: Any) -> tuple[int, int, bool, bool, int]:
    """Its address and size, whether it is read-only, whether it is contiguous, and its stream."""
    try:
        return _describe(array.__cuda_array_interface__)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the __cuda_array_interface__ of the {type(array).__name__} is of no use "
            f"({type(error).__name__}: {error}): pass a plain array"
        ) from error


def _describe(interface: dict[str, Any]) -> tuple[int, int, bool, bool, int]:
    import numpy

    shape = [operator.index(length) for length in interface["shape"]]
    dtype = numpy.dtype(interface["typestr"])
    size = math.prod(shape) * dtype.itemsize
    address, read_only = interface["data"]
    address = operator.index(address) if size else 0
    stream = interface.get("stream")
    if dtype.hasobject or interface.get("mask") is not None:
        raise ValueError("it holds objects, or has a mask")
    if min(shape, default=0) < 0 or size > sys.maxsize or (size and not 0 < address < 2**64):
        raise ValueError(f"no array of shape {tuple(shape)} can be at address {address}")
    if stream == 0:
        raise ValueError("stream 0 is ambiguous, and the interface forbids it")
    contiguous = not size or _in_c_order(shape, interface.get("strides"), dtype.itemsize)
    # Older versions name no stream, and their producers work on the default one.
    return address, size, read_only, contiguous, _address_of(stream) or _DEFAULT_STREAM


def _in_c_order(shape: list[int], strides: tuple[int, ...] | None, step: int) -> bool:
    if strides is None:
        return True
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != step:
            return False
        step *= length
    return True
