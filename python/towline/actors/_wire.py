"""What callers and hosts agree on.

A request is the object (kind, serial, actor's name, method, args, kwargs). Its reply is (True,
result) or (False, failure). Each actor's calls have a tag of their own, so that they keep their
order, and a flood of them holds up no other actor's.
"""

import os
import traceback
from typing import TypeAlias

from towline import _objects
from towline._core import RemoteError, _decode

SERVICE = "towline.actors/1"

# The method of NEXT and CLOSE is the serial of the OPEN that began their stream. DRAIN waits for
# the tells that came before it, and gives how many of them have not finished.
CALL, TELL, OPEN, NEXT, CLOSE, STOP, DRAIN = range(7)

# Actors of towline's own. No user's name starts with a null.
HOST = "\0host"
EXPORTS = "\0exports"
SUPERVISOR = "\0supervisor"

Failure: TypeAlias = tuple[bytes | None, str, str]


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def pack(error: BaseException, address: str) -> Failure:
    """The exception is pickled by itself, so that its text arrives even if it does not."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    remote_traceback = (
        f"in the process at {address} (pid {os.getpid()}):\n{''.join(lines).rstrip()}"
    )
    try:
        return _objects.snapshot(error), _summary(error), remote_traceback
    except Exception as problem:
        return (
            None,
            f"{_summary(error)} (which cannot be pickled: {_summary(problem)})",
            remote_traceback,
        )


def unpack(failure: Failure) -> BaseException:
    pickled, summary, remote_traceback = failure
    error: BaseException = RemoteError(summary)
    try:
        if pickled:
            error = _decode(pickled)
    except Exception as problem:
        error = RemoteError(f"{summary} (which cannot be unpickled here: {_summary(problem)})")
    if isinstance(error, StopIteration):  # No future can hold one, nor can an `await` raise it.
        error = RemoteError(f"the method raised {summary}")
    error.__cause__ = RemoteError(remote_traceback)
    return error
