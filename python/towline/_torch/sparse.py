"""Summing sparse tensors, by gathering every rank's entries."""

import functools
from typing import Any

import torch

import towline
from towline._torch.tensors import Staging, Tensors


def allreduce(
    group: towline.Group, tensors: Tensors, staging: Staging, *, timeout: float | None
) -> towline.Op[Any]:
    """Blocks, since the ranks must learn each other's numbers of entries before they send them."""
    with staging.as_caller():
        mine = functools.reduce(torch.add, (tensor.cpu() for tensor in tensors)).coalesce()
    label = f"sparse {mine.dtype} of shape {tuple(mine.shape)}, sparse_dim {mine.sparse_dim()}"
    parts = [mine.indices().T.contiguous(), mine.values().resolve_conj().contiguous()]
    lengths = torch.empty(group.size, dtype=torch.int64, device="cpu")
    length = lengths.new_tensor([len(parts[0])])
    group.allgather(length, lengths, label=label, timeout=timeout).wait()
    rows = lengths.tolist()
    indices, values = wholes = [part.new_empty(sum(rows), *part.shape[1:]) for part in parts]
    for part, whole in zip(parts, wholes, strict=True):
        counts = [count * part.shape[1:].numel() for count in rows]
        group.allgather(part, whole, counts=counts, timeout=timeout).wait()
    total = torch.sparse_coo_tensor(
        indices.T, values, mine.shape, device="cpu", check_invariants=True
    ).coalesce()
    # A sparse tensor adopts what is copied into it, and autograd refuses inference tensors.
    for tensor in tensors:
        with staging.as_caller(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(total)
    return towline.gather([])
