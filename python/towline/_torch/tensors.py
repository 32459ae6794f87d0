"""Between torch's tensors and the contiguous host memory that a Group works on."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
# Pairs of a caller's tensor and the memory from which it is filled, once the op has ended.
Copies = list[tuple[Tensor, Tensor]]

_OWNERS = (Tensor, torch.nn.Parameter)  # Other classes may only wrap the memory.
_TYPES = {
    *(torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}


def source(tensor: Tensor) -> Tensor:
    """The tensor if it can be read where it is, or else a copy."""
    if (
        type(tensor) in _OWNERS
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    ):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def target(tensor: Tensor, copies: Copies) -> Tensor:
    """The tensor if it can be read and written where it is, or else a copy that goes back."""
    stand_in = source(tensor)
    if stand_in is not tensor:
        if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError("an expanded tensor cannot be filled: use tensor.clone()")
        copies.append((tensor, stand_in))
    return stand_in


def joined_source(tensors: Tensors) -> Tensor:
    _check_types(tensors)
    return torch.cat([source(tensor).detach().view(-1) for tensor in tensors])


def joined_target(tensors: Tensors, copies: Copies) -> Tensor:
    _check_types(tensors)
    total = sum(tensor.numel() for tensor in tensors)
    return shared_out(torch.empty(total, dtype=tensors[0].dtype, device="cpu"), tensors, copies)


def shared_out(whole: Tensor, tensors: Tensors, copies: Copies) -> Tensor:
    ends = accumulate(tensor.numel() for tensor in tensors)
    for tensor, end in zip(tensors, ends, strict=True):
        copies.append((tensor, whole[end - tensor.numel() : end].view(tensor.shape)))
    return whole


def copy_back(copies: Copies) -> None:
    with torch.inference_mode():  # The only mode in which every tensor may be written.
        for tensor, stand_in in copies:
            tensor.copy_(stand_in)


def plain(tensor: Tensor) -> Tensor:
    """A contiguous tensor as a type that a Group knows, for moving it."""
    if tensor.dtype in _TYPES:
        return tensor
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def numeric(tensor: Tensor, operator: str) -> Tensor:
    """A contiguous tensor as a type that a Group knows, for reducing it."""
    if tensor.dtype in _TYPES:
        return tensor
    if tensor.is_complex() and operator in ("sum", "avg"):
        return torch.view_as_real(tensor.detach())
    raise TypeError(f"towline has no {operator} of {tensor.dtype}: convert the tensor to float32")


def counts(sizes: Sequence[int], whole: Tensor) -> list[int] | None:
    """Scales the sizes of `whole`'s parts, in any unit, to its elements. None if all are equal."""
    if len(set(sizes)) <= 1:
        return None
    unit = whole.numel() // sum(sizes)
    return [size * unit for size in sizes]


def _check_types(tensors: Tensors) -> None:
    if len(types := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise ValueError(f"the tensors of a list must have one dtype, not {sorted(types)}")
