"""The towline actor in which one xoscar actor lives.

Each message runs in a task of its own, because the two libraries cancel differently. towline
cancels a call when its caller leaves or its actor stops. xoscar lets the call finish unless the
caller asks for a cancellation, and that caller then still waits for the call's outcome.
"""

import asyncio
import contextlib
import functools
from typing import Any

from towline import actors

from . import _addresses
from ._actor import PLAIN_TYPES
from ._failures import failure
from .errors import SendMessageFailed, ServerClosed

# The class and arguments of each actor that is being made in this process. They are not pickled.
handed_over: dict[str, Any] = {}


class ActorHost(actors.Actor):
    """`spec` is `(class, args, kwargs)`, or its key in `handed_over`."""

    def __init__(self, address: str, uid: Any, spec: Any) -> None:
        self._address, self._uid, self._spec = address, uid, spec
        self.loop = asyncio.get_running_loop()
        self.actor: Any = None
        self._calls: dict[object, asyncio.Task[Any]] = {}
        self._told_tasks: set[asyncio.Task[Any]] = set()  # A pool that closes waits for them.
        self._retired = self._pool_stopped = False

    @actors.concurrent
    async def on_start(self) -> None:
        spec, self._spec = self._spec, None
        kind, args, kwargs = handed_over[spec] if isinstance(spec, str) else spec
        try:
            self.actor = actor = kind(*args, **kwargs)
            actor.uid, actor.address = self._uid, self._address
            _addresses.actor_hosts[self._address, self._uid] = self
            await actor.__post_create__()
        except BaseException as error:
            self._unregister()
            if isinstance(error, Exception):
                raise failure(error, self._address) from error
            raise

    def on_stop(self) -> None:
        self._unregister()
        if not self._retired:
            self._pool_stopped = True
            for task in self._calls.values():
                task.cancel()

    def _unregister(self) -> None:
        if _addresses.actor_hosts.get((self._address, self._uid)) is self:
            del _addresses.actor_hosts[self._address, self._uid]

    @actors.concurrent
    async def retire(self) -> None:
        try:
            await self.actor.__pre_destroy__()
        except Exception as error:
            raise failure(error, self._address) from error
        self._retired = True

    @actors.concurrent
    def where(self) -> str:
        return self._address

    @actors.concurrent
    async def forget(self, stream: str) -> None:
        """Frees a stream whose reader was dropped. An actor may override the method for that."""
        await self.actor.__xoscar_destroy_generator__(stream)

    def forget_soon(self, stream: str) -> None:
        """Like forget(), for a reader in this process. A finalizer calls it, on any thread."""
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(lambda: self._start(object(), self.forget(stream)))

    @actors.concurrent
    def tell(self, message: Any) -> None:
        task = self._start(object(), self._answer(message, copied=False))
        self._told_tasks.add(task)
        task.add_done_callback(functools.partial(self._on_told, message[0]))

    def _on_told(self, method: object, task: asyncio.Task[Any]) -> None:
        self._told_tasks.discard(task)
        error = asyncio.CancelledError() if task.cancelled() else task.result()[1]
        what = f"{method}() of {self._uid!r} at {self._address}, which was told,"
        if isinstance(error, asyncio.CancelledError):
            self.loop.call_exception_handler({"message": f"{what} was cancelled before its end"})
        elif error is not None:
            self.loop.call_exception_handler({"message": f"{what} failed", "exception": error})

    @actors.concurrent
    async def call(self, key: bytes, message: Any) -> Any:
        return await self._finish(self._start(key, self._answer(message, copied=True)))

    @actors.concurrent
    def cancel(self, key: object) -> bool:
        """Cancels a call, and gives whether it was still running.

        As in xoscar, the call takes its first step before that, so its method may catch it.
        """
        task = self._calls.get(key)
        if task is None or task.done():
            return False
        self.loop.call_soon(task.cancel)
        return True

    async def call_here(self, message: Any) -> Any:
        """Like call(), for a caller on this loop. Nothing is copied."""
        task = self._start(key := object(), self._answer(message, copied=False))
        while not task.done():
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                if not self.cancel(key):
                    raise
        return await self._finish(task)

    def _start(self, key: object, work: Any) -> asyncio.Task[Any]:
        task = self._calls[key] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._calls.pop(key))
        return task

    async def _answer(self, message: Any, copied: bool) -> tuple[Any, BaseException | None]:
        try:
            result = await self.actor.__on_receive__(message)
            return _pack(result) if copied else result, None
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            return None, error

    async def _finish(self, task: asyncio.Task[Any]) -> Any:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(task)
        return self._outcome(
            (None, asyncio.CancelledError()) if task.cancelled() else task.result()
        )

    def _outcome(self, answer: tuple[Any, BaseException | None]) -> Any:
        result, error = answer
        if error is None:
            return result
        if self._pool_stopped and isinstance(error, asyncio.CancelledError):
            error = ServerClosed(f"the pool at {self._address} was stopped during the call")
        raise failure(error, self._address) from error


def _pack(result: Any) -> Any:
    """Copies a result now, because the actor's next call could change it before it is sent."""
    if type(result) in PLAIN_TYPES:
        return result
    try:
        return actors.Snapshot(result)
    except Exception as error:
        raise SendMessageFailed(f"the result cannot be pickled: {error}") from error
