"""A pool, as programs see it."""

import asyncio
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

from towline import _objects
from towline._core import Closed, ConnectError, Error
from towline._options import endpoint
from towline.actors import _routes, _token, _wire
from towline.actors._actor import Actor
from towline.actors._connection import connection_to, node_for
from towline.actors._host import Host
from towline.actors._ref import ActorRef, Method, ask_host
from towline.actors._supervisor import Supervisor

_PROBE_SECONDS = 1.0  # For the address that a pool goes by, which may lead nowhere from here.


class Pool:
    """Processes that hold actors, from start_pool() or connect(). Works with `async with`.

    It can be passed to an actor, which gets what connect() would give.
    """

    def __init__(self, address: str, token: bytes, supervisor: Supervisor | None = None) -> None:
        _token.known[address] = token
        self._address, self._connection = address, connection_to(address, address, token)
        self._supervisor = supervisor
        self._closing: asyncio.Future[None] | None = None

    @property
    def address(self) -> str:
        """Where connect() reaches it, as "host:port"."""
        return self._address

    def _ask(self, method: str) -> Method:
        if self._closing:
            raise Closed(f"the pool at {self._address} was closed: start or connect to one")
        return Method(self._connection, _wire.SUPERVISOR, method)

    async def spawn(
        self,
        cls: type[Actor],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        process: int | Literal["owner"] | None = None,
    ) -> ActorRef:
        """Makes `cls(*args, **kwargs)` in a process of the pool, and waits for its `on_start`.

        `process` is an index, or "owner" for the process that started the pool; by default it is
        the one with the fewest actors. A `name` that is taken is a ValueError.
        """
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise TypeError(f"spawn() needs a subclass of towline.actors.Actor, not {cls!r}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args is a tuple of arguments, not a {type(args).__name__}: use (x,)")
        if name is not None:
            _check_name(name)
        spec = _objects.snapshot((cls, args, dict(kwargs or {})))
        ref: ActorRef = await self._ask("spawn")(spec, cls.__name__, name, process)
        return ref

    async def get(self, name: str) -> ActorRef:
        """The actor of that name, or NotFound."""
        ref: ActorRef = await self._ask("get")(_check_name(name))
        return ref

    async def config(self) -> dict[str, Any]:
        """The pool's "address", its "restart", its "owner" and a list of its "processes".

        Each of those has an "index", "address", "pid", "env", "state" ("starting", "running" or
        "dead"), a count of "restarts", the names of its "actors", and the exit "status" with which
        it last ended (negative for a signal; None if it never has).
        """
        config: dict[str, Any] = await self._ask("config")()
        return config

    async def add_process(
        self,
        env: Mapping[str, str] | None = None,
        *,
        port: int = 0,
        python: str | os.PathLike[str] | None = None,
        uvloop: bool = False,
    ) -> int:
        """Starts another process, with `env` added to the owner's environment. Gives its index.

        `python` is another interpreter for it, which uses its own `sys.path` and needs towline.
        With `uvloop`, its actors run on that package's event loop.
        """
        if not all(isinstance(text, str) for item in (env or {}).items() for text in item):
            raise TypeError(f"env maps strings to strings, unlike {env!r}")
        if not 0 <= (port := operator.index(port)) <= 65535:
            raise ValueError(f"a port is from 1 to 65535, or 0 for any that is free, not {port}")
        program = None if python is None else os.fsdecode(python)
        index: int = await self._ask("add_process")(dict(env or {}), port, program, bool(uvloop))
        return index

    async def remove_process(self, i: int) -> int | None:
        """Stops the actors of process `i`, ends it and gives its exit status. Indexes stay."""
        status: int | None = await self._ask("remove_process")(i)
        return status

    async def restart_process(self, i: int) -> None:
        """With `manual_restart`, starts the dead process `i` again, and waits for its actors.

        Raises PeerLost if the process stays dead.
        """
        await self._ask("restart_process")(i)

    async def recovered(self, i: int | None = None) -> None:
        """Waits until process `i`, or every one that died, is back with its actors or given up."""
        await self._ask("recovered")(i)

    async def close(self) -> None:
        """Stops every actor and process, if this is the Pool that start_pool() gave.

        Tells may finish first. Then running calls are cancelled, and `on_stop` has 5 s. A Pool from
        connect() only lets go.
        """
        if not self._closing:
            self._closing = asyncio.create_task(
                self._supervisor._close() if self._supervisor else asyncio.sleep(0)
            )
        await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_pool, (self._address,)

    def __repr__(self) -> str:
        return f"<towline.actors.Pool at {self._address}>"


