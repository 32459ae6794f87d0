"""GPU arrays of any library, for the layers that reshape and slice their buffers."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

import towline

_CUDA, _CUDA_MANAGED = 2, 13
_DEFAULT_STREAM = 1
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # From DLPack's codes to NumPy's.


class GpuArray:
    """As much of a NumPy array as the layers use. Copies wait for the array's stream.

    `layout` has the same address, shape and type, for their sake alone: it must never be read.
    """

    def __init__(self, layout: Any, stream: int | None, owner: object) -> None:
        self.layout, self._stream, self._owner = layout, stream, owner
        self.dtype, self.flags = layout.dtype, layout.flags
        self.size, self.nbytes, self.readonly = layout.size, layout.nbytes, not self.flags.writeable
        self.__cuda_array_interface__ = {**layout.__array_interface__, "stream": stream}

    def _with(self, layout: Any) -> "GpuArray":
        return GpuArray(layout, self._stream, self._owner)

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, part: slice) -> "GpuArray":
        return self._with(self.layout[part])

    def __setitem__(self, part: slice, data: Any) -> None:
        if self.readonly:
            raise ValueError("the GPU array is read-only: pass a writable one")
        self[part]._memory()[:] = on_host(data)

    def view(self, dtype: Any) -> "GpuArray":
        return self._with(self.layout.view(dtype))

    def ravel(self, order: str) -> "GpuArray":
        """Always in the order of its memory, which is NumPy's "K"."""
        if not self.flags.forc:
            raise ValueError("a GPU array must be C or F contiguous: pass a contiguous copy")
        return self._with((self.layout if self.flags.c_contiguous else self.layout.T).reshape(-1))

    def _memory(self) -> memoryview:
        return towline.buffer(self.layout.ctypes.data, self.nbytes, stream=self._stream)


def on_host(array: Any) -> Any:
    """A copy of a flat GpuArray, or anything else as it is."""
    if type(array) is not GpuArray:
        return array
    return np.frombuffer(array._memory().tobytes(), array.dtype)


def gpu_array(obj: Any) -> GpuArray | None:
    """None unless `obj` is in GPU memory."""
    if isinstance(obj, np.ndarray):
        return None
    try:
        interface = obj.__cuda_array_interface__
    except (AttributeError, KeyError, RuntimeError, TypeError):  # Each library has its refusal.
        interface = None
    capsule = None
    if not (interface and interface.get("stream")) and _has_gpu_dlpack(obj):
        # The export makes the default stream wait for the array's own.
        exporter = obj.detach() if getattr(obj, "requires_grad", False) else obj
        with _device_of(exporter):
            capsule = exporter.__dlpack__(stream=_DEFAULT_STREAM)
        interface = interface or _interface_of(capsule)
    if not interface:
        return None
    address, readonly = interface["data"]
    layout = {key: interface.get(key) for key in ("shape", "strides", "typestr")}
    layout |= {"data": (address or 1, readonly), "version": 3}
    host = SimpleNamespace(__array_interface__=layout)
    return GpuArray(np.asarray(host), interface.get("stream"), (obj, capsule))


def _device_of(obj: Any) -> Any:
    """torch exports a tensor only while its device is the current one."""
    torch = sys.modules.get("torch")
    return torch.cuda.device_of(obj) if torch and torch.is_tensor(obj) else nullcontext()


def _has_gpu_dlpack(obj: Any) -> bool:
    locate = getattr(obj, "__dlpack_device__", None)
    return locate is not None and locate()[0] in (_CUDA, _CUDA_MANAGED)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def _interface_of(capsule: object) -> dict[str, Any]:
    """The capsule is not consumed, so it keeps the memory until it is collected."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)
    tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    size, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise ValueError("the GPU array's elements are not whole bytes: pass a view of its bytes")
    steps = tensor.strides[: tensor.dimensions] if tensor.strides else None
    return {
        "data": (tensor.data + tensor.offset, False),
        "shape": tuple(tensor.shape[: tensor.dimensions]),
        "strides": tuple(step * size for step in steps) if steps else None,
        "typestr": f"={_KINDS.get(tensor.code, 'V') if tensor.lanes == 1 else 'V'}{size}",
    }
