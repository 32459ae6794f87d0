"""Asking a tensor for its DLPack capsule."""

import sys
from typing import Any


def export(tensor: Any) -> object:
    """A capsule for the tensor's own memory, never for a copy."""
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            return _export_torch(torch, tensor)
        try:
            return tensor.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # These keywords came with DLPack 1.0.
            return tensor.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise ValueError(
            f"the {type(tensor).__name__} does not share its memory ({error}): "
            "pass a dense, contiguous one in host memory"
        ) from error


def _export_torch(torch: Any, tensor: Any) -> object:
    # The memory of such a view holds other values than the view shows.
    if tensor.is_conj():
        raise ValueError("the tensor is a lazily conjugated view: use tensor.resolve_conj()")
    if tensor.is_neg():
        raise ValueError("the tensor is a lazily negated view: use tensor.resolve_neg()")
    tensor = tensor.detach()
    try:
        return torch.to_dlpack(tensor)
    except (BufferError, RuntimeError):  # DLPack has no name for some dtypes.
        if tensor.is_quantized or not tensor.is_contiguous():
            raise
        return torch.to_dlpack(tensor.reshape(-1).view(torch.uint8))
