"""The pool itself, in its owner's process: it keeps processes running, and knows every actor.

Calls to actors never pass through it.
"""

import asyncio
import contextlib
import inspect
import itertools
import logging
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from towline import _log
from towline._core import Closed, ConnectError, NotFound, PeerLost, Timeout
from towline._options import endpoint
from towline.actors import _routes
from towline.actors._connection import connection_to, node_for
from towline.actors._deaths import DeathReports
from towline.actors._host import Host
from towline.actors._process import Child, describe
from towline.actors._ref import ActorRef, Method, ask_host, drain
from towline.actors._slot import missing

GRACE_SECONDS = 5.0  # For tells, and then for `on_stop`, as a process is being closed.
FAILED_STARTS = 3  # In a row, after which a process stays dead.
_TELLS_LOST = "Any tells that it had not finished are lost"

Restart = bool | Literal["empty"]
Hook = Callable[[int], object] | None


@dataclass(eq=False)
class _Process:
    index: int | Literal["owner"]
    env: dict[str, str]
    address: str = ""
    state: Literal["starting", "running", "dead"] = "starting"
    python: str | None = None
    uvloop: bool = False
    why: str = "was removed"  # Why it is dead.
    leaving: bool = False
    restarts: int = 0
    status: int | None = None  # Its last exit status.
    child: Child | None = None
    monitor: asyncio.Task[None] | None = None
    setting_up: asyncio.Task[None] | None = None
    actors_ready: bool = False  # Since its last start, it has made all its actors.
    killed: bool = False  # Since its last start, kill() was called for it.
    death_reported: bool = False  # Its death during the pool's close has been reported.
    listening: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # Running or dead.
    restart_allowed: asyncio.Event = field(default_factory=asyncio.Event)
    specs: dict[str, bytes | None] = field(default_factory=dict)  # None while it is being made.


