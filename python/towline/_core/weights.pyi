from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from typing_extensions import Buffer

from . import Node, Op

__all__ = [
    "_FLOAT_FORMATS",
    "_checksum_arrays",
    "_complete_op",
    "_copy_arrays",
    "_diff_arrays",
    "_patch_arrays",
    "_start_op",
]

_Strided: TypeAlias = tuple[Any, int]

_FLOAT_FORMATS: dict[str, int]

def _copy_arrays(items: Sequence[tuple[_Strided, _Strided]], /) -> list[int]: ...
def _checksum_arrays(items: Sequence[tuple[_Strided, int]], /) -> list[int]: ...
def _diff_arrays(items: Sequence[tuple[_Strided, _Strided, int, Buffer]], /) -> list[int]: ...
def _patch_arrays(items: Sequence[tuple[_Strided, Buffer]], /) -> list[int]: ...
def _start_op(
    node: Node, name: Literal["publish", "pull", "manifest", "close"], /
) -> tuple[Op[Any], Op[None]]: ...
def _complete_op(op: Op[Any], outcome: object, error: str | None, /) -> None: ...
