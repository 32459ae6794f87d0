"""A call to an actor that has started."""

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any

from towline._asyncio import idle_loop
from towline._core import Op, _spin
from towline.actors._line import Line, Started
from towline.actors._wire import outcome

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

    def __init__(self, line: Line, serial: int, started: Started) -> None:
        self.line, self.serial, self.started = line, serial, started

    def __await__(self) -> Generator[Any, Any, Any]:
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
            self._task = asyncio.Task(twin, loop=loop)
        return self._task

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio._get_running_loop() or self._task_on(idle_loop()).get_loop()

    def add_done_callback(
        self, fn: Callable[["Call"], object], *, context: Context | None = None
    ) -> None:
        op, line = self.started, self.line
        # While replies come quickly, fetching them here is cheaper than being told of each.
        line.quick = line.quick and type(op) is Op and not self._task and _spin(op)
        if line.quick:
            asyncio.get_running_loop().call_soon(fn, self, context=context)
        else:
            self.future().add_done_callback(_Relay((fn, self)), context=context)

    def remove_done_callback(self, fn: Callable[["Call"], object]) -> int:
        return int(self.future().remove_done_callback(_Relay((fn, self))))

    def cancel(self, msg: object = None) -> bool:
        return bool(self.future().cancel(msg))

    def cancelled(self) -> bool:
        return self._outcome is None and self.future().cancelled()

    def done(self) -> bool:
        return bool(self.future().done())

    def _settle(self) -> tuple[Any, BaseException | None]:
        future, result = self.future(), None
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
        call.line.quick = True
        function(call)
