"""Buffers, as UCX-Py describes them."""

import re
from typing import Any

import numpy as np

from towline.compat._gpu import GpuArray, gpu_array


class Array:
    """Describes an object with the buffer protocol, or an array in GPU memory."""

    __slots__ = ("_gpu", "_view", "cuda", "obj")

    def __init__(self, obj: Any) -> None:
        self._gpu = gpu_array(obj)
        self.cuda = self._gpu is not None
        self._view = _view_of(obj if self._gpu is None else self._gpu.layout)
        self.obj: Any = obj.obj if isinstance(obj, memoryview) else obj

    @property
    def ptr(self) -> int:
        array = np.frombuffer(self._view, np.uint8) if self.c_contiguous else np.asarray(self._view)
        return int(array.ctypes.data)

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def readonly(self) -> bool:
        return self._view.readonly

    @property
    def itemsize(self) -> int:
        return self._view.itemsize

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape or ()

    @property
    def strides(self) -> tuple[int, ...]:
        return self._view.strides or ()

    @property
    def c_contiguous(self) -> bool:
        return self._view.c_contiguous

    @property
    def f_contiguous(self) -> bool:
        return self._view.f_contiguous

    @property
    def contiguous(self) -> bool:
        return self._view.contiguous


def _view_of(obj: Any) -> memoryview:
    try:
        return memoryview(obj)
    except ValueError:
        if not isinstance(obj, np.ndarray):
            raise
    # Dates and bfloat16 have no format in the buffer protocol.
    return obj.view(f"V{obj.itemsize}").data


def _memory(buffer: Any, nbytes: int | None = None, *, writable: bool = False) -> Any:
    """The first `nbytes` of a buffer, or all, in C order. The result has `nbytes` too."""
    if nbytes is None and type(buffer) is np.ndarray and buffer.flags.carray:
        return buffer
    if nbytes is None and (type(buffer) is bytearray or (type(buffer) is bytes and not writable)):
        return memoryview(buffer)
    if type(buffer) is Array and buffer.cuda:
        buffer = buffer.obj  # Its stream is that of this call.
    array = buffer if type(buffer) is Array else Array(buffer)
    view = array._view
    # In a format, O is a Python object, unless it is in a field's name.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise ValueError("the array holds Python objects: use a plain dtype, or pickle it")
    if writable and view.readonly:
        raise ValueError("writing to readonly buffer: pass a bytearray, or a copy of the array")
    if not view.c_contiguous:
        if not view.f_contiguous:
            raise ValueError("Array must be C or F contiguous: use numpy.ascontiguousarray()")
        view = np.asarray(view).T.data
    if nbytes is None:
        nbytes = view.nbytes
    if not 0 <= nbytes <= view.nbytes:
        raise ValueError(f"nbytes is {nbytes}, but the buffer has {view.nbytes} bytes")
    if array._gpu is not None:
        return array._gpu.ravel("K").view(np.uint8)[:nbytes]
    return view if nbytes == view.nbytes else np.frombuffer(view, np.uint8, nbytes)


def _on_gpu(memory: Any) -> bool:
    return type(memory) is GpuArray


def _bytes(memory: Any) -> Any:
    """What _memory() gave, byte by byte."""
    return memory if _on_gpu(memory) else np.frombuffer(_view_of(memory), np.uint8).data
