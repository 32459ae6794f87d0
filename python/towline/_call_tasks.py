"""A task for each call, which costs little unless the call suspends or uses it.

Making and scheduling an asyncio.Task takes longer than the rest of a small call. So a server runs
each call's first step itself, with a LazyTask as asyncio's current task. That object becomes a real
task if the call suspends, or uses it during that step. Otherwise it acts as a finished task from
then on. Either way it belongs to one call, so cancelling it later cannot reach another.
"""

import asyncio
import contextvars
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeAlias

Work: TypeAlias = Coroutine[Any, Any, None]


class CallTask(asyncio.Task[None]):
    __slots__ = "origin", "suspended"

    # Any finished task of the call's loop, and the call's context.
    origin: tuple[asyncio.Task[None], contextvars.Context]
    # The call's coroutine and what that has yielded, unless its first step was its last.
    suspended: tuple[Work, Any] | None


class LazyTask(CallTask):
    """Make it with `LazyTask.__new__`, and set `origin`. Task.__init__() runs only in _start()."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        finished, _ = object.__getattribute__(self, "origin")
        in_first_step = asyncio.current_task(finished.get_loop()) is self
        return getattr(_start(self) if in_first_step else finished, name)

    def __await__(self) -> Generator[Any, None, None]:
        return self.__await__()  # The attribute is that of the real or the finished task.

    __iter__ = __await__


def continue_in(task: CallTask, work: Work, awaited: Any) -> None:
    """Has `task` run the rest of a coroutine whose first step has yielded `awaited`."""
    if type(task) is LazyTask:
        _start(task)
    task.suspended = work, awaited
    _set_blocking(awaited, False)  # Or other tasks could not await it before `task` does.


def _start(task: CallTask) -> CallTask:
    task.__class__ = CallTask
    task.suspended = None
    finished, context = task.origin
    steps = _run(task)
    steps.send(None)  # A coroutine that has not begun could not catch an early cancel.
    asyncio.Task.__init__(task, steps, loop=finished.get_loop(), context=context)
    return task


def _set_blocking(awaited: Any, blocking: bool) -> None:
    if asyncio.isfuture(awaited):
        awaited._asyncio_future_blocking = blocking


async def _run(task: CallTask) -> None:
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError as cancel:
        # Cancel again, so that the task passes it on to what the call awaits.
        task.uncancel()
        task.cancel(*cancel.args)
    suspended, task.suspended = task.suspended, None
    if suspended:
        await _resume(*suspended)


@types.coroutine
def _resume(work: Work, awaited: Any) -> Generator[Any, None, None]:
    _set_blocking(awaited, True)
    while True:
        try:
            yield awaited
            break
        except BaseException as error:
            thrown: BaseException | None = error
        try:
            assert thrown
            awaited = work.throw(thrown)
        except StopIteration:
            return
        finally:
            thrown = None
    yield from work
