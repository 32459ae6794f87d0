"""Our work in the boxes that torch's operators return.

A box must keep the Python object of its work alive. torch sees to that only for the work that a
group in Python returns to C++, which it wraps in a holder. A holder passes on wait() and
get_future() alone, so Work.unbox() is made to give the work inside it.
"""

import contextlib
import functools
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from towline._torch import dynamo

_found: ContextVar[list[Any] | None] = ContextVar("found", default=None)  # Set during unbox().
_UNKNOWN = 100  # The type of a holder's operation. The work of a backend in C++ has a real one.


def box(work: Any) -> Any:
    _extend_unbox()
    return dist.ProcessGroup.barrier(_Giver(_Held(work)), dist.BarrierOptions()).boxed()


class _Held(dist.Work):
    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work = work

    def wait(self, timeout: timedelta | None = None) -> Any:
        return self._work.wait(timeout)

    def get_future(self) -> Any:
        if (found := _found.get()) is None:
            return self._work.get_future()
        found.append(self._work)
        return Future()


class _Giver(dist.ProcessGroup):
    def __init__(self, held: _Held) -> None:
        super().__init__(0, 1)
        self._held = held

    def barrier(self, *_: Any, **__: Any) -> Any:
        return self._held


@functools.cache
def _extend_unbox() -> None:
    def unbox(boxed: Any) -> Any:
        work = plain(boxed)
        found: list[Any] = []
        if int(work._get_op_type()) == _UNKNOWN:
            token = _found.set(found)
            try:
                with contextlib.suppress(RuntimeError):  # Another's work may have no future.
                    work.get_future()
            finally:
                _found.reset(token)
        return found[0] if found else work

    works: Any = dist.Work
    plain, works.unbox = works.unbox, staticmethod(unbox)


dynamo.exclude(_Held, _Giver)
