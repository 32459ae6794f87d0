"""Finding the memory of the tensors in a state."""

import dataclasses
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towline import _core, _dlpack
from towline._elements import name_of
from towline._tensors import gpu_of
from towline.weights import _dtensor
from towline.weights._arrays import Array, array_at, opaque
from towline.weights._boxes import Box
from towline.weights._gpu import GpuTensor, contiguous_strides


class Shard:
    """A box of a larger tensor: `local` is the part of a tensor of `shape` from `offsets` on."""

    __module__ = "towline.weights"

    local: Any
    """A tensor or an array."""
    offsets: tuple[int, ...]
    """Where it begins in each dimension."""
    shape: tuple[int, ...]
    """That of the whole tensor."""

    def __init__(self, local: Any, offsets: Sequence[int], shape: Sequence[int]) -> None:
        self.local = local
        self.offsets, self.shape = _integers("offsets", offsets), _integers("shape", shape)

    def __repr__(self) -> str:
        return f"<towline.weights.Shard at {self.offsets} of {self.shape}>"


def _integers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{what} must be an integer for each dimension, not {values!r}") from None


@dataclasses.dataclass(slots=True)
class Tensor:
    """One entry of a state. Unless it is empty, it has either `array` or `gpu`."""

    dtype: str
    item_size: int
    local_shape: tuple[int, ...]
    address: int = 0
    strides: tuple[int, ...] = ()
    array: Array | None = None
    gpu: GpuTensor | None = None
    hold: object = None
    """While this is kept, torch cannot move the memory."""
    name: str = ""
    shape: tuple[int, ...] = ()
    box: Box = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.local_shape) * self.item_size

    @property
    def identity(self) -> object:
        """Equal for tensors that are tied."""
        return self.address, self.strides, self.dtype, self.shape, self.box


def describe(state: Mapping[str, Any], *, writable: bool) -> list[Tensor]:
    """The caller passes the result to release() once it has done with the memory."""
    if not hasattr(state, "items"):
        raise TypeError(
            f"state must be a dict of names and tensors, not {type(state).__name__}: for a model, "
            "pass model.state_dict()"
        )
    tensors: list[Tensor] = []
    try:
        for name, value in state.items():
            if not isinstance(name, str):
                raise TypeError(f"the names of a state must be strings, and {name!r} is not")
            try:
                _add(tensors, name, value, writable)
            except (TypeError, ValueError, _core.Unsupported) as error:
                raise type(error)(f"cannot use {name!r}: {error}") from None
    except BaseException:
        release(tensors)
        raise
    return tensors


def release(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.hold = None


def _add(tensors: list[Tensor], name: str, value: Any, writable: bool) -> None:
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors and isinstance(value, dtensors.DTensor):
        local, box = _dtensor.local_part(value)
        tensors.append(tensor := _locate(local, writable))
        tensor.shape, tensor.box = tuple(value.shape), box
    elif isinstance(value, Shard):
        tensors.append(tensor := _locate(value.local, writable))
        tensor.shape, tensor.box = value.shape, _box_of(value, tensor.local_shape)
    else:
        tensors.append(tensor := _locate(value, writable))
        tensor.shape = tensor.local_shape
        tensor.box = tuple([(0, length) for length in tensor.shape])
    tensor.name = name
    if writable and tensor.nbytes and 0 in tensor.strides and _is_broadcast(tensor):
        raise ValueError("it is a broadcast view, whose elements share memory: pass a copy")


def _is_broadcast(tensor: Tensor) -> bool:
    pairs = zip(tensor.local_shape, tensor.strides, strict=True)
    return any(length > 1 and not stride for length, stride in pairs)


def _box_of(shard: Shard, local_shape: tuple[int, ...]) -> Box:
    if len(local_shape) == len(shard.offsets) == len(shard.shape):
        box = tuple((at, at + n) for at, n in zip(shard.offsets, local_shape, strict=True))
        if all(start >= 0 and stop <= n for (start, stop), n in zip(box, shard.shape, strict=True)):
            return box
    raise ValueError(
        f"a shard of shape {local_shape} at {shard.offsets} does not lie in a tensor of shape "
        f"{shard.shape}"
    )


def _locate(value: Any, writable: bool) -> Tensor:
    if hasattr(type(value), "mask") or hasattr(type(value), "get_mask"):
        raise TypeError("its mask would be lost: pass its data and its mask under two names")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _locate_torch(torch, value, writable)
    if isinstance(value, np.ndarray | np.generic):
        if writable and not value.flags.writeable:
            raise ValueError("it is read-only: pass an array that can be written")
        return _locate_numpy(np.asarray(value))
    if hasattr(value, "__cuda_array_interface__"):
        return _locate_cuda(value, writable)
    raise TypeError(
        f"it is a {type(value).__name__}: pass a torch tensor, a DTensor, a NumPy array or a "
        "Shard, or leave it out"
    )


def _locate_numpy(array: Array) -> Tensor:
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError(f"elements of type {array.dtype} are not plain bytes: use astype()")
    address = array.__array_interface__["data"][0]
    plain = array.view(opaque(array.itemsize))
    return Tensor(name_of(array.dtype), array.itemsize, array.shape, address, array.strides, plain)


def _locate_torch(torch: Any, given: Any, writable: bool) -> Tensor:
    if given.layout is not torch.strided or given.is_nested or given.is_quantized:
        raise TypeError("it is sparse, nested or quantized: pass the dense tensors that it holds")
    if given.is_meta:
        raise ValueError("it is on the meta device, and has no memory: allocate it")
    if given.is_conj() or given.is_neg():
        if writable:
            raise ValueError("it is a lazily conjugated or negated view: pass the tensor itself")
        given = given.resolve_conj().resolve_neg()
    _dlpack.check_memory(given)
    source, size = given.detach(), given.itemsize
    strides = tuple([stride * size for stride in source.stride()])
    tensor = Tensor(name_of(source.dtype), size, tuple(source.shape), source.data_ptr(), strides)
    layout = tensor.address, tensor.local_shape, strides, size
    if not tensor.nbytes:
        return tensor
    if source.is_cpu:
        tensor.hold, tensor.array = _dlpack.hold(given, source), array_at(*layout, source)
    elif gpu_of(source) is not None:
        tensor.gpu = GpuTensor(*layout, torch.cuda.current_stream(source.device), source)
    else:
        raise _core.Unsupported(f"it is on {source.device}: pass host or CUDA memory")
    return tensor


def _locate_cuda(array: Any, writable: bool) -> Tensor:
    interface = array.__cuda_array_interface__
    dtype = getattr(array, "dtype", None) or np.dtype(interface["typestr"])
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    if writable and read_only:
        raise ValueError("it is read-only: pass an array that can be written")
    strides = tuple(interface.get("strides") or contiguous_strides(shape, dtype.itemsize))
    tensor = Tensor(name_of(dtype), dtype.itemsize, shape, address, strides)
    if tensor.nbytes:
        stream = interface.get("stream")
        tensor.gpu = GpuTensor(address, shape, strides, dtype.itemsize, stream, array)
    return tensor
