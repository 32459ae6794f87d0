"""Has event loops call a worker's progress() whenever it has work, and only then.

Tasks await their own transfers directly. The driver handles the rest: new clients, peers that
leave, and active messages that nobody is waiting for.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable
from typing import Any

from towline import Op
from towline.compat.ucp._libs._request import logger
from towline.compat.ucp._libs._worker_state import WorkerState

_tasks: set[asyncio.Future[Any]] = set()  # A loop holds its tasks only weakly.


class Driver:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._latest: asyncio.AbstractEventLoop | None = None
        self._idle_loops: set[asyncio.AbstractEventLoop] = set()  # No _run() is scheduled on these.
        self._announced: set[Op[Any]] = set()  # The polled ops that have an on_done() callback.
        state.notify, state.on_queued = self._schedule, self._announce

    def attach(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        loop = loop or asyncio._get_running_loop()
        if loop is None or loop is self._latest:
            return
        self._latest = loop
        if loop not in self._loops:
            self._loops.add(loop)
            self._idle_loops.add(loop)
            self._schedule()

    def progress(self) -> None:
        if not self._state.closed:
            self._state.progress()
            self._state.cancel_failed()

    def spawn(self, awaitable: Awaitable[Any]) -> None:
        task = asyncio.ensure_future(awaitable, loop=asyncio._get_running_loop() or self._latest)
        _tasks.add(task)
        task.add_done_callback(_reap)

    def _schedule(self, _: object = None) -> None:
        """Schedules _run() on each idle loop. Any thread may call it."""
        while self._idle_loops:
            # Another thread may have taken the last loop, or the loop may be closed.
            with contextlib.suppress(KeyError, RuntimeError):
                loop = self._idle_loops.pop()
                here = loop is asyncio._get_running_loop()
                (loop.call_soon if here else loop.call_soon_threadsafe)(self._run, loop)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        self._idle_loops.add(loop)
        self.progress()
        # Adding callbacks this late skips the ops that tasks have awaited in the meantime.
        polled = set(self._state.polled)
        for op in polled:
            self._announce(op)
        self._announced = polled

    def _announce(self, op: Op[Any]) -> None:
        if op not in self._announced:
            op.on_done(self._schedule)


def _reap(task: asyncio.Future[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("a listener's callback failed", exc_info=error)
