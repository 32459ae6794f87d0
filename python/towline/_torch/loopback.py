"""A rank's sends to itself, which a Group does not carry."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

import towline
from towline._torch.tensors import Staging


@dataclass
class _Posted:
    tensor: Tensor
    sending: bool
    ended: Future[None] = field(default_factory=Future)


class Loopback:
    """Pairs sends with receives of the same tag, in order. Nothing is buffered: both end when the
    second of them is posted."""

    def __init__(self) -> None:
        # The unmatched calls of one tag are either all sends or all receives.
        self._unmatched: dict[int, deque[_Posted]] = {}
        self._lock = threading.Lock()

    def post(self, tensor: Tensor, tag: int, *, sending: bool) -> Future[None]:
        new = _Posted(tensor, sending)
        if old := self._match(new, tag):
            source, target = (new, old) if sending else (old, new)
            try:
                _copy(source.tensor, target.tensor)
            except Exception as error:
                old.ended.set_exception(error)
                new.ended.set_exception(error)
            else:
                old.ended.set_result(None)
                new.ended.set_result(None)
        return new.ended

    def _match(self, new: _Posted, tag: int) -> _Posted | None:
        """Takes the oldest partner that has not been cancelled, or else queues `new`."""
        with self._lock:
            queue = self._unmatched.setdefault(tag, deque())
            while queue and queue[0].sending != new.sending:
                if (old := queue.popleft()).ended.set_running_or_notify_cancel():
                    if not queue:
                        del self._unmatched[tag]
                    return old
            queue.append(new)
            return None


def _copy(source: Tensor, target: Tensor) -> None:
    staging = Staging()
    pair = staging.one(source, read=True), staging.one(target, read=True, write=True)
    staging.copy_in()
    with staging.as_caller():
        data, into = (tensor.data.as_strided([tensor.numel()], [1]) for tensor in pair)
        if data.nbytes > into.nbytes:
            raise towline.Truncated(
                f"this rank sent itself {data.nbytes} bytes, and the tensor that receives them has "
                f"{into.nbytes}: pass a larger one"
            )
        into.view(torch.uint8)[: data.nbytes].copy_(data.view(torch.uint8))
    staging.copy_out()
