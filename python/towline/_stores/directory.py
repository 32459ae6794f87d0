"""Finding other nodes by name."""

from __future__ import annotations

import os

from towline import _core
from towline._stores.opening import is_redis, open_store, url_of
from towline._stores.store import Store, seconds, text

TYPE_CHECKING = False  # Importing `typing` takes longer than all of towline.
if TYPE_CHECKING:
    from typing import Any, Literal, Self


class Member:
    """A member of a directory, as it was when `members()` was called."""

    __module__ = "towline"

    name: str
    """What `Directory.connect()` takes."""
    metadata: Any
    """What it joined with, after a trip through JSON; `{}` for none."""
    topology: dict[str, Any]
    """Its "host", and lists of its "nics", "numa_nodes" and "gpus"."""

    def __init__(self, name: str, metadata: Any, topology: dict[str, Any]) -> None:
        self.name, self.metadata, self.topology = name, metadata, topology

    def __repr__(self) -> str:
        return f"<towline.Member {self.name!r} on {self.topology.get('host')}>"

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Member) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)


class Changes:
    """An iterator, plain or async, of ("joined", "left" or "updated", name)."""

    def __init__(self, handle: _core._Changes, timeout: float | None) -> None:
        self._handle, self._timeout = handle, timeout

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Literal["joined", "left", "updated"], str]:
        try:
            return self._handle.next(self._timeout).wait()
        except _core.Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Literal["joined", "left", "updated"], str]:
        try:
            return await self._handle.next(self._timeout)
        except _core.Closed:
            raise StopAsyncIteration from None


class Directory:
    """A node's membership of a scope, from `Node.join()`. It lasts until it or the node is closed.

    `members`, `update` and `changes` ask the store, and block while they do.
    """

    __module__ = "towline"

    def __init__(self, handle: _core._Directory, scope: str, lease: float) -> None:
        self._handle, self._scope, self._lease = handle, scope, lease

    def __repr__(self) -> str:
        return f"<towline.Directory of {self.name!r}>"

    @property
    def name(self) -> str:
        """This member's name."""
        return self._handle.name()

    def members(self) -> dict[str, Member]:
        """Those who are listed now, this member included, sorted by name."""
        return {row[1]: member_of(*row[1:]) for row in self._handle.members()}

    def update(self, metadata: object) -> None:
        """Replaces this member's metadata. Others see it once this returns."""
        self._handle.update(_encode(metadata))

    def connect(self, name: str, *, timeout: float | None = 30.0) -> _core.Op[_core.Peer]:
        """Waits for a member of that name, and connects to it. The op gives the Peer.

        Two members share one connection, whichever of them asks and however often, until it ends.
        """
        return self._handle.connect(text("name", name), timeout)

    def changes(self, *, updates: bool = False, timeout: float | None = None) -> Changes:
        """An iterator, plain or async, of ("joined" or "left", name), from this call on.

        With `updates`, it also gives ("updated", name) when a member's metadata has changed.
        A restart is "left" and then "joined". It ends when the directory closes. After `timeout`
        seconds without a change it raises Timeout, and can be used further.
        """
        if not seconds("timeout", timeout) >= 0:
            raise ValueError(f"timeout must be 0 seconds or more, not {timeout!r}")
        return Changes(self._handle.changes(bool(updates)), timeout)

    def close(self, *, timeout: float | None = None) -> _core.Op[None]:
        """Leaves, and frees the name. Peers stay connected. May be called again."""
        return self._handle.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            self.close().wait()
        except _core.Closed:
            return  # A forked child has nothing to close.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        try:
            await self.close()
        except _core.Closed:
            return


def join(
    node: _core.Node,
    /,
    store_or_url: Store | str | os.PathLike[str],
    *,
    scope: str = "default",
    name: str | None = None,
    metadata: object = None,
    lease: float = 10.0,
) -> Directory:
    if seconds("lease", lease) == 0:
        raise ValueError("lease must be more than 0 seconds")
    given = None if name is None else text("name", name)
    details = (text("scope", scope), given, _encode(metadata), seconds("lease", lease))
    store: object = store_or_url
    if isinstance(store, str | os.PathLike):
        url = url_of(store)
        store = open_store(url) if is_redis(url) else os.fsencode(url)
    return Directory(_core._join(node, store, *details), scope, float(lease))


def member_of(name: str, metadata: bytes, topology: str) -> Member:
    host = _decode(topology)
    return Member(name, _decode(metadata), host if isinstance(host, dict) else {})


def _encode(metadata: object) -> bytes:
    import json

    try:
        return b"" if metadata is None else json.dumps(metadata).encode()
    except TypeError as error:
        raise TypeError(f"metadata must be something that JSON can hold: {error}") from None


def _decode(encoded: bytes | str) -> Any:
    """A member written in C may have any bytes."""
    import json

    try:
        return json.loads(encoded or "{}")
    except (ValueError, RecursionError):
        return encoded
