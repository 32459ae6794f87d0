"""Copying between torch's tensors and the contiguous host memory that a Group works on."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from towline import _dlpack

Tensors = Sequence[Tensor]

_OWNERS = (Tensor, torch.nn.Parameter)  # Other classes may only wrap the memory.
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INTEGERS = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
_SUMMABLE = _FLOATS | _INTEGERS


class NoData(Exception):
    """A tensor of the call is a meta or fake one."""


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or (type(tensor) not in _OWNERS and is_fake(tensor))


def is_usable_in_place(tensor: Tensor) -> bool:
    return (
        type(tensor) in _OWNERS
        and tensor.is_cpu
        and _is_dense(tensor)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def is_summable_in_place(tensor: Tensor) -> bool:
    """A quicker test for the commonest call. The dtype rules out quantized and conjugated ones."""
    return (
        type(tensor) in _OWNERS
        and tensor.dtype in _SUMMABLE
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_nested or tensor.is_neg())
    )


class Staging:
    """The host copies for those tensors of one call that cannot be used where they are.

    They are allocated at the call, and filled by copy_in(), which any thread may run later.
    """

    def __init__(self) -> None:
        # Pairs of a caller's tensor and its copy.
        self._inputs: list[tuple[Tensor, Tensor]] = []
        self._outputs: list[tuple[Tensor, Tensor]] = []
        self._tensors: list[Tensor] = []
        self._holds: list[object] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @property
    def copies(self) -> bool:
        return bool(self._inputs or self._outputs)

    def one(self, tensor: Tensor, *, read: bool = False, write: bool = False) -> Tensor:
        """Returns the tensor itself if a Group can use it, and otherwise a copy."""
        if is_usable_in_place(tensor):
            self._tensors.append(tensor)
            return tensor
        return self.joined([tensor], read=read, write=write)

    def joined(self, tensors: Tensors, *, read: bool = False, write: bool = False) -> Tensor:
        """Returns one flat copy of all the tensors, which have the same dtype."""
        for tensor in tensors:
            self.note(tensor)
            _check_copy(tensor, write)
        sizes = [tensor.numel() for tensor in tensors]
        whole = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
        parts = whole.split_with_sizes(sizes)
        pairs = [(t, part.view(t.shape)) for t, part in zip(tensors, parts, strict=True)]
        self._inputs += pairs if read else []
        self._outputs += pairs if write else []
        return whole

    def spread(self, copy: Tensor, tensors: Tensors) -> None:
        """Has each of the tensors filled from `copy`, which is contiguous."""
        for tensor in tensors:
            self.note(tensor)
            _check_copy(tensor, write=True)
        self._outputs += [(tensor, copy.view(tensor.shape)) for tensor in tensors]

    def note(self, tensor: Tensor) -> None:
        """Records a tensor of the call, and for a CUDA tensor the stream that is current."""
        if has_no_data(tensor):
            raise NoData
        self._tensors.append(tensor)
        if tensor.is_cuda:
            self._streams[tensor.device] = torch.cuda.current_stream(tensor.device)

    def hold(self) -> None:
        """Keeps the tensors' memory in place until release(), for a call that ends later."""
        owners = [t for t in self._tensors if type(t) in _OWNERS and _is_dense(t)]
        for tensor in owners:
            _dlpack.check_memory(tensor)
        self._holds = [_dlpack.hold(tensor, tensor.detach()) for tensor in owners]

    def release(self) -> None:
        self._holds = []

    def copy_in(self) -> None:
        if self._inputs:
            with self.as_caller():
                for tensor, copy in self._inputs:
                    copy.copy_(tensor)

    def copy_out(self) -> None:
        if self._outputs:
            with self.as_caller():
                for tensor, copy in self._outputs:
                    # A write through `data` leaves the version that autograd checks as it is, like
                    # a collective that works in place.
                    (tensor.data if type(tensor) in _OWNERS else tensor).copy_(copy)

    @contextlib.contextmanager
    def as_caller(self) -> Iterator[None]:
        """Enters the caller's streams, and inference mode, in which any tensor may be written."""
        with torch.inference_mode(), contextlib.ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            yield


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _check_copy(tensor: Tensor, write: bool) -> None:
    if not _is_dense(tensor):
        raise TypeError(
            "towline takes no nested or quantized tensor, and sparse ones only in COO "
            "layout for all_reduce: pass a dense tensor"
        )
    if type(tensor) in _OWNERS:
        _dlpack.check_memory(tensor)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if write and tensor.numel() and any(length > 1 and not step for length, step in steps):
        raise ValueError("an expanded tensor cannot be filled: use tensor.clone()")


def numeric(tensor: Tensor, operator: str) -> Tensor:
    """Views a contiguous tensor as a dtype that a Group can reduce with that operator."""
    dtype = tensor.dtype
    if dtype in _FLOATS:
        if operator not in ("band", "bor", "bxor"):
            return tensor
        raise TypeError(f"towline has no {operator} of {dtype}: pass a tensor of integers")
    if dtype in _INTEGERS or (dtype is torch.bool and operator != "avg"):
        return tensor
    if tensor.is_complex() and operator in ("sum", "avg"):
        return torch.view_as_real(tensor.detach())
    raise TypeError(f"towline has no {operator} of {dtype}: convert the tensor to float32")


def counts(sizes: Sequence[int], whole: Tensor) -> list[int] | None:
    """Scales the sizes of `whole`'s parts, in any unit, to its elements. None if all are equal."""
    if len(set(sizes)) <= 1:
        return None
    unit = whole.numel() // sum(sizes)
    return [size * unit for size in sizes]
