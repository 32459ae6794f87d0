"""Reducing several tensors of one rank, which are first combined into one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import towline

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,  # As with Gloo, the sum is divided by the number of ranks.
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def check(tensor: Tensor) -> None:
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        raise TypeError(f"torch cannot combine several tensors of {tensor.dtype}: pass one")


def allreduce(
    group: towline.Group, rows: Tensor, operator: str, *, timeout: float | None
) -> towline.Op[Any]:
    """`rows` holds a copy of each tensor. The result is left in the first."""
    with torch.inference_mode():
        first, *others = rows
        for other in others:
            _COMBINE[operator](first, other, out=first)
    return group.allreduce(first, op=operator, timeout=timeout)
