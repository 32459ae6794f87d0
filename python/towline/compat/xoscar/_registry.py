"""The main pool's record of its group: the pools, their actors, and the strategy that placed each.

Calls to actors do not pass through it.
"""

import asyncio
import os
from dataclasses import dataclass
from typing import Any, Literal

import towline
from towline import actors

from . import _actor_host, _addresses
from ._failures import Failure, failure, translate
from .backends.allocate_strategy import Allocated, AllocateStrategy
from .backends.config import ActorPoolConfig
from .core import ActorRef
from .errors import ActorAlreadyExist, ActorNotExist


@dataclass
class Member:
    """One of xoscar's pools, as a process of one of towline's."""

    address: str
    pool: actors.Pool
    process: int | Literal["owner"]
    native_address: str
    settings: dict[str, Any]
    recovery: asyncio.Task[None] | None = None  # Deals with the latest death of its process.

    def actor_host(self, uid: Any) -> Any:
        name = _addresses.actor_name(self.address, uid)
        return actors.ActorRef(self.native_address, name, self.pool.address)


class Registry:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.members: dict[int, Member] = {}  # By process index. The main pool is first.
        self.allocated: Allocated = {}

    @property
    def main(self) -> Member:
        return self.members[0]

    def member(self, address: str) -> Member:
        port = _addresses.split(address)[1]
        for member in self.members.values():
            if _addresses.split(member.address)[1] == port:
                return member
        raise KeyError(f"the group of {self.main.address} has no pool at {address}")

    async def answer(self, request: str, *args: Any) -> Any:
        try:
            return await getattr(self, request)(*args)
        except Failure:
            raise
        except Exception as error:
            raise failure(translate(error), self.main.address) from error

    # Requests

    async def config(self) -> ActorPoolConfig:
        pools = {
            index: {**member.settings, "external_address": [member.address]}
            for index, member in self.members.items()
        }
        return ActorPoolConfig(
            {"pools": pools, "mapping": {a: _addresses.endpoint(a) for a in self.allocated}}
        )

    async def create(self, address: str, uid: Any, spec: Any, strategy: AllocateStrategy) -> str:
        """Chooses a pool and records the choice in one step, so that strategies see every actor."""
        member = self.member(address)
        if member is self.main:
            config = await self.config()
            member = self.member(strategy.get_allocated_address(config, self.allocated))
        ref, placed = ActorRef(member.address, uid), self.allocated[member.address]
        if ref in placed:
            raise ActorAlreadyExist(f"Actor {uid!r} already exists at {member.address}")
        placed[ref] = strategy, None
        key = os.urandom(8).hex()
        if member.process == "owner":
            _actor_host.handed_over[key], spec = spec, key
        try:
            name = _addresses.actor_name(member.address, uid)
            arguments = member.address, uid, spec
            await member.pool.spawn(
                _actor_host.ActorHost, arguments, name=name, process=member.process
            )
        except BaseException:
            placed.pop(ref, None)
            raise
        finally:
            _actor_host.handed_over.pop(key, None)
        placed[ref] = strategy, None  # Its process may have restarted meanwhile.
        return member.address

    async def find(self, address: str, uid: Any, anywhere: bool) -> str:
        """Looks in the pool at `address`. With `anywhere`, or for a main pool, it looks in all."""
        asked = self.member(address)
        others = self.members.values() if anywhere or asked is self.main else ()
        for member in asked, *others:
            if ActorRef(member.address, uid) in self.allocated[member.address]:
                return member.address
        raise ActorNotExist(f"Actor {uid!r} does not exist at {address}: create it first")

    async def destroy(self, address: str, uid: Any) -> None:
        member = self.member(await self.find(address, uid, False))
        actor_host = member.actor_host(uid)
        try:
            await actor_host.retire()
            await asyncio.shield(self._remove(member, uid))
        except towline.NotFound:
            raise ActorNotExist(f"Actor {uid!r} at {address} was destroyed already") from None

    async def _remove(self, member: Member, uid: Any) -> None:
        await actors.stop(member.actor_host(uid))
        self.allocated.get(member.address, {}).pop(ActorRef(member.address, uid), None)

    async def kill(self, address: str, uid: Any) -> None:
        member = self.member(await self.find(address, uid, True))
        if member.process == "owner":
            raise ValueError("Cannot kill an actor in the main pool's process: destroy it")
        await actors.kill(member.actor_host(uid))

    async def recovered(self, address: str) -> None:
        member = self.member(address)
        if member.process != "owner":
            await member.pool.recovered(member.process)
            while member.recovery and not member.recovery.done():
                await asyncio.wait([member.recovery])


class RegistryActor(actors.Actor):
    """Answers for the registry when the question comes from another process or loop."""

    def __init__(self, address: str) -> None:
        self._registry = _addresses.registries[address]

    @actors.concurrent
    async def answer(self, request: str, *args: Any) -> Any:
        return await self._registry.answer(request, *args)
