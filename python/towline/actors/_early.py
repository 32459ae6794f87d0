"""A call that was made before its connection."""

import asyncio
import logging
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeAlias

from towline import _log
from towline._asyncio import idle_loop
from towline._core import Closed, _ActorCall

_OF_A_FUTURE = {
    *("done", "result", "exception", "cancel", "cancelled"),
    *("get_loop", "_make_cancelled_error", "_cancel_message"),
}


class EarlyCall:
    """Stands in for the call that `started` will give. Like that, it is a coroutine and a future.

    It becomes a task only if it is used as a future before that.
    """

    _asyncio_future_blocking = False
    _steps: Generator[Any, Any, Any] | None = None
    _task: asyncio.Task[Any] | None = None
    _seen = False

    def __init__(self, connection: Any, serial: int, started: Future[_ActorCall]) -> None:
        self._connection, self._serial, self._started = connection, serial, started

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._seen and not exiting():
            self._started.add_done_callback(_log_if_failed)

    def __await__(self) -> Generator[Any, Any, Any]:
        self._seen = True
        if self._task:
            return (yield from self._task)
        try:
            call = yield from asyncio.wrap_future(self._started)
        except asyncio.CancelledError:
            self._give_up()
            raise
        return (yield from call.__await__())

    def _wait(self) -> Any:
        self._seen = True
        return self._started.result()._wait()

    def _give_up(self) -> None:
        self._seen = True
        if not self._started.cancel():
            self._started.add_done_callback(lambda done: done.exception() or done.result().cancel())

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

    def _future(self) -> Any:
        if self._task is None:
            if self._started.done() and not (
                self._started.cancelled() or self._started.exception()
            ):
                return self._started.result()
            twin: Any = EarlyCall(self._connection, self._serial, self._started)
            loop = asyncio._get_running_loop() or idle_loop()
            self._task, self._seen = asyncio.Task(twin, loop=loop), True
        return self._task

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_FUTURE:
            raise AttributeError(f"a call to an actor has no attribute {name!r}: await it first")
        if name in ("done", "cancelled") and not self._task and not self._started.done():
            return lambda: self._started.done() and getattr(self._future(), name)()
        return getattr(self._future(), name)

    def add_done_callback(
        self, fn: Callable[[Any], object], *, context: Context | None = None
    ) -> None:
        self._future().add_done_callback(_Relay((fn, self)), context=context)

    def remove_done_callback(self, fn: Callable[[Any], object]) -> int:
        return int(self._future().remove_done_callback(_Relay((fn, self))))


Call: TypeAlias = _ActorCall | EarlyCall


class _Relay(tuple[Callable[[Any], object], EarlyCall]):
    """Calls a function with the call, in place of its task. Equal ones can be removed."""

    def __call__(self, _task: object) -> None:
        function, call = self
        function(call)


def _log_if_failed(started: Future[_ActorCall]) -> None:
    """A call that did start does this for itself."""
    if (error := started.exception()) and not isinstance(error, Closed):
        _log.emit(logging.ERROR, "a call to an actor failed and nobody looked", error)