def _unpickle_pool(address: str) -> Pool:
    return Pool(address, _token.of_pool(address))


def _check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an actor's name is a string, not {name!r}")
    if not name or "\0" in name:
        raise ValueError(f"an actor's name is not empty and has no null character, unlike {name!r}")
    return name


def _interface(place: str) -> str:
    """The host of an address that a node has listened on. A wildcard stays one."""
    if place.startswith("["):
        return place[1 : place.index("]")]
    return place if place.count(":") > 1 else place.partition(":")[0].strip() or "0.0.0.0"


async def start_pool(
    address: str | tuple[str, int] = "127.0.0.1:0",
    *,
    processes: int = 1,
    restart: bool | Literal["empty"] = True,
    manual_restart: bool = False,
    token: str | bytes | None = None,
    on_lost: Callable[[int], object] | None = None,
    on_recovered: Callable[[int], object] | None = None,
) -> Pool:
    """Starts a pool that listens at `address`. It lasts until it is closed, or this loop ends.

    A process that dies is restarted, and its actors are made anew from their first arguments; with
    `restart="empty"` it comes back without them. `on_lost(index)` and `on_recovered(index)`, plain
    or async, run here before and after that. With `manual_restart`, the process stays dead until
    restart_process() is called.

    Without a `token`, it uses TOWLINE_TOKEN, or else the one in ~/.config/towline/token.
    """
    if operator.index(processes) < 0:
        raise ValueError(f"processes must be 0 or more, not {processes}")
    if restart not in (True, False, "empty"):
        raise ValueError(f'restart is True, False or "empty", not {restart!r}')
    place, secret = endpoint(address).strip(), _token.choose(token)
    host = Host(place, None, secret, [])
    policy = restart if restart == "empty" else bool(restart)
    supervisor = Supervisor(host, _interface(place), policy, manual_restart, on_lost, on_recovered)
    host.install(_wire.SUPERVISOR, supervisor)
    pool = Pool(host.address, secret, supervisor)
    try:
        await asyncio.gather(*(supervisor.add_process({}, 0) for _ in range(processes)))
    except BaseException:
        await pool.close()
        raise
    return pool


async def connect(address: str | tuple[str, int], *, token: str | bytes | None = None) -> Pool:
    """Reaches the pool that listens at `address`, or that has a process there.

    `token` is found as for start_pool(). A wrong one is an AuthError.
    """
    place = endpoint(address).strip()
    secret = _token.choose(token)
    pool, known_as, identity = await _describe(place, secret)
    direct = place == known_as == _routes.find(known_as, pool)
    if not direct and _routes.identities.get(known_as) != identity:
        await _find_route(place, pool, known_as, identity, secret)
    return Pool(pool, secret)


async def _describe(target: str, token: bytes) -> tuple[str, str, str]:
    """Asks whichever process listens there. With a scheme, the target is subject to no route."""
    if _routes.exact.get(target, target) != target:
        target = f"tcp://{target}"
    described: tuple[str, str, str] = await ask_host(
        connection_to(target, None, token), "describe"
    )()
    return described


async def _identity_at(target: str, token: bytes) -> str | None:
    try:
        peer = await node_for(token).connect(target, timeout=_PROBE_SECONDS)
        await peer.close()
        return (await _describe(f"tcp://{target}", token))[2]
    except Error:
        return None


async def _find_route(place: str, pool: str, known_as: str, identity: str, token: bytes) -> None:
    """`place` has led to the process that is `known_as`. Its refs are to work from here."""
    found = await _identity_at(_routes.find(known_as, pool), token)
    if found == identity:
        _routes.exact.setdefault(known_as, place)
    elif found and pool in _token.known:
        raise ConnectError(
            f"the pool at {place} goes by {pool}, as does another that this process uses: start "
            "each with TOWLINE_ADVERTISE set to the host by which others reach it"
        )
    else:
        _routes.exact[known_as] = place
        _routes.by_pool.pop(pool, None)
        if _routes.split(place)[1] == _routes.split(known_as)[1]:
            _routes.learn(pool, known_as, place)
    _routes.identities[known_as] = identity
