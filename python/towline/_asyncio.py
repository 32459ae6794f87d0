"""The parts of an op that need asyncio. Imported when the first of them is."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from towline import _core


class Cancelled(_core.Cancelled, asyncio.CancelledError):
    """The outcome of an op that asyncio cancelled. Its task gets a plain CancelledError."""


class NotDone(_core.Error, asyncio.InvalidStateError):
    """The outcome of a pending op was asked for."""

    def __str__(self) -> str:
        return f"{self.args[0]}() has not ended yet: await the op, or call its wait()"


def add_reader(loop: asyncio.AbstractEventLoop, fd: int, reader: Callable[[], object]) -> None:
    """Adds it in an empty context, or the loop would keep one task's variables for good."""
    contextvars.Context().run(loop.add_reader, fd, reader)


def running_task() -> asyncio.Task[Any] | None:
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def task_in_wait_for(callback: object) -> asyncio.Task[Any] | None:
    """The running task, if it is adding the done-callback of asyncio.wait_for()."""
    return running_task() if _is_of_wait_for(callback) else None


def _is_of_wait_for(callback: object) -> bool:
    function = callback.func if isinstance(callback, functools.partial) else None
    return function is asyncio.tasks._release_waiter  # type: ignore[attr-defined]


def completed_by(callback: Any) -> Any:
    """The task that a done-callback of asyncio's wakes, or the future that it helps to complete.

    It is None for any other callback. asyncio has no public way to tell who waits for a future.
    """
    owner = getattr(callback, "__self__", None)
    if isinstance(owner, asyncio.Task) and callback.__name__.endswith("wakeup"):
        return owner
    if isinstance(owner, asyncio.TaskGroup):
        return vars(owner).get("_on_completed_fut")
    if _is_of_wait_for(callback):
        return callback.args[0]
    if inspect.isfunction(callback) and callback.__module__ == "asyncio.tasks":
        variable = {"gather": "outer", "_wait": "waiter"}.get(callback.__qualname__.split(".")[0])
        return variable and inspect.getclosurevars(callback).nonlocals.get(variable)
    return None
