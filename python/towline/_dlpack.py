"""Asking a tensor for its DLPack capsule."""

import sys
from typing import Any

from towline import _core

_CUDA, _CUDA_MANAGED = 2, 13
_UNORDERED, _DEFAULT_STREAM = -1, 1


class Unheld:
    """A contiguous torch tensor in host memory, for an op that its caller waits for at once.

    As in torch's own operations, its storage is not locked against another thread's resizing,
    which would cost more than a small collective does.
    """

    __slots__ = ("_capsule", "dtype")

    def __init__(self, tensor: Any) -> None:
        check_memory(tensor)
        self._capsule, self.dtype = sys.modules["torch"].to_dlpack(tensor), tensor.dtype

    def __dlpack__(self) -> object:
        return self._capsule


def export(tensor: Any) -> object:
    """A capsule for the tensor's own memory, never for a copy.

    For CUDA memory it gives a pair: the capsule, and the stream after which it may be used. For a
    torch tensor in host memory, the pair has what hold() gives in place of the stream.
    """
    if type(tensor) is Unheld:
        return tensor.__dlpack__()
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            original = tensor.detach()
            capsule = _export_torch(torch, original)
            if tensor.is_cuda:
                return capsule, torch.cuda.current_stream(tensor.device).cuda_stream
            return capsule, hold(tensor, original)
        locate = getattr(tensor, "__dlpack_device__", None)
        kind, device = locate() if locate else (None, 0)
        if kind not in (_CUDA, _CUDA_MANAGED):
            return _ask(tensor)
        # The idle stream would also wait for the producers of all earlier buffers.
        if named := _interface(tensor).get("stream"):
            return _ask(tensor, stream=_UNORDERED), named
        # Managed memory does not say which GPU it is of.
        stream = _core._idle_stream(device) if kind == _CUDA else _DEFAULT_STREAM
        return _ask(tensor, stream=stream), stream
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"the {type(tensor).__name__} does not share its memory ({error}): "
            "pass a dense, contiguous one in CUDA or host memory"
        ) from error


def is_read_only(tensor: Any) -> bool:
    """Capsules before DLPack 1.0 cannot say so, but the CUDA array interface can."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return False
    return bool(_interface(tensor).get("data", (0, False))[1])


def _interface(tensor: Any) -> dict[str, Any]:
    try:
        return dict(tensor.__cuda_array_interface__)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return {}


def _ask(tensor: Any, **stream: int) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 0), copy=False, **stream)
    except TypeError:  # These keywords came with DLPack 1.0.
        return tensor.__dlpack__(**stream)


def hold(tensor: Any, original: Any) -> object:
    """While the result lives, torch refuses to resize the storage. `original` is tensor.detach().

    A storage that is held hides its allocator from torch, which needs that to share memory between
    processes and to order the freeing of pinned and CUDA memory after a stream. So those are not
    held.
    """
    base = sys.modules["torch"]._C.StorageBase
    if not (original.is_cpu and original.nbytes and hasattr(base, "_swap_data_ptr_")):
        return None
    storage = original.untyped_storage()
    if storage.is_shared() or original.is_pinned():
        return None
    return _core._hold(storage, tensor, original, base.__getitem__)


def restore_shape(tensor: Any, original: Any) -> None:
    """Undoes a resize that torch refused after it had changed the shape."""
    if tensor.untyped_storage() is original.untyped_storage() and not _fits(tensor):
        with sys.modules["torch"].inference_mode():  # In which every tensor may be written.
            tensor.as_strided_(original.shape, original.stride(), original.storage_offset())


def _fits(tensor: Any) -> bool:
    if not (size := tensor.nbytes):
        return True
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * step for length, step in steps)) * tensor.itemsize
    if offset := tensor.storage_offset():
        size += offset * tensor.itemsize
    return bool(size <= tensor.untyped_storage().nbytes())


def check_memory(tensor: Any) -> None:
    if not _fits(tensor):
        raise ValueError(
            "the tensor has a shape but no memory for all of it, since its storage was shrunk or "
            "could not grow: allocate it"
        )
    # A tensor that has no memory reports its offset as its address.
    offset = tensor.storage_offset() * tensor.itemsize
    if tensor.data_ptr() == offset and tensor.numel() and not tensor.is_meta:
        raise ValueError(
            f"the {type(tensor).__name__} has a shape but no memory of its own: allocate it, or "
            "pass the plain tensor that it wraps, such as a DTensor's to_local()"
        )


def _export_torch(torch: Any, tensor: Any) -> object:
    # The memory of such a view holds other values than the view shows.
    if tensor.is_conj():
        raise ValueError("the tensor is a lazily conjugated view: use tensor.resolve_conj()")
    if tensor.is_neg():
        raise ValueError("the tensor is a lazily negated view: use tensor.resolve_neg()")
    if tensor.layout is torch.strided and not tensor.is_nested:
        check_memory(tensor)
    try:
        return torch.to_dlpack(tensor)
    except (BufferError, RuntimeError):  # DLPack has no name for some dtypes.
        if tensor.is_quantized or not tensor.is_contiguous():
            raise
        return torch.to_dlpack(tensor.reshape(-1).view(torch.uint8))
