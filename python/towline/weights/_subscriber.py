"""A replica of the model."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from towline import _core
from towline._stores import Directory
from towline.weights import _state
from towline.weights._closing import Closing
from towline.weights._finder import Finder
from towline.weights._listing import Scope
from towline.weights._ops import Ops, check_timeout
from towline.weights._publisher import integer
from towline.weights._replica import Replica

T = TypeVar("T")


class TensorInfo(NamedTuple):
    """A whole tensor, as it was published."""

    shape: tuple[int, ...]
    """Its length in each dimension."""
    dtype: str
    """As NumPy and torch spell it, such as "bfloat16"."""


TensorInfo.__module__ = "towline.weights"


class Subscriber(Closing):
    """Pulls the versions that are published under `name`. It needs the directory to stay open.

    Tensors that it has filled from another host are served to other replicas, and so are held as a
    region's buffer is, until the next pull moves bytes or it is closed. `relay=False` turns that
    off, and reads only from the ranks. So does a pull from GPU to GPU over RDMA, unless `relay` is
    True.
    """

    __module__ = "towline.weights"

    def __init__(self, directory: Directory, name: str, *, relay: bool | None = None) -> None:
        scope = Scope(directory, name)
        self._name = name
        self._ops = Ops(scope.node, f"the subscriber of {name!r}")
        self._replica = Replica(scope, relay)
        weakref.finalize(self, self._replica.discard).atexit = False

    def __repr__(self) -> str:
        return f"<towline.weights.Subscriber of {self._name!r}>"

    def manifest(self, *, timeout: float | None = None) -> _core.Op[dict[str, TensorInfo]]:
        """Waits for a version, and gives the newest one's names, each with its shape and dtype."""

        async def describe(finder: Finder) -> dict[str, TensorInfo]:
            pieces = await self._replica.describe(finder)
            return {name: TensorInfo(piece.shape, piece.dtype) for name, piece in pieces.items()}

        check_timeout(timeout)
        return self._ops.start("manifest", functools.partial(self._within, timeout, describe))

    def pull(
        self,
        state: Mapping[str, Any],
        *,
        after: int | None = None,
        delta: bool = False,
        timeout: float | None = None,
    ) -> _core.Op[int]:
        """Waits for a version above `after`, fills `state` from the newest, and gives its number.

        `state` may hold any of the names, sharded in any way and in any floating-point type. An
        unknown name raises NotFound, and another shape or type Mismatch, before a byte has moved.
        After any other failure, a cancel included, the tensors may be of several versions.

        With `delta`, only what has changed since the last pull travels. The result is checked, and
        what does not match is fetched whole.

        `timeout` covers the wait and the transfer. With 0, the pull raises Timeout unless there is
        such a version already, and then takes as long as the transfer does. That Timeout leaves the
        tensors as they were: a transfer that breaks off raises PeerLost or NotFound.
        """
        after = None if after is None else integer("after", after)
        check_timeout(timeout)
        tensors = _state.describe(state, writable=True)
        pull = functools.partial(self._replica.pull, state=tensors, after=after, delta=bool(delta))
        work = functools.partial(self._within, timeout, pull)
        return self._ops.start("pull", work, functools.partial(_state.release, tensors))

    def close(self, *, timeout: float | None = None) -> _core.Op[None]:
        """Ends pending ops with Closed, and lets go of the tensors. May be called again."""
        return self._ops.close(self._close, timeout)

    async def _close(self) -> None:
        """Like every op, it keeps this object alive, so the finalizer never runs beside it."""
        await self._replica.close()

    async def _within(self, timeout: float | None, work: Callable[[Finder], Awaitable[T]]) -> T:
        finder = self._replica.new_finder(waits=timeout != 0)
        try:
            async with asyncio.timeout(timeout or None) as limit:
                return await work(finder)
        except TimeoutError:
            if not limit.expired():
                raise
            raise _core.Timeout(
                f"no version of {self._name!r} came within {timeout:g} s: {finder.status}"
            ) from None
