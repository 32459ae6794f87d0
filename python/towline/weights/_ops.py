"""Ops whose work is a coroutine. All of them run on one event loop, on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

from towline import _core, _exit
from towline._stores.store import seconds

T = TypeVar("T")

_EXIT_SECONDS = 5.0

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_running: dict[asyncio.Task[None], "Ops"] = {}


def _get_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            loop = asyncio.SelectorEventLoop()
            threading.Thread(target=loop.run_forever, name="towline-weights", daemon=True).start()
            _loop = loop
    return _loop


def check_timeout(timeout: float | None) -> None:
    if not seconds("timeout", timeout) >= 0:
        raise ValueError(f"timeout must be 0 seconds or more, not {timeout!r}")


def ignore(op: _core.Op[Any]) -> None:
    """Keeps the failure of an op that nobody waits for out of the log."""
    op.on_done(lambda op: op.exception())


class Ops:
    """The ops of one publisher or subscriber."""

    def __init__(self, node: _core.Node, owner: str) -> None:
        self._node, self._owner = node, owner
        self._closed = False
        self._closing = asyncio.Lock()

    def start(
        self,
        name: Literal["publish", "pull", "manifest", "close"],
        work: Callable[[], Awaitable[T]],
        cleanup: Callable[[], None] = lambda: None,
    ) -> _core.Op[T]:
        """`cleanup` runs before the op ends, even if `work` never starts."""
        try:
            loop = _get_loop()
            op, stopping = _core._start_op(self._node, name)
        except BaseException:
            cleanup()
            raise
        loop.call_soon_threadsafe(loop.create_task, self._run(name, op, stopping, work, cleanup))
        return op

    def close(self, work: Callable[[], Awaitable[None]], timeout: float | None) -> _core.Op[None]:
        """Ends the pending ops with Closed, and then runs `work`, even if the op is cancelled."""

        async def close() -> None:
            async with self._closing:
                await _cancel([task for task, ops in _running.items() if ops is self])
                await work()

        async def watch() -> None:
            self._closed = True
            task = asyncio.current_task()
            assert task
            del _running[task]
            await asyncio.wait([closing := asyncio.ensure_future(close())], timeout=timeout)
            if not closing.done():
                raise _core.Timeout(f"{self._owner} is still closing after {timeout:g} s")
            closing.result()

        check_timeout(timeout)
        return self.start("close", watch)

    async def _run(
        self,
        name: str,
        op: _core.Op[T],
        stopping: _core.Op[None],
        work: Callable[[], Awaitable[T]],
        cleanup: Callable[[], None],
    ) -> None:
        task = asyncio.current_task()
        assert task
        _running[task] = self
        outcome: object
        try:
            stopping.add_done_callback(lambda _: task.cancel())
            if name != "close" and (stopping.done() or self._closed):
                raise asyncio.CancelledError
            outcome, error = await work(), None
        except asyncio.CancelledError:
            error = f"{self._owner} was closed"
            outcome = None if stopping.done() else _core.Closed(error)
        except Exception as failure:
            outcome, error = failure, ascii(str(failure))[1:-1]
        cleanup()
        _running.pop(task, None)
        _core._complete_op(op, outcome, error)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


@_exit.register
def _end_all() -> None:
    """No thread may be in the middle of a tensor when the interpreter goes."""
    if _loop and _running:
        ended = threading.Event()

        async def end() -> None:
            await _cancel(list(_running))
            ended.set()

        asyncio.run_coroutine_threadsafe(end(), _loop)
        ended.wait(_EXIT_SECONDS)


def _forget_parent() -> None:
    global _loop, _starting, _running
    _inherited.append((_loop, _running))
    _loop, _starting, _running = None, threading.Lock(), {}


# Collecting these would run the parent's coroutines, and change the parent's epoll set.
_inherited: list[object] = []
os.register_at_fork(after_in_child=_forget_parent)
