"""Running the handlers of Node.serve(): on a callback thread, or on an event loop."""

import asyncio
import contextvars
import functools
import inspect
import logging
import threading
import time
import traceback
from asyncio import _enter_task, _leave_task
from collections.abc import Callable
from typing import Any, TypeAlias

from towline import _core, _log
from towline._call_tasks import CallTask, LazyTask, Work, continue_in
from towline._core import Message, Node, Op, _first_step

Take: TypeAlias = Op[Message]

_TIME_SLICE = 1e-3  # Seconds after which a plain handler lets other callbacks run.

_servers: dict[tuple[Node, str], "_Server"] = {}


def serve(node: Node, name: str, handler: Any) -> None:
    if handler is None:
        if server := _servers.get((node, name)):
            server.stop()
    elif not callable(handler):
        raise TypeError(f"serve() needs a function of a message, or None, not {handler!r}")
    elif any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__))):
        if asyncio._get_running_loop() is None:
            raise RuntimeError("an async handler runs on the loop that calls serve(): use one")
        LoopServer(node, name, functools.partial(_answer_later, name, handler))
    else:
        _ThreadServer(node, name, handler)


class _Server:
    def __init__(self, node: Node, name: str, objects: bool = False) -> None:
        node._start_serving(name, objects)
        self.node, self.name = node, name
        self.stopped = False
        self.lock = threading.RLock()
        _servers[node, name] = self

    def stop(self) -> None:
        """Once this returns it takes no more calls, since the name may have a new handler."""
        with self.lock:
            if not self.stopped:
                self.stopped = True
                del _servers[self.node, self.name]
                self.node._stop_serving(self.name)


def _refuse(take: Take, name: str, error: BaseException) -> None:
    place = traceback.extract_tb(error.__traceback__)[-1]
    what = "".join(traceback.format_exception_only(error)).strip().replace("\n", " ")
    why = f"{what[:250]} ({place.filename}, line {place.lineno})"
    _core._refuse(take, why.replace("\0", "?").encode(errors="replace"))
    _log.emit(logging.INFO, f"the handler of {name!r} failed", error)


class _ThreadServer(_Server):
    """The next call waits until the last reply has left, so a handler may reuse its buffer."""

    def __init__(self, node: Node, name: str, handler: Callable[[Message], Any]) -> None:
        self.handler = handler
        # While the handler runs: its call, its thread, and an op for which it has waited a while.
        self.take: Take | None = None
        self.thread = 0
        self.awaited: Op[Any] | None = None
        super().__init__(node, name)
        node._take_call(name).on_done(self._run)

    def _next(self) -> Take | None:
        with self.lock:
            return None if self.stopped else self.node._take_call(self.name)

    def _take_next(self, _reply: object) -> None:
        if take := self._next():
            take.on_done(self._run)

    def _run(self, take: Take) -> None:
        self.thread = threading.get_ident()
        deadline = time.monotonic() + _TIME_SLICE
        while not take.exception():
            if reply := self._answer(take):
                reply.on_done(self._take_next)
                return
            if not (following := self._next()):
                return
            take = following
            if time.monotonic() > deadline or not _core._spin(take):
                take.on_done(self._run)
                return
        self.stop()

    def _answer(self, take: Take) -> Op[None] | None:
        self.take = take
        try:
            result = self.handler(take.result())
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("the handler gave a coroutine: make it an `async def` itself")
            reply = _core._reply(take, b"" if result is None else result)
        except BaseException as error:
            _refuse(take, self.name, error)
            return None
        finally:
            self.take = self.awaited = None
        return None if type(result) is bytes else reply

    def waits_for(self, other: "_ThreadServer") -> bool:
        op, take = self.awaited, other.take
        return op is not None and take is not None and _core._follows(op, take)


def check_wait(op: Op[Any]) -> None:
    """Raises if this thread's handler waits for itself, directly or through other handlers.

    The extension calls this when a wait has lasted a while, by which time the replies to calls that
    were answered earlier have arrived.
    """
    busy = [s for s in list(_servers.values()) if isinstance(s, _ThreadServer) and s.take]
    ours = next((s for s in busy if s.thread == threading.get_ident()), None)
    if ours is None:
        return
    ours.awaited = op
    chains, seen = [[ours]], set()
    for chain in chains:
        for server in busy:
            if server in seen or not chain[-1].waits_for(server):
                continue
            if server is ours:
                ours.awaited = None
                names = " -> ".join(repr(link.name) for link in [*chain, ours])
                raise RuntimeError(
                    "deadlock: a plain handler waits for a call to itself: make it an `async def` "
                    f"({names})"
                )
            seen.add(server)
            chains.append([*chain, server])


async def _answer_later(name: str, handler: Any, take: Take, message: Message) -> None:
    try:
        result = await handler(message)
        _core._reply(take, b"" if result is None else result)
    except Exception as error:
        _refuse(take, name, error)
    except asyncio.CancelledError:
        _core._refuse(take, b"it was cancelled")
        raise


class LoopServer(_Server):
    """Runs `handle(take, message)` for each call, in order, with its own task and context.

    One task takes the calls, and runs the first step of each: see towline._call_tasks.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        handle: Callable[[Take, Message], Work],
        *,
        objects: bool = False,
    ) -> None:
        super().__init__(node, name, objects)
        self._suspended: dict[asyncio.Task[None], contextvars.Context] = {}
        self._handle = handle
        self._context = contextvars.copy_context()
        # Not through the loop's factory: an eager one would run it before `_taker` is set.
        self._taker = asyncio.Task(self._take_calls(), name=f"towline serves {self.name}")
        self._taker.add_done_callback(lambda _: self.stop())

    def suspended(self) -> list[tuple[asyncio.Task[None], contextvars.Context]]:
        """The task and the context of each call that is past its first step and has not ended."""
        return [(task, context) for task, context in self._suspended.items() if not task.done()]

    async def _take_calls(self) -> None:
        take_call, name, handle = self.node._take_call, self.name, self._handle
        new_context, new_task, taker = self._context.copy, LazyTask.__new__, self._taker
        loop, finished = taker.get_loop(), asyncio.Task(asyncio.sleep(0))
        await finished
        while not self.stopped:
            # These are made while there is no call yet, so that no caller waits for them.
            task, context = new_task(LazyTask), new_context()
            task.origin = finished, context
            take = take_call(name)
            try:
                work = handle(take, await take)
            except _core.Closed:
                return
            _leave_task(loop, taker)
            _enter_task(loop, task)
            try:
                awaited = _first_step(context, work)
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException:  # It fails this call alone.
                awaited = ()
            finally:
                _leave_task(loop, task)
                _enter_task(loop, taker)
            if awaited:
                continue_in(task, work, *awaited)
                self._track(take, task, context)
            del take, task, context, work
            if awaited:
                del awaited
                await asyncio.sleep(0)  # The call's task goes first, since `await take` may spin.

    def _track(self, take: Take, task: CallTask, context: contextvars.Context) -> None:
        self._suspended[task] = context
        task.add_done_callback(self._suspended.pop)
        if watch := _core._abandoned(take):
            watch.add_done_callback(lambda _: watch.exception() or task.cancel())
