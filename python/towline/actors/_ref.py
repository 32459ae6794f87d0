"""The caller's side: refs and their methods."""

import itertools
from collections.abc import AsyncGenerator
from typing import Any

from towline import _objects
from towline._core import NotFound, _ActorCall, _encode
from towline.actors import _token
from towline.actors._connection import Connection, connection_to
from towline.actors._wire import (
    CALL,
    CLOSE,
    DRAIN,
    HOST,
    NEXT,
    OPEN,
    SERVICE,
    STOP,
    SUPERVISOR,
    TELL,
)

next_serial = itertools.count(1).__next__


class Method:
    """A method of an actor. Calling it starts the call; awaiting that gives the result."""

    __slots__ = "_actor", "_connection", "_name", "_tag"

    def __init__(self, connection: Connection, actor: str, name: str) -> None:
        self._connection, self._actor, self._name = connection, actor, name
        self._tag = abs(hash(actor))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        serial = next_serial()
        request = _encode((CALL, serial, self._actor, self._name, args, kwargs))
        connection = self._connection
        if (peer := connection.peer) is not None and peer.alive:  # Inlined from send(), for speed.
            return peer._call_actor(SERVICE, self._tag, request, False, connection, serial)
        return connection.send(self._tag, request, False, serial)

    def _start(
        self, kind: int, subject: str | int, args: Any = (), kwargs: Any = None
    ) -> _ActorCall:
        serial = next_serial()
        request = _encode((kind, serial, self._actor, subject, args, kwargs or {}))
        if kind == TELL and type(request) is list:
            _objects.unshare(request)  # Its caller need not wait until it has left.
        return self._connection.send(self._tag, request, kind in (TELL, CLOSE), serial)

    def tell(self, /, *args: Any, **kwargs: Any) -> Any:
        """Starts the call, and wants no reply. If the method fails, its process logs that.

        Awaiting what this gives is optional: it waits until the arguments have left.
        """
        return self._start(TELL, self._name, args, kwargs)

    async def stream(self, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        """Iterates over what the method yields. It runs a step only when an item is asked for."""
        step = self._start(OPEN, self._name, args, kwargs)
        stream, over = step._serial, False
        try:
            while item := await step:
                yield item.pop()
                step = self._start(NEXT, stream)
            over = True
        finally:
            if not over and self._connection.connected():
                self._start(CLOSE, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (
            ActorRef(self._connection.address, self._actor, self._connection.pool),
            self._name,
        )

    def __repr__(self) -> str:
        return f"<method {self._name} of the actor {self._actor!r} at {self._connection.address}>"


class ActorRef:
    """Stands for the actor called `name` in the process at `address`. Its attributes are the
    actor's methods. It can be pickled, compared and hashed, and still works after a restart.

    Pools make refs. One that is made by hand is not checked, and needs the address of the `pool`
    in order to wait out a restart. Its `token`, if given, is not pickled with it.
    """

    def __init__(
        self, address: str, name: str, pool: str | None = None, *, token: str | bytes | None = None
    ) -> None:
        self._address, self._name, self._pool = address, name, pool
        self._token = None if token is None else _token.choose(token)

    def __getattr__(self, name: str) -> Method:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private: only public methods can be called")
        method = vars(self)[name] = Method(connection_of(self), self._name, name)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorRef, (self._address, self._name, self._pool)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorRef) and locate(self) == locate(other)

    def __hash__(self) -> int:
        return hash(locate(self))

    def __repr__(self) -> str:
        return f"<ActorRef {self._name!r} at {self._address}>"


def locate(ref: ActorRef) -> tuple[str, str]:
    """The address of the actor's process, and the actor's name."""
    if not isinstance(ref, ActorRef):
        raise TypeError(f"an ActorRef is needed, as pool.spawn() gives, not {ref!r}")
    return ref._address, ref._name


def connection_of(ref: ActorRef) -> Connection:
    return connection_to(locate(ref)[0], ref._pool, ref._token)


def ask_host(connection: Connection, method: str) -> Method:
    return Method(connection, HOST, method)


def drain(connection: Connection, actor: str) -> _ActorCall:
    return Method(connection, actor, "")._start(DRAIN, "close")


async def stop(ref: ActorRef) -> None:
    """Ends the actor, after the calls that were made before. Raises what `on_stop` raised."""
    await Method(connection_of(ref), ref._name, "")._start(STOP, "stop")


async def exists(ref: ActorRef) -> bool:
    """Whether the actor is there. If its process is restarting, this waits for that."""
    connection = connection_of(ref)
    for _ in range(2):  # A process that has just died may come back.
        try:
            return bool(await ask_host(connection, "has")(ref._name))
        except (ConnectionError, NotFound):
            continue
    return False


async def kill(ref: ActorRef) -> None:
    """Kills the actor's process, and every actor in it. If the pool restarts, they come back.

    If the actor is gone already, this raises NotFound and kills nothing.
    """
    connection = connection_of(ref)
    pool = connection.pool or await ask_host(connection, "pool")()
    peer = connection.connected()
    await Method(connection_to(pool, pool, connection.token), SUPERVISOR, "kill")(*locate(ref))
    if peer:
        await peer.closed()  # The next call must not go to the dead process.
