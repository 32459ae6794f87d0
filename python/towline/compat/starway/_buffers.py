"""Starway's rules for buffers: one dimension of bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from towline.compat._gpu import gpu_array

_BYTE = np.dtype(np.uint8)


def outgoing(buffer: Any) -> Any:
    """Returns the buffer itself, or as Starway does, a copy with its numbers cast to uint8."""
    if type(buffer) is not np.ndarray or buffer.ndim != 1:
        if _on_gpu(buffer):
            return buffer
        convertible = hasattr(buffer, "__dlpack__")
        buffer = _as_vector(buffer)
        if buffer.dtype != _BYTE and not convertible:
            raise TypeError("only arrays and tensors are converted: pass memoryview(...).cast('B')")
    # Starway takes what DLPack can describe, which leaves out long doubles and swapped bytes.
    if buffer.dtype.kind not in "biuf" or buffer.itemsize > 8 or not buffer.dtype.isnative:
        raise TypeError(
            f"items of {buffer.dtype} cannot be converted to uint8: "
            "to send their bytes, pass the array's view(np.uint8)"
        )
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
    """Whether the buffer is in GPU memory. Such a buffer is never converted."""
    if (array := gpu_array(buffer)) is None:
        return False
    if array.layout.ndim != 1 or array.dtype != _BYTE:
        raise TypeError("a GPU buffer has one dimension of uint8: pass a flat view of its bytes")
    return True


def _as_vector(buffer: Any) -> NDArray[Any]:
    """Returns a one-dimensional NumPy view of the buffer's memory."""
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
