"""The main pool, which owns a towline pool with a process for each sub-pool.

The sub-pools of a test:// group are towline pools of their own, without processes.
"""

import asyncio
import contextlib
import inspect
import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import towline
from towline import actors
from towline.compat._alias import LAYERS

from ... import _addresses
from ..._process import Process
from ..._process_agent import ProcessAgent
from ..._registry import Member, Registry, RegistryActor

_EXIT_TIMEOUT = 2.0  # Seconds for a sub-pool to end by itself.

_Hook = Callable[["MainActorPool", str], object] | None


class _Plan(NamedTuple):
    scheme: str | None
    port: int
    settings: dict[str, Any]
    python: str | None = None


def _settings(*values: Any) -> dict[str, Any]:
    names = "label", "env", "modules", "suspend_sigint", "use_uvloop", "logging_conf", "kwargs"
    return dict(zip(names, values, strict=True))


def _keeping_layers(env: dict[str, str] | None) -> dict[str, str] | None:
    """Under `towline compat`, a sub-pool's own PYTHONPATH must not hide the layers."""
    if env and "PYTHONPATH" in env and str(LAYERS) in sys.path:
        entries = filter(None, [str(LAYERS), env["PYTHONPATH"]])  # Python reads "" as ".".
        return {**env, "PYTHONPATH": os.pathsep.join(entries)}
    return env


