"""An Op in the shape of torch's Work."""

import contextlib
import threading
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import towline
from towline._launch.blame import note_lost_peer
from towline._torch.tensors import Copies, Tensors, copy_back

CALLBACK_PATIENCE = 5.0  # Seconds.

# What each op still has to copy into the caller's tensors. Whoever first sees it end does so.
_unsettled: dict[towline.Op[Any], Copies] = {}
_settling = threading.Lock()
# Futures end on towline's one callback thread, so nothing there may wait for another callback.
_in_callback: ContextVar[bool] = ContextVar("in_callback", default=False)


def _settle(op: towline.Op[Any]) -> None:
    with _settling:
        if op in _unsettled and op.done():
            try:
                if op.exception() is None:
                    copy_back(_unsettled[op])
            finally:
                del _unsettled[op]


def _end_future(future: Future[None], _: object) -> None:
    _in_callback.set(True)
    future.set_result(None)


def _await_callback(op: towline.Op[Any], seconds: float) -> bool:
    ended = threading.Event()
    op.on_done(lambda _: ended.set())
    return ended.wait(min(seconds, threading.TIMEOUT_MAX))


def drain_callbacks() -> None:
    """A thread that is inside torch when the interpreter exits aborts the process."""
    if not _in_callback.get():
        with contextlib.suppress(towline.Closed):
            _await_callback(towline.gather([]), CALLBACK_PATIENCE)


class Work(dist.Work):
    """`result` is what its future gives, and `context` ends the text of its error."""

    def __init__(self, op: towline.Op[Any], result: Tensors, copies: Copies, context: str) -> None:
        dist.Work.__init__(self)
        self._op = op
        self._result = result
        self._context = context
        if copies:
            _unsettled[op] = copies

    def settle_in_background(self) -> None:
        """For one that the caller may never wait for."""
        self._op.on_done(_settle)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and timeout.days >= 0 and not self._op.done():
            self._wait_for(timeout.total_seconds())
        try:
            self._op.wait()
        except towline.Error as error:
            raise translated(error, self._context) from error
        finally:
            if _unsettled:
                self._settle()
        return True

    def get_future(self) -> Future[Any]:
        # To C++, in which DDP waits, a future has failed only if a callback of then() has raised.
        ended: Future[None] = Future()
        future = ended.then(lambda _: self.result())
        if self._op.done() or _in_callback.get():
            ended.set_result(None)  # result() waits.
        else:
            self._op.on_done(partial(_end_future, ended))
        return future

    def is_completed(self) -> bool:
        if done := self._op.poll():
            self._settle()
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        error = self._op.exception() if self.is_completed() else None
        return error and translated(error, self._context)

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._result)

    def _wait_for(self, seconds: float) -> None:
        """The op outlasts the wait, since cancelling a collective would break the group."""
        if not (_in_callback.get() or _await_callback(self._op, seconds)):
            late = towline.Timeout(f"the collective has not ended within {seconds:g} s")
            raise translated(late, self._context)

    def _settle(self) -> None:
        if self._op in _unsettled:
            _settle(self._op)


class Barrier(Work):
    """As with Gloo, earlier collectives have filled their tensors when it has ended."""

    def _settle(self) -> None:
        for op in _unsettled.copy():
            _settle(op)


class Transfer(Work):
    """A send or receive. As with Gloo, its time runs only while somebody waits for it."""

    what: str
    patience: timedelta

    def wait(self, timeout: timedelta | None = None) -> bool:
        return super().wait(timeout or self.patience)

    def source_rank(self) -> int:
        return int(self._op.result())

    _source_rank = source_rank

    def _wait_for(self, seconds: float) -> None:
        """The op is cancelled at the end of the wait, so a receive takes no later message."""
        with contextlib.suppress(towline.Error):
            towline.gather([self._op], timeout=seconds).wait()
        if isinstance(self._op.exception(), towline.Cancelled | towline.Timeout):
            late = towline.Timeout(f"{self.what} has not ended within {seconds:g} s")
            raise translated(late, self._context)


def translated(error: Exception, context: str) -> Exception:
    """Programs that were written for Gloo catch RuntimeError."""
    if isinstance(error, towline.PeerLost):
        note_lost_peer()
    failure: Exception = dist.DistBackendError(f"towline: {type(error).__name__}: {error}{context}")
    failure.__cause__ = error
    return failure
