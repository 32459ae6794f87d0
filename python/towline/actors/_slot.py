"""One actor in its process: the object, and the queue of calls that wait for it."""

import asyncio
import collections
import contextvars
from typing import TYPE_CHECKING, Any

from towline._core import NotFound, Peer
from towline.actors._ref import ActorRef

if TYPE_CHECKING:
    from towline.actors._host import Host
    from towline.actors._streams import Stream

CONCURRENT = "_towline_concurrent"


class Invocation:
    """A call that has arrived. It has a `waiter` while it waits for the actor."""

    __slots__ = "method", "peer", "serial", "slot", "waiter"

    def __init__(self, slot: "Slot", peer: Peer | None, serial: int, method: str) -> None:
        self.slot, self.peer, self.serial, self.method = slot, peer, serial, method
        self.waiter: asyncio.Future[None] | None = None


class Tell(Invocation):
    """A one-way call. Its caller would not learn that it was dropped, so draining waits for it."""

    __slots__ = ()


current: contextvars.ContextVar[Invocation] = contextvars.ContextVar("towline.actors")


def missing(name: str, address: str) -> NotFound:
    return NotFound(
        f"there is no actor {name!r} at {address}: it was stopped, or never made. Spawn it first"
    )


class Slot:
    """An actor and its lock. The lock is held until the actor is `ready`, so early calls wait."""

    def __init__(self, host: "Host", name: str) -> None:
        self.host, self.name = host, name
        self.ref = ActorRef(host.address, name, host.pool)
        self.actor: Any = None
        self.ready = self.removed = False
        self.serialized = True
        self.exclusive: dict[str, bool] = {}  # Caches look_up(), by method name.
        self.holder: Invocation | None = Invocation(self, None, 0, "__init__")
        self.queue: collections.deque[Invocation] = collections.deque()
        self.streams: dict[tuple[Peer, int], Stream] = {}
        self.watched = False  # Whether _cycles.watch() has a timer for it.

    def look_up(self, name: str) -> bool:
        """Checks that a method may be called, and gives whether it needs the actor to itself."""
        method = getattr(self.actor, name, None)
        if not callable(method) or name[0] == "_" or name in ("on_start", "on_stop"):
            raise AttributeError(f"{type(self.actor).__name__} has no public method {name!r}")
        self.exclusive[name] = self.serialized and not hasattr(method, CONCURRENT)
        return self.exclusive[name]

    async def enter(self, invocation: Invocation) -> None:
        """Waits until `invocation` is the holder. The caller calls leave(), however this ends."""
        if self.holder is None:
            self.holder = invocation
        else:
            invocation.waiter = asyncio.get_running_loop().create_future()
            self.queue.append(invocation)
            self.host.watch(self)
            try:
                await invocation.waiter
            except BaseException:
                if invocation in self.queue:
                    self.queue.remove(invocation)
                raise
            finally:
                invocation.waiter = None
        if self.removed:
            raise missing(self.name, self.host.address)

    def leave(self, invocation: Invocation) -> None:
        if self.holder is not invocation:
            return
        self.holder = None
        while self.queue:
            following = self.queue.popleft()
            if following.waiter and not following.waiter.done():
                self.holder = following
                following.waiter.set_result(None)
                return
