"""A rank's place in a group, and the errors that Gloo's callers expect."""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import towline

if TYPE_CHECKING:
    from .transport import Device

_P = ParamSpec("_P")
_T = TypeVar("_T")


def as_gloo(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (towline.Error, OSError, ValueError) as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    return call


def duration(timeout: timedelta | float) -> timedelta:
    length = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
    if length.days < 0:
        raise RuntimeError(f"a timeout cannot be {length.total_seconds()} s: give 0 for none")
    return length


class Context:
    """Rank `rank` of `size`. `rendezvous.Context` is the kind that can connect."""

    def __init__(self, rank: int, size: int, base: int = 2) -> None:
        if not 0 <= rank < size:
            raise RuntimeError(f"rank is {rank}, and must be from 0 to less than size, {size}")
        self.rank, self.size, self.base = rank, size, base
        self._connected: towline.Group | None = None
        self._device: Device | None = None
        self._slot = 0
        self.setTimeout(30)

    @property
    def _group(self) -> "towline.Group":
        if self._connected is None:
            raise RuntimeError("the context is not connected: call connectFullMesh(store, device)")
        return self._connected

    def setTimeout(self, timeout: timedelta | float) -> None:
        """Limits each later call. 0 is no limit."""
        self._timeout = duration(timeout)
        self._seconds = self._timeout.total_seconds() or None

    def getTimeout(self) -> timedelta:
        """What setTimeout() was given; at first 30 seconds."""
        return self._timeout

    def getDevice(self) -> "Device":
        """The device that connectFullMesh() was given."""
        if self._device is None:
            raise RuntimeError("the context has no device before connectFullMesh(store, device)")
        return self._device

    def nextSlot(self, numToSkip: int = 1) -> int:
        """Gives a counter, which starts at 0, and adds `numToSkip` to it."""
        if numToSkip < 1:
            raise RuntimeError(f"nextSlot() takes 1 or more, not {numToSkip}")
        self._slot += numToSkip
        return self._slot - numToSkip

    def createUnboundBuffer(self, ptr: int, size: int) -> object:
        """Wraps `size` bytes at the address `ptr`."""
        return towline.buffer(getattr(ptr, "value", ptr) or 0, size)

    def closeConnections(self) -> None:
        """Leaves the group. Later calls fail."""
        if self._connected is not None:
            with contextlib.suppress(towline.Error):  # A dead rank keeps nobody from leaving.
                self._connected.close().wait()
