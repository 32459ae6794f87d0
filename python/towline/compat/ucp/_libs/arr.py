"""Buffers, as UCX-Py describes them."""

import re
from types import SimpleNamespace
from typing import Any

import numpy as np


class Array:
    """Describes an object with the buffer protocol or `__cuda_array_interface__`."""

    __slots__ = ("_view", "cuda", "obj")

    def __init__(self, obj: Any) -> None:
        self.cuda = hasattr(obj, "__cuda_array_interface__")
        self._view = _view_of(_stand_in(obj) if self.cuda else obj)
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


class _GpuBytes:
    """A run of an array's bytes in GPU memory, which is sliced like a memoryview."""

    def __init__(self, owner: Any, start: int, nbytes: int) -> None:
        interface = owner.__cuda_array_interface__
        address, self.readonly = interface["data"]
        self._owner, self.nbytes = owner, nbytes
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address + start, self.readonly),
            "shape": (nbytes,),
            "typestr": "|u1",
            "stream": interface.get("stream"),
        }

    def __getitem__(self, part: slice) -> "_GpuBytes":
        start, stop, _ = part.indices(self.nbytes)
        return _GpuBytes(self, start, stop - start)


def _stand_in(obj: Any) -> Any:
    """An array with the same address and layout, for their sake alone: it must never be read."""
    interface = obj.__cuda_array_interface__
    address, readonly = interface["data"]
    layout = {key: interface.get(key) for key in ("shape", "strides", "typestr")}
    host = {**layout, "data": (address or 1, readonly), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=host))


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
    if array.cuda:
        return _GpuBytes(array.obj, 0, nbytes)
    return view if nbytes == view.nbytes else np.frombuffer(view, np.uint8, nbytes)


def _on_gpu(memory: Any) -> bool:
    return type(memory) is _GpuBytes


def _bytes(memory: Any) -> Any:
    """What _memory() gave, byte by byte."""
    return memory if _on_gpu(memory) else np.frombuffer(_view_of(memory), np.uint8).data
