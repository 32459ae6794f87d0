"""A call to an actor that has started."""

import asyncio
import collections
import logging
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import Context, copy_context
from time import monotonic
from typing import Any

from towline import _log
from towline._asyncio import idle_loop
from towline._calls import TURN_SECONDS
from towline._core import Cancelled, Closed, Op, _spin
from towline.actors._line import Line, Started
from towline.actors._wire import outcome

_WATCH_SECONDS = 5e-6  # About what it costs to be told of a reply, rather than to fetch it.

awaited: dict[object, "Call"] = {}  # By op. Cycles are found by following these.


class Call:
    """It runs whether or not it is awaited.

    To asyncio it is a coroutine, so that create_task() takes it. It is a future too, so that
    gather() makes no task for it, which would cost more than the call.
    """

    _asyncio_future_blocking = False
    _steps: Generator[Any, Any, Any] | None = None
    _task: asyncio.Task[Any] | None = None
    _outcome: tuple[Any, BaseException | None] | None = None
    _callback: tuple[Callable[["Call"], object], Context] | None = None  # While in a batch.
    _seen = False

    def __init__(self, line: Line, serial: int, started: Started) -> None:
        self.line, self.serial, self.started = line, serial, started

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._seen and not exiting():
            _log_if_failed(self.started)

    def __await__(self) -> Generator[Any, Any, Any]:
        self._seen = True
        op: Any = self.started
        if type(op) is not Op:
            try:
                op = yield from asyncio.wrap_future(op)
            except asyncio.CancelledError:
                self._give_up()
                raise
        awaited[op] = self
        try:
            reply = yield from op.__await__()
        finally:
            awaited.pop(op, None)
        return None if reply is None else outcome(reply)

    def _give_up(self) -> None:
        self._seen = True
        if isinstance(self.started, Op):
            self.started.cancel()
        elif not self.started.cancel():
            self.started.add_done_callback(lambda done: done.exception() or done.result().cancel())

    # As a coroutine

    def send(self, value: Any) -> Any:
        if self._steps is None:
            self._steps = self.__await__()
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        if self._steps is None:
            self._give_up()
            self._steps = self.__await__()
        return self._steps.throw(*error)

    def close(self) -> None:
        if self._steps is None:
            self._give_up()
        else:
            self._steps.close()

    # As a future

    def future(self) -> Any:
        """The op; or a task, for a call that began before its connection or its loop."""
        if self._task is None and type(self.started) is Op:
            return self.started
        return self._task_on(asyncio._get_running_loop())

    def _task_on(self, loop: asyncio.AbstractEventLoop | None) -> asyncio.Task[Any]:
        if self._task is None:
            twin: Any = Call(self.line, self.serial, self.started)
            self._task, self._seen = asyncio.Task(twin, loop=loop), True
        return self._task

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio._get_running_loop() or self._task_on(idle_loop()).get_loop()

    def add_done_callback(
        self, fn: Callable[["Call"], object], *, context: Context | None = None
    ) -> None:
        loop = asyncio._get_running_loop()
        if not loop or self._task or self._callback or type(self.started) is not Op:
            self._leave_batch()
            self.future().add_done_callback(_Relay((fn, self)), context=context)
            return
        batch = _this_thread.batch
        if batch is None or batch.open_on is not loop:
            batch = _this_thread.batch = _Batch(loop)
        self._callback = fn, copy_context() if context is None else context
        batch.append(self)

    def _leave_batch(self) -> None:
        if self._callback:
            (fn, context), self._callback = self._callback, None
            self.future().add_done_callback(_Relay((fn, self)), context=context)

    def remove_done_callback(self, fn: Callable[["Call"], object]) -> int:
        if self._callback and self._callback[0] == fn:
            self._callback = None
            return 1
        return int(self.future().remove_done_callback(_Relay((fn, self))))

    def cancel(self, msg: object = None) -> bool:
        return bool(self.future().cancel(msg))

    def cancelled(self) -> bool:
        return self._outcome is None and self.future().cancelled()

    def done(self) -> bool:
        return bool(self.future().done())

    def _settle(self) -> tuple[Any, BaseException | None]:
        future, result, self._seen = self.future(), None, True
        error = future.exception()
        if isinstance(error, asyncio.CancelledError):
            raise future._make_cancelled_error()
        if error is None:
            result = future.result()
            if result is not None and future is self.started:
                try:
                    result = outcome(result)
                except BaseException as failure:
                    error = failure
        self._outcome = result, error
        return self._outcome

    def exception(self) -> BaseException | None:
        return (self._outcome or self._settle())[1]

    def result(self) -> Any:
        result, error = self._outcome or self._settle()
        if error is not None:
            raise error
        return result

    def _make_cancelled_error(self) -> Any:
        return self.future()._make_cancelled_error()

    @property
    def _cancel_message(self) -> object:
        return self.future()._cancel_message


class _Relay(tuple[Callable[[Call], object], Call]):
    """Calls a function with a Call, in place of its future. Equal ones can be removed."""

    def __call__(self, _future: object) -> None:
        function, call = self
        function(call)


class _Batch(collections.deque[Call]):
    """The calls that were given a callback in one round of a loop.

    While replies come quickly, the loop fetches them itself. Being told of each would cost more
    than the call, and would set the background thread to compete with the loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.open_on: asyncio.AbstractEventLoop | None = loop
        self._wasted = 0.0
        loop.call_soon(self._run, loop)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        self.open_on = None
        deadline = monotonic() + TURN_SECONDS
        try:
            while self and (now := monotonic()) < deadline:
                call: Any = self[0]
                if not call._callback:
                    self.popleft()
                elif _spin(call.started):
                    (fn, context), call._callback = call._callback, None
                    context.run(fn, self.popleft())
                else:
                    self._missed(monotonic() - now)
        finally:
            if self:
                loop.call_soon(self._run, loop)

    def _missed(self, seconds: float) -> None:
        self._wasted += seconds
        if self._wasted > len(self) * _WATCH_SECONDS:
            while self:
                self.popleft()._leave_batch()


class _ThisThread(threading.local):
    batch: _Batch | None = None


_this_thread = _ThisThread()


def _log_if_failed(started: Any) -> None:
    """For a call that was dropped unseen: now, or when it ends."""
    try:
        if not started.done():
            (started.on_done if type(started) is Op else started.add_done_callback)(_log_if_failed)
        elif isinstance(started, Future):
            _log_if_failed(started.result())
        elif (reply := started.result()) is not None:
            outcome(reply)
    except (Cancelled, Closed):
        pass
    except Exception as error:
        _log.emit(logging.ERROR, "a call to an actor failed and nobody looked", error)
