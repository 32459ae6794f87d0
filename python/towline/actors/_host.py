"""The actors of one process, behind one listener."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from towline import _objects
from towline._calls import LoopServer, Take
from towline._core import (
    Cancelled,
    Error,
    Message,
    Node,
    PeerLost,
    _decode,
    _encode,
    _refuse,
    _reply,
    _request,
)
from towline.actors import _cycles, _routes, _token, _wire
from towline.actors._connection import connection_to
from towline.actors._copies import Exports, all_exports
from towline.actors._ref import Method
from towline.actors._slot import CONCURRENT, Invocation, Slot, Tell, current, missing
from towline.actors._streams import Stream
from towline.actors._wire import CALL, CLOSE, DRAIN, OPEN, STOP, TELL

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
_DRAIN_SECONDS = 1.0  # The wait for each next tell to finish, since some run for ever.


class Host:
    """`pool` is None in the pool's owner. Calls to `expected` actors wait until they are made."""

    def __init__(
        self,
        address: str,
        pool: str | None,
        token: bytes,
        expected: list[str],
        advertise: str | None = None,
    ) -> None:
        self.node = Node(token=token, allow_anyone=False, advertise=advertise)
        listener = self.node.listen(address)
        self.address, self.local_address = listener.address, _dialable(listener.local_address)
        self.identity = secrets.token_hex(8)  # Pools behind NAT can have the same address.
        self.pool, self.token = pool or self.address, token
        _routes.exact[self.address] = self.local_address
        self.slots = {name: Slot(self, name) for name in expected}
        self.exports = Exports(self.node, self.address, self.pool)
        all_exports.append(self.exports)
        _token.hosted.append(token)
        self.shutdown_requested = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.install(_wire.HOST, _Services(self))
        self.install(_wire.EXPORTS, self.exports)
        self.server = LoopServer(self.node, _wire.SERVICE, self._handle, objects=True)
        self._loop_guard = self.in_background(asyncio.Event().wait())  # Cancelled as the loop ends.
        self._loop_guard.add_done_callback(self._on_loop_end)

    def install(self, name: str, services: object) -> None:
        """Adds an actor of towline's own, all of whose methods are concurrent."""
        slot = self.slots[name] = Slot(self, name)
        slot.actor, slot.ready, slot.holder, slot.serialized = services, True, None, False

    def ask_supervisor(self, method: str) -> Method:
        return Method(connection_to(self.pool, self.pool, self.token), _wire.SUPERVISOR, method)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def watch(self, slot: Slot) -> None:
        if not slot.watched:
            _cycles.watch(slot)

    async def _handle(self, take: Take, message: Message) -> None:
        peer = message.peer
        if not peer.trusted:
            _refuse(take, b"the caller has not proved the pool's token")
            return
        kind, invocation, result = TELL, None, None  # An unreadable request may be a tell.
        try:
            kind, serial, name, subject, args, kwargs = _request(take)
            slot = self.slots.get(name)
            if slot is None:
                raise missing(name, self.address)
            invocation = (Tell if kind == TELL else Invocation)(slot, peer, serial, subject)
            current.set(invocation)
            if not slot.ready:
                await slot.enter(invocation)
            if kind <= TELL:
                exclusive = slot.exclusive.get(subject)
                if exclusive is None:
                    exclusive = slot.look_up(subject)
                method = getattr(slot.actor, subject)
            else:
                method, exclusive = self._special(kind, invocation, subject, args, kwargs)
                args, kwargs = (), {}
            if not exclusive:
                if slot.holder is invocation:
                    slot.leave(invocation)
            elif slot.holder is None:
                slot.holder = invocation
            elif slot.holder is not invocation:
                await slot.enter(invocation)
            result = method(*args, **kwargs)
            if type(result) not in _PLAIN and inspect.isawaitable(result):
                result = await result
            reply = b"" if kind == TELL else _encode((True, result))
            if type(reply) is list:
                # Tasks and other calls run while the reply leaves, and may change its arrays.
                result = None
                _objects.unshare(reply)
            leaving = _reply(take, reply)
        except (SystemExit, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self._fail(take, kind, invocation, result, error)
        else:
            # The next call waits, or a slow caller would have the actor pile up large replies.
            if leaving and type(reply) is list:
                with contextlib.suppress(Error):
                    await leaving
        finally:
            if invocation:
                invocation.slot.leave(invocation)

    def _special(
        self, kind: int, invocation: Invocation, subject: Any, args: Any, kwargs: Any
    ) -> tuple[Callable[[], Any], bool]:
        slot, peer = invocation.slot, invocation.peer
        assert peer
        if kind == STOP:
            return lambda: self._stop(slot), True
        if kind == DRAIN:
            return lambda: self._drain(slot), False
        if kind == OPEN:
            stream = Stream(slot, peer, invocation.serial, subject, args, kwargs)
        elif (peer, subject) in slot.streams:
            stream = slot.streams[peer, subject]
        elif kind == CLOSE:
            return lambda: None, False
        else:
            raise PeerLost(f"the stream of {slot.name!r} broke off: its actor or connection is new")
        invocation.method = stream.name
        return stream.close if kind == CLOSE else stream.step, stream.exclusive

    def _fail(
        self,
        take: Take,
        kind: int,
        invocation: Invocation | None,
        result: object,
        error: BaseException,
    ) -> None:
        what = f"{invocation.slot.name}.{invocation.method}()" if invocation else "a call"
        unreported = kind == TELL
        if isinstance(error, asyncio.CancelledError):
            error = Cancelled(f"{what} was cancelled in its own process, or its actor stopped")
        elif kind == CALL and (inspect.isgenerator(result) or inspect.isasyncgen(result)):
            error = TypeError(f"{what} is a generator: iterate over its stream(...)")
        elif kind == CLOSE and invocation:
            unreported = True
        if unreported:
            report = {"message": f"{what} failed at {self.address}", "exception": error}
            asyncio.get_running_loop().call_exception_handler(report)
        _reply(take, _encode((False, _wire.pack(error, self.address))))

    async def create(self, name: str, spec: bytes) -> None:
        """Makes an actor. The current call holds its slot, so cycles via `on_start` are found."""
        slot = self.slots.get(name)
        if slot is None or slot.actor is not None:  # An old actor of that name may be stopping.
            slot = self.slots[name] = Slot(self, name)
        invocation = slot.holder = current.get()
        invocation.slot, invocation.method = slot, "on_start"
        try:
            cls, args, kwargs = _decode(spec)
            slot.actor = cls(*args, **kwargs)
            vars(slot.actor).setdefault("ref", slot.ref)
            if hasattr(slot.actor.on_start, CONCURRENT):
                slot.ready = True
                slot.leave(invocation)
            await _run_hook(slot.actor.on_start)
            slot.ready = True
        except BaseException:
            self._remove(slot)
            raise

    async def _drain(self, slot: Slot) -> int:
        """An actor that runs tells in tasks of its own lists those in `_told_tasks`."""
        tells = set(getattr(slot.actor, "_told_tasks", ()))
        for task, context in self.server.suspended():
            invocation = context.get(current)
            if isinstance(invocation, Tell) and invocation.slot is slot:
                tells.add(task)
        while tells:
            finished, tells = await asyncio.wait(tells, timeout=_DRAIN_SECONDS)
            if not finished:
                break
        return len(tells)

    async def _stop(self, slot: Slot) -> None:
        try:
            await self._finalize(slot)
        finally:
            with contextlib.suppress(Error):
                await asyncio.shield(self.ask_supervisor("forget")(slot.name))

    async def _finalize(self, slot: Slot) -> None:
        try:
            self._cancel_calls(slot)
            for stream in list(slot.streams.values()):
                await stream.close()
            await _run_hook(slot.actor.on_stop)
        finally:
            self._remove(slot)

    def _remove(self, slot: Slot) -> None:
        """Calls that are queued for the actor then get NotFound."""
        slot.removed = True
        if self.slots.get(slot.name) is slot:
            del self.slots[slot.name]
        self.exports._end_all(slot)
        self._cancel_calls(slot)

    def _cancel_calls(self, slot: Slot) -> None:
        """Cancels the actor's running calls, except the current one."""
        for task, context in self.server.suspended():
            invocation = context.get(current)
            if (
                invocation
                and invocation.slot is slot
                and not invocation.waiter
                and invocation is not current.get()
            ):
                task.cancel()

    async def stop_now(self, slot: Slot) -> None:
        """Stops an actor without waiting for its calls."""
        invocation = Invocation(slot, None, 0, "on_stop")
        current.set(invocation)
        for waiting in slot.queue:
            if waiting.waiter and not waiting.waiter.done():
                waiting.waiter.set_exception(missing(slot.name, self.address))
        self._cancel_calls(slot)
        try:
            await slot.enter(invocation)
            await self._finalize(slot)
        except Exception as error:
            if slot.ready and slot.holder is invocation:
                report = {"message": f"{slot.name}.on_stop() failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(report)
        finally:
            slot.leave(invocation)

    def _on_loop_end(self, _: object) -> None:
        all_exports.remove(self.exports)
        _token.hosted.remove(self.token)
        _routes.exact.pop(self.address, None)
        self.node.close()

    async def close(self) -> None:
        with contextlib.suppress(Error):
            await self.node.close()
        self._loop_guard.cancel()

    async def stop_all_actors(self) -> None:
        slots = [slot for name, slot in self.slots.items() if not name.startswith("\0")]
        await asyncio.gather(*(self.stop_now(slot) for slot in slots if slot.actor is not None))


def _dialable(bound: str) -> str:
    """A wildcard is reached through loopback. IPv6's takes IPv4 too."""
    host, port = _routes.split(bound)
    return f"127.0.0.1:{port}" if host in ("0.0.0.0", "::") else bound


async def _run_hook(hook: Callable[[], Any]) -> None:
    if inspect.isawaitable(result := hook()):
        await result


class _Services:
    """What others ask of a process, rather than of one of its actors."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def pool(self) -> str:
        return self._host.pool

    def describe(self) -> tuple[str, str, str]:
        return self._host.pool, self._host.address, self._host.identity

    def has(self, name: str) -> bool:
        return name in self._host.slots

    async def create(self, name: str, spec: bytes) -> None:
        await self._host.create(name, spec)

    async def discard(self, name: str) -> None:
        if slot := self._host.slots.get(name):
            await self._host.stop_now(slot)

    def probe(self, serial: int, chain: _cycles.CallChain) -> None:
        _cycles.on_probe(self._host, serial, chain)

    def shut_down(self) -> None:
        self._host.shutdown_requested.set()
