"""The parts of an op that need asyncio. Imported when the first of them is."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from types import FrameType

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


def idle_loop() -> asyncio.AbstractEventLoop:
    """The loop of an op that is asked for it while none is running.

    `loop.run_until_complete(op)` refuses a future of another loop, and does not say which loop it
    is: that is known only to asyncio's frames, which are calling.
    """
    frame: FrameType | None = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").startswith(("asyncio.", "towline.")):
        loop = frame.f_locals.get("loop")
        if isinstance(loop, asyncio.AbstractEventLoop):
            return loop
        frame = frame.f_back
    return asyncio.get_event_loop()