class Supervisor:
    """Its public methods are those that any process with the token can call."""

    def __init__(
        self,
        host: Host,
        interface: str,
        restart: Restart,
        manual: bool,
        on_lost: Hook,
        on_recovered: Hook,
    ) -> None:
        self._host, self._interface, self._restart = host, interface, restart
        self._manual, self._on_lost, self._on_recovered = manual, on_lost, on_recovered
        self._owner = _Process("owner", {}, host.address, "running")
        self._owner.settled.set()
        self._processes: dict[int, _Process] = {}
        self._process_by_actor: dict[str, _Process] = {}  # By actor's name.
        self._reserved: dict[socket.socket, int] = {}  # The ports of the processes.
        self._indexes = itertools.count()
        self._closing = False
        self._node = node_for(host.token)
        self._deaths = DeathReports(host.node)

    def _ask(self, process: _Process, method: str) -> Method:
        return ask_host(
            connection_to(process.address, self._host.address, self._host.token), method
        )

    def _process(self, index: int | str) -> _Process:
        if index == "owner":
            return self._owner
        if index not in self._processes:
            raise NotFound(f"the pool has no process {index!r}: it has {list(self._processes)}")
        return self._processes[int(index)]

    def _at(self, address: str) -> _Process:
        for process in self._owner, *self._processes.values():
            if process.address == address:
                return process
        raise NotFound(f"the pool at {self._host.address} no longer has a process at {address}")

    def _check_open(self) -> None:
        if self._closing:
            raise Closed(f"the pool at {self._host.address} is closed: start a new one")

    def config(self) -> dict[str, Any]:
        def describe(process: _Process) -> dict[str, Any]:
            return {
                "index": process.index,
                "address": process.address,
                "pid": process.child.pid if process.child else os.getpid(),
                "env": process.env,
                "state": process.state,
                "restarts": process.restarts,
                "status": process.status,
                "actors": list(process.specs),
            }

        return {
            "address": self._host.address,
            "restart": self._restart,
            "owner": describe(self._owner),
            "processes": [describe(each) for each in self._processes.values() if each.address],
        }

    # Actors

    async def spawn(self, spec: bytes, kind: str, name: str | None, index: Any) -> ActorRef:
        self._check_open()
        name = name or f"{kind}-{secrets.token_hex(4)}"
        if name in self._process_by_actor:
            raise ValueError(f"the pool has an actor named {name!r}: get() it, or use another name")
        process = self._least_used() if index is None else self._process(index)
        self._process_by_actor[name], process.specs[name] = process, None
        try:
            await self._until_running(process)
            await self._ask(process, "create")(name, spec)
        except BaseException as error:
            self.forget(name)
            if isinstance(error, asyncio.CancelledError) and process.state == "running":
                self._ask(process, "discard").tell(name)
            raise
        if name in self._process_by_actor:
            process.specs[name] = spec if self._restart is True and process.child else b""
        return self._ref(process, name)

    def _least_used(self) -> _Process:
        alive = [p for p in self._processes.values() if p.state != "dead" and not p.leaving]
        if self._processes and not alive:
            raise PeerLost("every process of the pool is dead: add one with add_process()")
        return min(alive, key=lambda process: len(process.specs), default=self._owner)

    def _ref(self, process: _Process, name: str) -> ActorRef:
        return ActorRef(process.address, name, self._host.address)

    def get(self, name: str) -> ActorRef:
        if name not in self._process_by_actor or self._process_by_actor[name].specs[name] is None:
            raise NotFound(
                f"the pool at {self._host.address} has no actor {name!r}: spawn it first"
            )
        return self._ref(self._process_by_actor[name], name)

    def forget(self, name: str) -> None:
        if process := self._process_by_actor.pop(name, None):
            del process.specs[name]

    def _forget_made(self, process: _Process) -> None:
        for name in [name for name, spec in process.specs.items() if spec is not None]:
            self.forget(name)

    # Processes

    async def add_process(
        self, env: dict[str, str], port: int, python: str | None = None, uvloop: bool = False
    ) -> int:
        self._check_open()
        index = next(self._indexes)
        reservation = _reserve(self._interface, port or self._choose_port())
        self._reserved[reservation] = reservation.getsockname()[1]
        process = self._processes[index] = _Process(index, env, python=python, uvloop=uvloop)
        process.monitor = asyncio.create_task(self._monitor(process, reservation))
        process.monitor.add_done_callback(lambda _: self._mark_dead(process, reservation))
        try:
            await self._until_running(process)
        except BaseException:
            process.leaving = True
            process.monitor.cancel()
            self._processes.pop(index, None)
            raise
        return index

    def _choose_port(self) -> int:
        """The node knows which ports TOWLINE_PORT allows. Any other is left to the kernel."""
        if not (os.environ.get("TOWLINE_PORT") or os.environ.get("TOWLINE_ADVERTISE")):
            return 0
        with contextlib.ExitStack() as taken:
            while True:
                listener = taken.enter_context(self._host.node.listen((self._interface, 0)))
                port = _routes.split(listener.local_address)[1]
                if port not in self._reserved.values():
                    return port

    def started(self, index: int, address: str, local_address: str, since: float) -> None:
        process = self._process(index)
        _routes.learn(self._host.address, address, local_address)
        assert process.child
        self._deaths.add(address, since, process.child)
        process.address = address
        process.listening.set()

    async def _until_running(self, process: _Process) -> None:
        while process.state == "starting":
            await process.settled.wait()
        if process.state == "dead":
            raise PeerLost(f"process {process.index} of the pool is dead: it {process.why}")

    async def _monitor(self, process: _Process, reservation: socket.socket) -> None:
        failures = 0
        try:
            while True:
                status = await self._run(process, endpoint(reservation.getsockname()[:2]))
                failures = 0 if process.actors_ready or process.killed else failures + 1
                first_start_failed = failures and not process.restarts
                if status and not process.killed:
                    self._report_death_at_close(process)
                if process.leaving or first_start_failed:
                    if not process.leaving:
                        how, newline, output = process.why.partition("\n")
                        process.why = f"{how} as it started{newline}{output}"
                    return
                _log.emit(logging.WARNING, f"process {process.index} {describe(status)}", None)
                if not process.killed:
                    what = f"process {process.index} of the pool {describe(status)}"
                    _report(f"{what}. {_TELLS_LOST}")
                if self._manual:
                    process.state = "dead"
                    process.settled.set()
                    process.restart_allowed.clear()
                    # The hook may restart or remove the process, so the monitor does not wait.
                    self._host.in_background(_notify(self._on_lost, process))
                else:
                    process.state = "starting"
                    process.settled.clear()
                    await _notify(self._on_lost, process)
                if not self._restart or failures == FAILED_STARTS or process.leaving:
                    return
                if self._restart == "empty":
                    self._forget_made(process)
                if self._manual:
                    await process.restart_allowed.wait()
                process.restarts += 1
        except Exception as error:
            process.why = f"could not be started ({error})"

    def _mark_dead(self, process: _Process, reservation: socket.socket) -> None:
        del self._reserved[reservation]
        reservation.close()
        self._forget_made(process)
        process.state = "dead"
        process.settled.set()
        if process.leaving:
            self._processes.pop(int(process.index), None)

    async def _run(self, process: _Process, address: str) -> int:
        """Runs the process once, and gives its exit status."""
        specs = {name: spec for name, spec in process.specs.items() if spec}
        settings = {
            "address": address,
            "pool": self._host.address,
            "owner": self._host.local_address,
            "token": self._host.token,
            "uvloop": process.uvloop,
        }
        process.listening.clear()
        process.actors_ready = process.killed = False
        process.child = child = Child(
            process.python,
            process.env,
            {**settings, "index": process.index, "expected": list(specs)},
        )
        process.setting_up = setting_up = asyncio.create_task(self._set_up(process, specs))
        try:
            await child.ended()
        except asyncio.CancelledError:
            if not process.leaving and not await self._drain(process):  # The loop is ending.
                _report_kill(process, "the pool's loop ended")
            raise
        finally:
            setting_up.cancel()
            child.kill()
            process.status = status = await child.ended()
            process.why = child.report(0)
        return status

    async def _set_up(self, process: _Process, specs: dict[str, bytes]) -> None:
        """The process is "running" before its actors are back: their `on_start` may spawn there."""
        await process.listening.wait()
        create = self._ask(process, "create")
        made = [create(name, spec) for name, spec in specs.items()]
        process.state = "running"
        process.settled.set()
        errors = await asyncio.gather(*made, return_exceptions=True)
        if any(isinstance(error, ConnectionError) for error in errors):
            await self._reach(process)  # If it has died again, this is cancelled.
        for name, error in zip(specs, errors, strict=True):
            if error:
                _report(f"the actor {name!r} could not be made anew, and is gone", error)
                self.forget(name)
        process.actors_ready = True
        if process.restarts:
            await asyncio.shield(self._host.in_background(_notify(self._on_recovered, process)))

    async def _reach(self, process: _Process) -> None:
        """Waits until the process is dead, or answers, as it does even while its actors compute."""
        while process.state != "dead":
            with contextlib.suppress(ConnectionError, Timeout):
                target = _routes.find(process.address, self._host.address)
                peer = await self._node.connect(target, timeout=self._node.peer_timeout)
                await peer.close()
                return
            await asyncio.sleep(0.02)

    async def await_process(self, address: str) -> None:
        """Connects to the process too, since its `state` may not show its death yet."""
        process = self._at(address)
        await self._reach(process)
        if process.state == "dead":
            await self._until_running(process)

    async def recovered(self, index: int | None) -> None:
        for process in list(self._processes.values()) if index is None else [self._process(index)]:
            if process.address:
                await self._reach(process)
            while process.state != "dead":
                await process.settled.wait()
                if setting_up := process.setting_up:
                    await asyncio.wait([setting_up])
                    if not setting_up.cancelled():
                        break

    async def restart_process(self, index: int) -> None:
        self._check_open()
        process = self._process(index)
        await self.recovered(index)
        if process.state == "dead" and process.monitor and not process.monitor.done():
            process.state = "starting"
            process.settled.clear()
            process.restart_allowed.set()
            await self.recovered(index)
        await self._until_running(process)

    async def kill(self, address: str, name: str) -> None:
        process = self._at(address)
        if name not in process.specs:
            raise missing(name, address)
        if not (child := process.child):
            raise ValueError("that actor lives in the pool's owner, which kill() spares: stop() it")
        process.killed = True
        child.cause = "got signal 9 (SIGKILL), as it was killed on request"
        child.kill()
        await child.ended()

    async def remove_process(self, index: int) -> int | None:
        process = self._process(index)
        if process is self._owner:
            raise ValueError("the pool's owner cannot be removed: close the pool")
        process.leaving = True
        try:
            await self._drain(process)
        finally:
            await self._remove(process)
        return process.status

    async def _drain(self, process: _Process) -> bool:
        """Lets the tells that its actors have got finish. Gives whether they all did."""
        connection = connection_to(process.address, self._host.address, self._host.token)
        if process.state != "running" or not connection.connected():
            return True
        calls = [
            drain(connection, name) for name, made in process.specs.items() if made is not None
        ]
        try:
            async with asyncio.timeout(GRACE_SECONDS):
                left = await asyncio.gather(*calls, return_exceptions=True)
        except TimeoutError:
            return False
        if any(isinstance(error, PeerLost) for error in left):
            self._report_death_at_close(process)
        return not any(count for count in left if isinstance(count, int))

    def _report_death_at_close(self, process: _Process) -> None:
        """Its monitor may notice it, or its drain, or both."""
        if self._closing and not process.death_reported:
            process.death_reported = True
            _report(f"process {process.index} of the pool died as that closed. {_TELLS_LOST}")

    async def _remove(self, process: _Process) -> None:
        assert process.monitor
        monitor = process.monitor
        if process.state == "running":
            if process.child and not process.child.has_ended():
                process.child.cause = "was ended, since it was removed or its pool was closed"
            # The process may end before it answers, and its monitor tells how it ended.
            asked = asyncio.ensure_future(self._ask(process, "shut_down")())
            asked.add_done_callback(lambda done: done.cancelled() or done.exception())
        else:
            monitor.cancel()

        def give_up() -> None:
            _report_kill(process, f"it had not ended {GRACE_SECONDS:g} s after it was closed")
            monitor.cancel()

        deadline = asyncio.get_running_loop().call_later(GRACE_SECONDS, give_up)
        monitor.add_done_callback(lambda _: deadline.cancel())
        await asyncio.wait([monitor])
        self._processes.pop(int(process.index), None)

    async def _close(self) -> None:
        self._closing = True
        for process in self._processes.values():
            process.leaving = True
        # No actor stops before all have drained, since a tell may call any other.
        await asyncio.gather(*map(self._drain, [self._owner, *self._processes.values()]))
        ours = asyncio.create_task(self._host.stop_all_actors())
        removals = [self._remove(process) for process in self._processes.values()]
        await asyncio.gather(asyncio.wait([ours], timeout=GRACE_SECONDS), *removals)
        ours.cancel()
        await self._host.close()


def _reserve(host: str, port: int) -> socket.socket:
    """A socket that is bound but does not listen keeps a port for every restart of a process."""
    family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    reservation = socket.socket(family, kind)
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(place)
    except OSError as error:
        reservation.close()
        raise ConnectError(f"cannot use port {port} of {host} ({error}): choose another") from None
    return reservation


async def _notify(hook: Hook, process: _Process) -> None:
    try:
        if hook and inspect.isawaitable(result := hook(int(process.index))):
            await result
    except Exception as error:
        _report(f"the pool's hook {hook!r} failed", error)


def _report(message: str, error: BaseException | None = None) -> None:
    """Unlike towline's logger, asyncio's writes to standard error by default."""
    asyncio.get_running_loop().call_exception_handler({"message": message, "exception": error})


def _report_kill(process: _Process, why: str) -> None:
    cure = "to wait for them, await actors.stop(ref) first"
    _report(f"process {process.index} of the pool is killed, since {why}. {_TELLS_LOST}: {cure}")
