from collections.abc import Iterable, Sequence
from typing import SupportsIndex, TypeAlias, final

from . import Op, _Closing, _Data, _Piece

_Blocks: TypeAlias = Sequence[Sequence[SupportsIndex]] | _Piece

@final
class Region(_Closing):
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    def close(self, *, timeout: float | None = None) -> Op[None]: ...

@final
class RemoteRegion:
    @staticmethod
    def concat(regions: Iterable[RemoteRegion], /) -> RemoteRegion: ...
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def writable(self) -> bool: ...
    @property
    def device(self) -> str: ...
    def read(
        self,
        into: _Data,
        *,
        offset: SupportsIndex = 0,
        blocks: _Blocks | None = None,
        notify: _Piece | None = None,
        tag: SupportsIndex = 0,
        space: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> Op[None]: ...
    def write(
        self,
        buffer: _Data,
        *,
        offset: SupportsIndex = 0,
        blocks: _Blocks | None = None,
        notify: _Piece | None = None,
        tag: SupportsIndex = 0,
        space: SupportsIndex = 0,
        timeout: float | None = None,
    ) -> Op[None]: ...
    def fetch_add(
        self, offset: SupportsIndex, value: SupportsIndex, *, timeout: float | None = None
    ) -> Op[int]: ...
    def compare_swap(
        self,
        offset: SupportsIndex,
        expected: SupportsIndex,
        value: SupportsIndex,
        *,
        timeout: float | None = None,
    ) -> Op[int]: ...

class _NodeRegions:
    def expose(self, name: str, buffer: _Data, *, writable: bool = False) -> Region: ...
    def allocate(self, size: SupportsIndex | str) -> memoryview: ...

class _PeerRegions:
    def region(
        self, name: str, *, wait: bool = False, timeout: float | None = None
    ) -> Op[RemoteRegion]: ...
