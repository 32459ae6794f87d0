"""Where an object's tensors lie in its region, and in the memory of a receiver.

The region has one piece of each storage, from the first byte that a tensor uses to the last. A
receiver allocates one storage for each, and reads only the ranges that are used, end to end. So
tensors that share memory travel once and share it again, and each keeps its strides.

An object may have many thousands of views, so the work for each one is done on arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from towline.ray import _pages

Integers = NDArray[np.int64]

ALIGNMENT = 16  # Of a range in its storage, on both sides. No element is larger.


class Form(NamedTuple):
    """All that is known of a tensor but its place."""

    dtype: Any
    shape: Any
    strides: tuple[int, ...]
    requires_grad: bool

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        return int(1 + sum((length - 1) * stride for length, stride in steps)) * self.itemsize

    @property
    def nbytes(self) -> int:
        return int(self.shape.numel()) * self.itemsize

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def is_contiguous(self) -> bool:
        like = torch.empty_strided(self.shape, self.strides, device="meta")
        return bool(like.is_contiguous())


@dataclass
class Layout:
    forms: list[Form]
    storages: list[tuple[int, str]]  # The size and the type of device, in the receiver.
    blocks: Integers  # To read the region into those storages, taken as one buffer.
    # One entry for each tensor.
    form: Integers
    storage: Integers
    offset: Integers  # In its storage in the receiver, in elements.
    source: Integers  # In the region, in bytes.

    def shapes_and_dtypes(self) -> list[tuple[Any, Any]]:
        """Equal entries are one object, which Ray pickles once."""
        pairs = [(form.shape, form.dtype) for form in self.forms]
        return [pairs[index] for index in self.form.tolist()]

    def allocate(self) -> list[Tensor]:
        storages = [torch.empty(n, dtype=torch.uint8, device=device) for n, device in self.storages]
        for storage in storages:
            _pages.prepare_fresh(storage)
        return storages

    def tensors_in(self, storages: list[Tensor]) -> list[Tensor]:
        typed: dict[tuple[int, Any], Tensor] = {}
        tensors = []
        places = zip(self.form.tolist(), self.storage.tolist(), self.offset.tolist(), strict=True)
        # Autograd is not to take them for views, since the program knows of no base.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for form, storage, offset in places:
                dtype, shape, strides, requires_grad = self.forms[form]
                if (base := typed.get((storage, dtype))) is None:
                    base = typed[storage, dtype] = storages[storage].view(dtype)
                tensors.append(base.as_strided(shape, strides, offset))
                if requires_grad:
                    tensors[-1].requires_grad_()
        return tensors

    def blocks_for_contiguous(self) -> Integers | None:
        """To read into a list of contiguous tensors. None if the sources are not contiguous."""
        if not all(form.is_contiguous for form in self.forms):
            return None
        sizes = np.array([form.nbytes for form in self.forms], np.int64)[self.form]
        return np.stack([_starts(sizes), self.source, sizes], axis=1)[sizes > 0]


def describe(tensors: Sequence[Tensor]) -> tuple[Layout, list[Tensor]]:
    """Gives the layout of at least one tensor, and the pieces of their region."""
    forms, storages, (form, storage, elements) = _survey(tensors)
    if spoilt := [index for index, each in enumerate(forms) if each.extent > each.nbytes]:
        copied = np.isin(form, spoilt).tolist()  # Sending their gaps could cost far more.
        return describe(
            [_packed(t) if copy else t for t, copy in zip(tensors, copied, strict=True)]
        )
    itemsize, extent = np.array([(each.itemsize, each.extent) for each in forms])[form].T
    start = np.where(extent > 0, elements * itemsize, 0)
    low, high = np.full(len(storages), np.iinfo(np.int64).max), np.zeros(len(storages), np.int64)
    np.minimum.at(low, storage[extent > 0], start[extent > 0] // ALIGNMENT * ALIGNMENT)
    np.maximum.at(high, storage, start + extent)
    low = np.minimum(low, high)
    pieces = list(map(_piece, storages, low.tolist(), high.tolist()))

    within = np.where(extent > 0, start - low[storage], 0)
    range_of, owner, begin, length = _used_ranges(storage, within, extent, high - low)
    padded = _aligned(length)
    local, sizes = _starts(padded), np.zeros(len(storages), np.int64)
    np.add.at(sizes, owner, padded)
    piece_at = _starts(high - low)
    offset = local[range_of] - _starts(sizes)[storage] + within - begin[range_of]
    layout = Layout(
        forms,
        [(size, each.device.type) for size, each in zip(sizes.tolist(), storages, strict=True)],
        np.stack([local, piece_at[owner] + begin, length], axis=1)[length > 0],
        form,
        storage,
        offset // itemsize,
        piece_at[storage] + within,
    )
    return layout, pieces


def _survey(tensors: Sequence[Tensor]) -> tuple[list[Form], list[Any], Integers]:
    """Gives the distinct forms and storages, and for each tensor their indexes and its offset."""
    forms: dict[tuple[Any, ...], int] = {}
    storages: dict[Any, int] = {}
    facts: list[int] = []
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ValueError(
                "the tensor transport towline moves no sparse, nested or quantized tensor: return "
                "its dense parts, or use a method without tensor_transport"
            )
        if tensor.is_conj() or tensor.is_neg():  # Its memory holds other values than it shows.
            tensor = _packed(tensor)
        form = tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
        facts += (
            forms.setdefault(form, len(forms)),
            storages.setdefault(tensor.untyped_storage(), len(storages)),
            tensor.storage_offset(),
        )
    return [Form(*form) for form in forms], list(storages), np.array(facts).reshape(-1, 3).T


def _packed(tensor: Tensor) -> Tensor:
    """A contiguous copy. It goes by bytes, since torch cannot copy every type."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    copy = plain.unsqueeze(-1).view(torch.uint8).contiguous().view(tensor.dtype).squeeze(-1)
    return copy.requires_grad_(tensor.requires_grad)


def _piece(storage: Any, low: int, high: int) -> Tensor:
    if storage.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"the tensor transport towline moves no tensor on {storage.device}: return tensor.cpu()"
        )
    if high > storage.nbytes():
        raise ValueError("a tensor is larger than its storage: was that freed or resized?")
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, low, [high - low])


def _used_ranges(
    storage: Integers, within: Integers, extent: Integers, piece_sizes: Integers
) -> tuple[Integers, Integers, Integers, Integers]:
    """Merges the tensors' ranges where they touch. Gives the index of each tensor's range, and for
    each range its storage, its start in that one's piece, and its length."""
    apart = _starts(_aligned(piece_sizes) + ALIGNMENT)  # So that no two pieces touch.
    first = apart[storage] + within // ALIGNMENT * ALIGNMENT
    order = np.argsort(first, kind="stable")
    reach = np.maximum.accumulate((apart[storage] + within + extent)[order])
    opens = np.append(True, first[order][1:] > reach[:-1])
    range_of = np.empty_like(order)
    range_of[order] = np.cumsum(opens) - 1
    owner, begin = storage[order][opens], first[order][opens]
    return range_of, owner, begin - apart[owner], reach[np.append(opens[1:], True)] - begin


def _starts(sizes: Integers) -> Integers:
    return np.cumsum(sizes) - sizes


def _aligned(sizes: Integers) -> Integers:
    return -(-sizes // ALIGNMENT) * ALIGNMENT