class MainActorPool:
    """A group of pools, from create_actor_pool(). `async with` stops it.

    `sub_processes` has the process of each sub-pool, by address.
    """

    def __init__(self, host: str, in_process: bool, on_down: _Hook, on_recover: _Hook) -> None:
        self._host, self._in_process = host, in_process
        self._on_down, self._on_recover = on_down, on_recover
        self._registry = Registry()
        self._indexes = itertools.count(1)
        self._stopping: asyncio.Future[None] | None = None
        self._stopped = asyncio.Event()
        self.sub_processes: dict[str, Process] = {}

    @property
    def external_address(self) -> str:
        """The main pool's address."""
        return self._registry.main.address

    @property
    def stopped(self) -> bool:
        """Whether stop() has been called."""
        return self._stopping is not None

    # Starting

    async def _open(self, plans: list[_Plan], auto_recover: str | bool) -> None:
        self._auto_recover = auto_recover
        await self._start_here(
            0,
            plans[0],
            restart=True if auto_recover == "actor" else "empty",
            manual_restart=True,  # A program may replace recover_sub_pool(), which restarts.
            on_lost=self._lost,
            on_recovered=self._recovered,
        )
        starts = [asyncio.create_task(self._start_sub_pool(plan)) for plan in plans[1:]]
        try:
            await asyncio.gather(*starts)
        except BaseException:
            for start in starts:
                start.cancel()
            await asyncio.gather(*starts, return_exceptions=True)
            await self.stop()
            raise

    async def _start_sub_pool(self, plan: _Plan) -> str:
        index = next(self._indexes)
        if self._in_process:
            return await self._start_here(index, plan)
        pool = self._registry.main.pool
        with _as_os_error():
            process = await pool.add_process(
                _keeping_layers(plan.settings["env"]),
                port=plan.port,
                python=plan.python,
                uvloop=plan.settings["use_uvloop"],
            )
        try:
            facts = await self._facts(process)
            member = self._member(plan, pool, process, facts["address"])
            await self._start_agent(member)
        except BaseException:
            await pool.remove_process(process)
            raise
        self.sub_processes[member.address] = Process(facts["pid"])
        return self._admit(index, member)

    async def _start_here(self, index: int, plan: _Plan, **options: Any) -> str:
        place, token = _addresses.endpoint(f"{self._host}:{plan.port}"), _addresses.token()
        with _as_os_error():
            pool = await actors.start_pool(place, processes=0, token=token, **options)
        member = self._member(plan, pool, "owner", pool.address)
        _addresses.registries[member.address] = self._registry
        try:
            await self._start_agent(member)
            await pool.spawn(
                RegistryActor, [member.address], name=_addresses.REGISTRY, process="owner"
            )
        except BaseException:
            await _close(member)
            raise
        return self._admit(index, member)

    def _member(self, plan: _Plan, pool: actors.Pool, process: Any, native_address: str) -> Member:
        prefix = f"{plan.scheme}://" if plan.scheme and not self._in_process else ""
        address = f"{prefix}{self._host}:{_addresses.split(native_address)[1]}"
        return Member(address, pool, process, native_address, plan.settings)

    async def _start_agent(self, member: Member) -> None:
        arguments = member.address, member.settings, member.process != "owner"
        name = _addresses.agent_name(member.address)
        await member.pool.spawn(ProcessAgent, arguments, name=name, process=member.process)

    def _admit(self, index: int, member: Member) -> str:
        registry = self._registry
        registry.members = dict(sorted({**registry.members, index: member}.items()))
        registry.allocated[member.address] = {}
        for each in registry.members.values():  # They may have started in another order.
            if process := self.sub_processes.pop(each.address, None):
                self.sub_processes[each.address] = process
        return member.address

    async def _facts(self, process: int) -> Any:
        config = await self._registry.main.pool.config()
        return {facts["index"]: facts for facts in config["processes"]}[process]

    # Recovery

    def _member_in(self, process: int) -> Member | None:
        members = () if self.stopped else self._registry.members.values()
        return next((member for member in members if member.process == process), None)

    async def _lost(self, process: int) -> None:
        if member := self._member_in(process):
            member.recovery, child = asyncio.current_task(), self.sub_processes[member.address]
            if self._auto_recover != "actor":
                self._registry.allocated[member.address].clear()
            with contextlib.suppress(towline.Closed, KeyError):  # It has been removed meanwhile.
                child._ended((await self._facts(process))["status"])
            if self._member_in(process):
                await self._notify(self._on_down, member)
            if self._auto_recover and self._member_in(process):
                await self.recover_sub_pool(member.address)
                await self._notify(self._on_recover, member)

    async def _recovered(self, process: int) -> None:
        if member := self._member_in(process):
            if self._auto_recover != "actor":
                await self._start_agent(member)
            facts = await self._facts(process)
            self.sub_processes[member.address] = Process(facts["pid"])
            placed, rebuilt = self._registry.allocated[member.address], set(facts["actors"])
            for ref in [
                r for r in placed if _addresses.actor_name(r.address, r.uid) not in rebuilt
            ]:
                del placed[ref]

    async def _notify(self, hook: _Hook, member: Member) -> None:
        try:
            if hook and inspect.isawaitable(result := hook(self, member.address)):
                await result
        except Exception as error:
            report = {"message": f"the pool's hook {hook!r} failed", "exception": error}
            asyncio.get_running_loop().call_exception_handler(report)

    # What programs call

    async def append_sub_pool(
        self,
        label: str | None = None,
        internal_address: str | None = None,
        external_address: str | None = None,
        env: dict[str, str] | None = None,
        modules: Sequence[str] | None = None,
        suspend_sigint: bool | None = None,
        use_uvloop: bool | None = None,
        logging_conf: Any = None,
        start_python: str | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        """Starts another sub-pool on the main pool's host, and gives its address.

        `external_address` chooses its scheme and port.
        `use_uvloop` and `logging_conf` default to the last pool's.
        `start_python` is another interpreter, in which towline must be installed.
        """
        await self.start()
        last = list(self._registry.members.values())[-1].settings
        logging_conf = logging_conf or last["logging_conf"]
        use_uvloop = last["use_uvloop"] if use_uvloop is None else use_uvloop
        settings = _settings(label, env, modules, suspend_sigint, use_uvloop, logging_conf, kwargs)
        scheme = _addresses.scheme_of(external_address or self.external_address)
        port = _addresses.split(external_address or "")[1] or 0
        python = None if start_python == sys.executable else start_python
        return await self._start_sub_pool(_Plan(scheme, port, settings, python))

    async def recover_sub_pool(self, address: str) -> None:
        """Restarts a dead sub-pool. With `auto_recover`, the pool calls this once for each death.

        A program may replace it. The sub-pool then stays dead, unless the replacement calls this.
        """
        member = self._registry.member(address)
        if member.process != "owner":
            with _as_os_error():
                await member.pool.restart_process(member.process)

    async def start_monitor(self) -> None:
        """Does nothing, since the pool watches each sub-pool from its start."""

    async def handoff_to(self, *args: Any, **kwargs: Any) -> None:
        """Raises NotImplementedError."""
        raise NotImplementedError(
            "on towline, sub-pools end with their main pool, and cannot be handed to another: "
            "stop this pool, and make its actors anew in the other"
        )

    async def remove_sub_pool(
        self, external_address: str, timeout: float | None = None, force: bool = False
    ) -> None:
        """Ends a sub-pool. It is killed after `timeout` seconds (2), or with `force` at once."""
        registry = self._registry
        member = registry.member(external_address)
        if member is registry.main:
            raise KeyError(f"{external_address} is the main pool, not a sub-pool: stop() it")
        registry.members = {i: each for i, each in registry.members.items() if each is not member}
        del registry.allocated[member.address]
        grace = 0 if force else _EXIT_TIMEOUT if timeout is None else timeout
        await asyncio.shield(self._end(member, self.sub_processes.pop(member.address, None), grace))

    async def _end(self, member: Member, process: Process | None, grace: float) -> None:
        if process is None or member.process == "owner":
            return await _close(member)
        removal = asyncio.create_task(member.pool.remove_process(member.process))
        if not (await asyncio.wait([removal], timeout=grace))[0]:
            if grace:
                message = (
                    f"the sub-pool at {member.address} is killed, since it had not ended after "
                    f"{grace:g} s. Tells that it has not finished are lost"
                )
                asyncio.get_running_loop().call_exception_handler({"message": message})
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL)
        status = await removal
        process._ended(-signal.SIGKILL if status is None else status)

    async def start(self) -> None:
        """A pool starts when it is created, so this only checks that it has not been stopped."""
        if self.stopped:
            raise RuntimeError("the pool has been stopped, and cannot start again: create another")

    async def join(self, timeout: float | None = None) -> None:
        """Waits until the pool has stopped, or for `timeout` seconds."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), timeout)

    async def stop(self) -> None:
        """Ends every pool of the group. No `__pre_destroy__` runs."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        main, *subs = self._registry.members.values()
        try:
            ends = [
                self._end(sub, self.sub_processes.get(sub.address), _EXIT_TIMEOUT) for sub in subs
            ]
            await asyncio.gather(*ends)
        finally:
            await _close(main)
            self._stopped.set()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


async def _close(member: Member) -> None:
    _addresses.registries.pop(member.address, None)
    await member.pool.close()


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except towline.Error as error:
        raise OSError(f"the pool could not start: {error}") from error
