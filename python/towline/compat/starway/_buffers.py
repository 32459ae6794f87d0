"""Starway's rules for buffers: one dimension of bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from towline.compat._gpu import gpu_array

_BYTE = np.dtype(np.uint8)


def outgoing(buffer: Any) -> Any:
    """The buffer itself, or a copy with each item converted by value."""
    if type(buffer) is not np.ndarray or buffer.ndim != 1:
        if _on_gpu(buffer):
            return buffer
        buffer = _as_vector(buffer)
    return np.ascontiguousarray(buffer, _BYTE)


def incoming(buffer: Any) -> Any:
    if type(buffer) is not np.ndarray and _on_gpu(buffer):
        return buffer
    array = buffer if type(buffer) is np.ndarray and buffer.ndim == 1 else _as_vector(buffer)
    if array.dtype != _BYTE or not array.flags.carray:
        raise TypeError(
            "a receive buffer must be writable, contiguous and of uint8: "
            "for a contiguous array of another type, pass its view(np.uint8)"
        )
    return array


def _on_gpu(buffer: Any) -> bool:
    """Nothing is converted there, so it must be a vector of bytes as it is."""
    if (array := gpu_array(buffer)) is None:
        return False
    if array.layout.ndim != 1 or array.dtype != _BYTE:
        raise TypeError("a GPU buffer has one dimension of uint8: pass a flat view of its bytes")
    return True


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
