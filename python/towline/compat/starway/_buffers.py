"""Starway's rules for buffers: one dimension of bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BYTE = np.dtype(np.uint8)


def outgoing(buffer: Any) -> NDArray[np.uint8]:
    """The buffer itself, or a copy with each item converted by value."""
    if type(buffer) is not np.ndarray or buffer.ndim != 1:
        buffer = _as_vector(buffer)
    return np.ascontiguousarray(buffer, _BYTE)


def incoming(buffer: Any) -> NDArray[np.uint8]:
    array = buffer if type(buffer) is np.ndarray and buffer.ndim == 1 else _as_vector(buffer)
    if array.dtype != _BYTE or not array.flags.carray:
        raise TypeError(
            "a receive buffer must be writable, contiguous and of uint8: "
            "for a contiguous array of another type, pass its view(np.uint8)"
        )
    return array


def _as_vector(buffer: Any) -> NDArray[Any]:
    """A view of the same memory."""
    array: NDArray[Any]
    try:
        if hasattr(buffer, "__dlpack__") and not isinstance(buffer, np.ndarray):
            array = np.asarray(buffer) if hasattr(buffer, "__array__") else np.from_dlpack(buffer)
        else:
            array = np.asarray(memoryview(buffer))
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"a buffer must be a host array, not {type(buffer).__name__}") from error
    if array.ndim != 1:
        raise TypeError(f"a buffer has one dimension, not {array.ndim}: pass its reshape(-1)")
    return array
