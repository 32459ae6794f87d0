"""Ops and queued collectives in the shape of torch's Work."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import towline
from towline import _core
from towline._launch.first_failure import note_lost_peer
from towline._torch import boxing, dynamo, profiling
from towline._torch.executor import SerialExecutor
from towline._torch.tensors import Staging, Tensors

_in_callback: ContextVar[bool] = ContextVar("in_callback", default=False)

# Advice in towline's errors that a user of torch cannot follow, and what replaces it.
_ADVICE = {
    "shrink() makes a new one": "destroy it with destroy_process_group(), and make a new one",
    "raise peer_timeout": "raise the group's timeout, or TOWLINE_PEER_TIMEOUT if you have set it",
    "peer_timeout": "the group's timeout",
    "larger buffer, or pass none": "larger tensor",
    "larger buffer": "larger tensor",
}


@dataclass
class History:
    """What the program has done and been told, which decides how its groups close."""

    sent: bool = False
    loss_reported: bool = False
    timed_out: bool = False


class _StillRunning(towline.Timeout):
    """A wait has timed out, but its collective goes on."""


class Reporter:
    """Reports the outcome of a group's work to the program, by errors and callbacks."""

    def __init__(self, context: str) -> None:
        self._context = context  # This is appended to the text of each error.
        self.history = History()
        # Callbacks of futures start collectives, which all ranks must do in the same order. So the
        # callbacks run one at a time.
        self.callbacks = SerialExecutor()

    def translated(self, error: BaseException) -> Exception:
        """Programs that were written for Gloo catch RuntimeError, and look for "Timed out"."""
        if isinstance(error, towline.PeerLost):
            self.history.loss_reported = True
            note_lost_peer()
        kind, text = type(error).__name__, str(error)
        if isinstance(error, towline.Timeout):
            kind = "Timed out"
            self.history.timed_out |= not isinstance(error, _StillRunning)
        for native, ours in _ADVICE.items():
            text = text.replace(native, ours)
        failure: Exception = dist.DistBackendError(f"towline: {kind}: {text}{self._context}")
        failure.__cause__ = error
        return failure

    def join(self, seconds: float) -> None:
        """Waits for the callbacks of the work that has ended."""
        if not _in_callback.get():
            with contextlib.suppress(towline.Closed):
                wait_for(towline.gather([]).on_done, seconds)
                self.callbacks.join(seconds)


def wait_for(on_done: Callable[[Callable[[Any], object]], object], seconds: float) -> bool:
    ended = threading.Event()
    on_done(lambda _: ended.set())
    _core._let_others_run()
    return ended.wait(min(seconds, threading.TIMEOUT_MAX))


def _end_future(future: Future[None]) -> None:
    token = _in_callback.set(True)
    future.set_result(None)
    _in_callback.reset(token)


class Work(dist.Work):
    """The base of our kinds of work. `result` is the value of its future."""

    def __init__(self, result: Tensors, reporter: Reporter) -> None:
        dist.Work.__init__(self)
        self._result = result
        self._reporter = reporter

    def is_completed(self) -> bool:
        raise NotImplementedError

    def _on_done(self, function: Callable[[Any], object]) -> None:
        raise NotImplementedError

    def _outcome(self) -> BaseException | None:
        """Waits until the work has ended and its tensors are filled, and gives its error."""
        raise NotImplementedError

    def _limit(self, seconds: float) -> None:
        """Waits for `seconds` at most. The work goes on, since a cancel would break the group."""
        if not wait_for(self._on_done, seconds):
            late = _StillRunning(f"the collective has not ended within {seconds:g} s")
            raise self._reporter.translated(late)

    @profiling.recorded
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and timeout.days >= 0 and not self.is_completed():
            self._limit(timeout.total_seconds())
        if error := self._outcome():
            raise self._reporter.translated(error)
        return True

    def get_future(self) -> Future[Any]:
        # DDP waits in C++, which sees a future fail only if a callback of then() has raised.
        ended: Future[None] = Future()
        future = ended.then(lambda _: self.result())
        if _in_callback.get() or self.is_completed():
            ended.set_result(None)  # result() waits.
        else:
            self._on_done(lambda _: self._reporter.callbacks.submit(partial(_end_future, ended)))
        return future

    def boxed(self) -> Any:
        return boxing.box(self)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        error = self._outcome() if self.is_completed() else None
        return self._reporter.translated(error) if error else None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._result)


