"""Asking a tensor for its DLPack capsule."""

import sys
from typing import Any

from towline import _core

_CUDA, _CUDA_MANAGED = 2, 13
_UNORDERED, _DEFAULT_STREAM = -1, 1


def export(tensor: Any) -> object:
    """A capsule for the tensor's own memory, never for a copy.

    For CUDA memory it gives a pair: the capsule, and the stream after which it may be used.
    """
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            capsule = _export_torch(torch, tensor)
            if tensor.is_cuda:
                return capsule, torch.cuda.current_stream(tensor.device).cuda_stream
            return capsule
        locate = getattr(tensor, "__dlpack_device__", None)
        kind, device = locate() if locate else (None, 0)
        if kind not in (_CUDA, _CUDA_MANAGED):
            return _ask(tensor)
        if named := _named_stream(tensor):
            return _ask(tensor, stream=_UNORDERED), named
        # Managed memory does not say which GPU it is of.
        stream = _core._idle_stream(device) if kind == _CUDA else _DEFAULT_STREAM
        return _ask(tensor, stream=stream), stream
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"the {type(tensor).__name__} does not share its memory ({error}): "
            "pass a dense, contiguous one in CUDA or host memory"
        ) from error


def _named_stream(tensor: Any) -> Any:
    """Better than the idle stream, which waits for the producers of all earlier buffers too."""
    try:
        return tensor.__cuda_array_interface__.get("stream")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None


def _ask(tensor: Any, **stream: int) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 0), copy=False, **stream)
    except TypeError:  # These keywords came with DLPack 1.0.
        return tensor.__dlpack__(**stream)


def _is_freed(tensor: Any) -> bool:
    return bool(tensor.numel() and not tensor.untyped_storage().nbytes())


def _export_torch(torch: Any, tensor: Any) -> object:
    # The memory of such a view holds other values than the view shows.
    if tensor.is_conj():
        raise ValueError("the tensor is a lazily conjugated view: use tensor.resolve_conj()")
    if tensor.is_neg():
        raise ValueError("the tensor is a lazily negated view: use tensor.resolve_neg()")
    # DLPack would give such a view its offset for an address.
    if tensor.layout == torch.strided and tensor.storage_offset() and _is_freed(tensor):
        raise ValueError("the tensor has a shape but no memory: allocate it")
    tensor = tensor.detach()
    try:
        return torch.to_dlpack(tensor)
    except (BufferError, RuntimeError):  # DLPack has no name for some dtypes.
        if tensor.is_quantized or not tensor.is_contiguous():
            raise
        return torch.to_dlpack(tensor.reshape(-1).view(torch.uint8))
