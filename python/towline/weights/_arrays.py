"""NumPy arrays as plain descriptions of memory: their elements are opaque bytes."""

import functools
from typing import Any, TypeAlias

import numpy as np

from towline import _core

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def format_of(dtype: str) -> int:
    """What the extension's loops call a floating-point type; 0 for any other."""
    return _core._FLOAT_FORMATS.get(dtype, 0)


@functools.cache
def opaque(item_size: int) -> np.dtype[Any]:
    return np.dtype((np.void, item_size))


def array_in(memory: Any, offset: int, shape: tuple[int, ...], item_size: int) -> Array:
    return np.ndarray(shape, opaque(item_size), memory, offset)


def array_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, owner: object
) -> Array:
    """It keeps `owner` alive."""
    return np.asarray(_Memory(address, shape, strides, item_size, owner))


class _Memory:
    __slots__ = ("__array_interface__", "owner")

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        item_size: int,
        owner: object,
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{item_size}",
        }