class CompletedWork(Work):
    """Work that had succeeded by the time its call returned."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def _on_done(self, function: Callable[[Any], object]) -> None:
        function(self)

    def _outcome(self) -> BaseException | None:
        return None


class StartedWork(Work):
    """An op that has started. Whoever sees it end calls `finish`."""

    def __init__(
        self, op: towline.Op[Any], result: Tensors, reporter: Reporter, finish: Callable[[], object]
    ) -> None:
        super().__init__(result, reporter)
        self._op = op
        self._finish = finish

    def is_completed(self) -> bool:
        if done := self._op.poll():
            self._finish()
        return done

    def _on_done(self, function: Callable[[Any], object]) -> None:
        self._op.on_done(function)

    def _outcome(self) -> BaseException | None:
        try:
            self._op.wait()
        except towline.Error as error:
            return error
        finally:
            self._finish()
        return None


class QueuedWork(Work):
    """A collective that waits behind others. It times out unless it starts by `deadline`."""

    def __init__(
        self,
        ended: concurrent.futures.Future[None],
        deadline: float | None,
        result: Tensors,
        reporter: Reporter,
    ) -> None:
        super().__init__(result, reporter)
        self._ended = ended
        self._deadline = deadline

    def is_completed(self) -> bool:
        return self._ended.done()

    def _on_done(self, function: Callable[[Any], object]) -> None:
        self._ended.add_done_callback(function)

    def _outcome(self) -> BaseException | None:
        if not self._ended.done():
            _core._let_others_run()
            if self._deadline and not wait_for(self._on_done, self._deadline - time.monotonic()):
                self._ended.cancel()  # Once it is running, its op has the timeout.
        if self._ended.cancelled():
            return towline.Timeout("the collective timed out while it waited for earlier ones")
        return self._ended.exception()


class _Delivery:
    """Fills the tensor of a receive from its copy, once. Keeps the error if that fails."""

    def __init__(self, op: towline.Op[Any], staging: Staging) -> None:
        self._op = op
        self._staging: Staging | None = staging
        self._lock = threading.Lock()
        self.error: Exception | None = None

    def __call__(self) -> None:
        with self._lock:
            if not self._staging or not self._op.done():
                return
            try:
                if self._op.exception() is None:
                    self._staging.copy_out()
            except Exception as error:
                self.error = error
            self._staging.release()
            self._staging = None


class Transfer(StartedWork):
    """A send or receive. As with Gloo, its timeout runs only while somebody waits for it."""

    def __init__(
        self,
        op: towline.Op[Any],
        tensor: Tensor,
        staging: Staging,
        reporter: Reporter,
        what: str,
        timeout: timedelta,
    ) -> None:
        delivery = _Delivery(op, staging)
        super().__init__(op, [tensor], reporter, delivery)
        self._delivery, self._what, self._timeout = delivery, what, timeout
        if staging.copies:  # The caller may never wait.
            op.on_done(lambda _: reporter.callbacks.submit(delivery))

    def wait(self, timeout: timedelta | None = None) -> bool:
        return super().wait(timeout or self._timeout)

    def source_rank(self) -> int:
        return int(self._op.result())

    _source_rank = source_rank

    def _outcome(self) -> BaseException | None:
        return super()._outcome() or self._delivery.error

    def _limit(self, seconds: float) -> None:
        """The op is cancelled at the end of the wait, so a receive takes no later message."""
        with contextlib.suppress(towline.Error):
            towline.gather([self._op], timeout=seconds).wait()
        if isinstance(self._op.exception(), towline.Cancelled | towline.Timeout):
            self._finish()
            late = towline.Timeout(f"{self._what} has not ended within {seconds:g} s")
            raise self._reporter.translated(late)


class LoopbackTransfer(QueuedWork):
    """A send to this rank itself, or a receive from it. It times out as a Transfer does."""

    def __init__(
        self,
        ended: concurrent.futures.Future[None],
        tensor: Tensor,
        reporter: Reporter,
        rank: int,
        timeout: timedelta,
    ) -> None:
        super().__init__(ended, None, [tensor], reporter)
        self._rank, self._timeout = rank, timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        return super().wait(timeout or self._timeout)

    def source_rank(self) -> int:
        return self._rank

    _source_rank = source_rank

    def _outcome(self) -> BaseException | None:
        if self._ended.cancelled():
            return towline.Timeout(
                "a rank's send to itself ends with its receive: start both before you wait"
            )
        return super()._outcome()

    def _limit(self, seconds: float) -> None:
        if not wait_for(self._on_done, seconds):
            self._ended.cancel()


dynamo.exclude(Work, CompletedWork, StartedWork, QueuedWork, Transfer, LoopbackTransfer)
