from os import PathLike
from typing import Literal, TypeAlias, final

from towline._stores.directory import Directory
from towline._stores.store import Store

from . import Node, Op, Peer

__all__ = [
    "_Changes",
    "_Directory",
    "_Store",
    "_bridge_store",
    "_join",
    "_members",
    "_open_store",
    "_serve_store",
    "_stop_bridges",
]

_Row: TypeAlias = tuple[str, str, bytes, str]

@final
class _Store:
    def set(self, key: str, value: bytes, ttl: float, /) -> None: ...
    def get(self, key: str, timeout: float, /) -> bytes: ...
    def get_many(self, keys: tuple[str, ...], /) -> list[bytes | None]: ...
    def set_many(self, keys: tuple[str, ...], values: tuple[bytes, ...], ttl: float, /) -> None: ...
    def add(self, key: str, n: int, /) -> int: ...
    def swap(
        self, key: str, expected: bytes | None, value: bytes | None, ttl: float, /
    ) -> bool: ...
    def delete(self, key: str, /) -> None: ...
    def keys(self, prefix: str, /) -> bytes: ...
    def prefixed(self, prefix: str, /) -> _Store: ...
    def close(self) -> None: ...
    def url(self) -> str | None: ...

def _open_store(
    url: bytes,
    token: bytes | None,
    timeout: float,
    ucx_fallback: bytes | None,
    allow_anyone: int,
    encrypt: int,
    /,
) -> _Store: ...
def _serve_store(
    address: bytes,
    token: bytes | None,
    timeout: float,
    ucx_fallback: bytes | None,
    allow_anyone: int,
    encrypt: int,
    /,
) -> _Store: ...
def _bridge_store(adapter: object, /) -> _Store: ...
def _stop_bridges() -> None: ...

@final
class _Changes:
    def next(
        self, timeout: float | None, /
    ) -> Op[tuple[Literal["joined", "left", "updated"], str]]: ...

@final
class _Directory:
    def name(self) -> str: ...
    def node(self) -> Node: ...
    def store(self) -> _Store: ...
    def members(self) -> list[_Row]: ...
    def update(self, metadata: bytes, /) -> None: ...
    def connect(self, name: str, timeout: float | None, /) -> Op[Peer]: ...
    def changes(self, updates: bool, /) -> _Changes: ...
    def close(self, timeout: float | None, /) -> Op[None]: ...

def _join(
    node: Node, store: object, scope: str, name: str | None, metadata: bytes, lease: float, /
) -> _Directory: ...
def _members(store: object, scope: str | None, /) -> list[_Row]: ...

class _NodeStores:
    def join(
        self,
        store_or_url: Store | str | PathLike[str],
        *,
        scope: str = "default",
        name: str | None = None,
        metadata: object = None,
        lease: float = 10.0,
    ) -> Directory: ...
