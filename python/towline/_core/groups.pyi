from collections.abc import Iterable
from typing import Any, Self, SupportsIndex, TypeAlias, final, overload

from . import Node, Op, _Closing, _Data, _Piece

__all__ = ["Group", "_launch"]

_Counts: TypeAlias = Iterable[SupportsIndex] | None

def _launch() -> tuple[int, int, bool]: ...

@final
class Group(_Closing):
    def __new__(
        cls,
        store: Any,
        rank: SupportsIndex,
        size: SupportsIndex,
        *,
        node: Node | None = None,
        name: str = "default",
        timeout: float | None = 300.0,
    ) -> Self: ...
    @classmethod
    def from_env(cls, **options: Any) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def node(self) -> Node: ...
    def stats(self) -> dict[str, Any]: ...
    def allreduce(
        self,
        data: _Piece,
        out: _Piece | None = None,
        *,
        op: str = "sum",
        algorithm: str | None = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def reduce(
        self,
        data: _Piece,
        out: _Piece | None = None,
        *,
        root: SupportsIndex = 0,
        op: str = "sum",
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def reduce_scatter(
        self,
        data: _Piece,
        out: _Piece,
        *,
        op: str = "sum",
        counts: _Counts = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def broadcast(
        self,
        data: _Piece,
        *,
        root: SupportsIndex = 0,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def allgather(
        self,
        data: _Piece,
        out: _Piece,
        *,
        counts: _Counts = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def gather(
        self,
        data: _Piece,
        out: _Piece | None = None,
        *,
        root: SupportsIndex = 0,
        counts: _Counts = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def scatter(
        self,
        data: _Piece | None,
        out: _Piece,
        *,
        root: SupportsIndex = 0,
        counts: _Counts = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def all_to_all(
        self,
        data: _Piece,
        out: _Piece,
        *,
        send_counts: _Counts = None,
        recv_counts: _Counts = None,
        label: str | None = None,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def barrier(self, *, tag: SupportsIndex = 0, timeout: float | None = ...) -> Op[None]: ...
    def send(
        self,
        data: _Data,
        rank: SupportsIndex,
        *,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def recv(
        self,
        into: _Data,
        rank: SupportsIndex | None = None,
        *,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[int]: ...
    @overload
    def split(
        self,
        color: SupportsIndex,
        key: SupportsIndex = 0,
        *,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[Group]: ...
    @overload
    def split(
        self,
        color: None,
        key: SupportsIndex = 0,
        *,
        tag: SupportsIndex = 0,
        timeout: float | None = ...,
    ) -> Op[None]: ...
    def shrink(self, *, quorum: bool = True, timeout: float | None = ...) -> Op[Group]: ...
    def close(self, *, abort: bool = False, timeout: float | None = None) -> Op[None]: ...
