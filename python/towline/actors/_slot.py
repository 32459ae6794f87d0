"""One actor in its process: the object, and whose turn it is."""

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


class Visit:
    """A call that has arrived. It has a `turn` while it waits for the actor."""

    __slots__ = "method", "peer", "serial", "slot", "turn"

    def __init__(self, slot: "Slot", peer: Peer | None, serial: int, method: str) -> None:
        self.slot, self.peer, self.serial, self.method = slot, peer, serial, method
        self.turn: asyncio.Future[None] | None = None


class Tell(Visit):
    """A call whose caller would not learn that it was dropped."""

    __slots__ = ()


current: contextvars.ContextVar[Visit] = contextvars.ContextVar("towline.actors")


def missing(name: str, address: str) -> NotFound:
    return NotFound(
        f"there is no actor {name!r} at {address}: it was stopped, or never made. Spawn it first"
    )


class Slot:
    """Until it is `ready`, a slot is held, so that every call waits for the actor to start."""

    def __init__(self, host: "Host", name: str) -> None:
        self.host, self.name = host, name
        self.ref = ActorRef(host.address, name, host.pool)
        self.actor: Any = None
        self.ready = self.removed = False
        self.takes_turns = True
        self.exclusive: dict[str, bool] = {}  # Of the methods that have been called.
        self.holder: Visit | None = Visit(self, None, 0, "__init__")
        self.queue: collections.deque[Visit] = collections.deque()
        self.streams: dict[tuple[Peer, int], Stream] = {}
        self.watched = False  # For cycles.

    def look_up(self, name: str) -> bool:
        """Checks that a method may be called, and gives whether it needs the actor to itself."""
        method = getattr(self.actor, name, None)
        if not callable(method) or name[0] == "_" or name in ("on_start", "on_stop"):
            raise AttributeError(f"{type(self.actor).__name__} has no public method {name!r}")
        self.exclusive[name] = self.takes_turns and not hasattr(method, CONCURRENT)
        return self.exclusive[name]

    async def enter(self, visit: Visit) -> None:
        """Waits until `visit` is the holder. The caller calls leave(), however this ends."""
        if self.holder is None:
            self.holder = visit
        else:
            visit.turn = asyncio.get_running_loop().create_future()
            self.queue.append(visit)
            self.host.watch(self)
            try:
                await visit.turn
            except BaseException:
                if visit in self.queue:
                    self.queue.remove(visit)
                raise
            finally:
                visit.turn = None
        if self.removed:
            raise missing(self.name, self.host.address)

    def leave(self, visit: Visit) -> None:
        if self.holder is not visit:
            return
        self.holder = None
        while self.queue:
            following = self.queue.popleft()
            if following.turn and not following.turn.done():
                self.holder = following
                following.turn.set_result(None)
                return
