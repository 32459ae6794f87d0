"""Has event loops call a worker's progress() when it has news, and not otherwise.

Tasks await their own transfers directly. This serves the rest: new clients, peers that leave, and
active messages that nobody is waiting for.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable
from typing import Any

from towline import Op
from towline.compat.ucp._libs._hub import Hub
from towline.compat.ucp._libs._request import logger

_tasks: set[asyncio.Future[Any]] = set()  # A loop holds its tasks only weakly.


class Driver:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._latest: asyncio.AbstractEventLoop | None = None
        self._resting: set[asyncio.AbstractEventLoop] = set()  # Those with no visit scheduled.
        self._announced: set[Op[Any]] = set()  # Ops that will say when they end.
        hub.nudge = self._nudge

    def attach(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        loop = loop or asyncio._get_running_loop()
        if loop is None or loop is self._latest:
            return
        self._latest = loop
        if loop not in self._loops:
            self._loops.add(loop)
            self._resting.add(loop)
            self._nudge()

    def progress(self) -> None:
        if not self._hub.closed:
            self._hub.progress()
            self._hub.cancel_failed()

    def spawn(self, awaitable: Awaitable[Any]) -> None:
        task = asyncio.ensure_future(awaitable, loop=asyncio._get_running_loop() or self._latest)
        _tasks.add(task)
        task.add_done_callback(_reap)

    def _nudge(self, _: object = None) -> None:
        """Any thread."""
        while self._resting:
            with contextlib.suppress(KeyError, RuntimeError):  # Taken by another thread; closed.
                loop = self._resting.pop()
                here = loop is asyncio._get_running_loop()
                (loop.call_soon if here else loop.call_soon_threadsafe)(self._visit, loop)

    def _visit(self, loop: asyncio.AbstractEventLoop) -> None:
        self._resting.add(loop)
        self.progress()
        # Asking only now spares the callback thread every op that a task has awaited meanwhile.
        pending = set(self._hub.pending)
        for op in pending - self._announced:
            op.on_done(self._nudge)
        self._announced = pending


def _reap(task: asyncio.Future[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("a listener's callback failed", exc_info=error)
