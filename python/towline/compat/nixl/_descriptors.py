"""NIXL's lists of descriptors. Each descriptor begins with an address, a length and a device."""

import array
import io
import itertools
import operator
import pickle
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from towline.compat.nixl._types import as_bytes, as_text, nixl_mem_t, nixlNotFoundError

Rows = NDArray[np.int64]
Descriptor = tuple[Any, ...]


def checked_rows(descs: NDArray[Any], columns: int) -> Rows:
    """A copy. A number of 2^63 or more becomes negative, and so lies in no registration."""
    if descs.ndim != 2 or descs.shape[1] != columns:
        raise ValueError(f"descriptors need the shape (n, {columns}), not {descs.shape}")
    if descs.dtype not in (np.uint64, np.int64):
        raise ValueError(f"descriptors must be uint64 or int64, not {descs.dtype}: use astype()")
    return descs.astype(np.int64, order="C")


def _rows_of(descs: list[Descriptor]) -> Rows:
    try:
        numbers = array.array("Q", itertools.chain.from_iterable(descs))
    except (OverflowError, TypeError) as error:
        raise RuntimeError(
            f"an address, a length and a device are integers, and not negative: {error}"
        ) from None
    return np.frombuffer(numbers, np.int64).reshape(-1, 3)


class _DescriptorList:
    """The numbers are in one array, so that no transfer loops over them. A fourth field, in the
    lists that have one, is in `_extras`."""

    _has_extra: ClassVar[bool] = True
    _no_extra: ClassVar[str | bytes] = b""

    def __init__(self, type: nixl_mem_t, descs: Any = None, init_size: int = 0) -> None:
        self._type = nixl_mem_t(type)
        self._appended: list[Descriptor] = []  # Rows that are not yet in the array.
        self._extras: list[str | bytes] = []
        if isinstance(descs, list):
            self._array, self._extras = self._parse(descs)
            return
        if isinstance(descs, np.ndarray):
            self._array = checked_rows(descs, 3)
        else:
            self._array = np.zeros((operator.index(descs or init_size), 3), np.int64)
        if self._has_extra:
            self._extras = [self._no_extra] * len(self._array)

    def _parse(self, descs: list[Descriptor]) -> tuple[Rows, list[str | bytes]]:
        fields = 3 + self._has_extra
        if not all(issubclass(kind, tuple) for kind in set(map(type, descs))):
            raise TypeError("each descriptor in a list must be a tuple")
        if set(map(len, descs)) - {fields}:
            raise ValueError(f"each descriptor of a {type(self).__name__} has {fields} fields")
        if not self._has_extra:
            return _rows_of(descs), []
        convert = as_bytes if isinstance(self._no_extra, bytes) else as_text
        return _rows_of([desc[:3] for desc in descs]), [convert(desc[3]) for desc in descs]

    @property
    def _rows(self) -> Rows:
        if self._appended:
            self._array = np.concatenate([self._array, self._appended])
            self._appended = []
        return self._array

    def _place(self, index: int) -> int:
        if not 0 <= operator.index(index) < self.descCount():
            raise IndexError(f"there is no descriptor {index} in a list of {self.descCount()}")
        return index

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._array) + len(self._appended)

    def isEmpty(self) -> bool:
        return not self.descCount()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        same_rows = np.array_equal(self._rows, other._rows)
        return same_rows and (self._type, self._extras) == (other._type, other._extras)

    def __getitem__(self, index: int) -> Descriptor:
        numbers = self._rows[self._place(index)].view(np.uint64).tolist()
        return (*numbers, *self._extras[index : index + 1])

    def __setitem__(self, index: int, desc: Descriptor) -> None:
        rows, extras = self._parse([desc])
        self._rows[self._place(index)] = rows[0]
        self._extras[index : index + 1] = extras

    def addDesc(self, desc: Descriptor) -> None:
        rows, extras = self._parse([desc])
        self._appended.append(tuple(rows[0]))
        self._extras += extras

    append = addDesc

    def index(self, desc: Descriptor) -> int:
        found = np.flatnonzero((self._rows == self._parse([desc])[0]).all(axis=1))
        if not found.size:
            raise nixlNotFoundError(f"{desc} is not in the list")
        return int(found[0])

    def remDesc(self, index: int) -> None:
        self._array = np.delete(self._rows, self._place(index), axis=0)
        del self._extras[index : index + 1]

    def clear(self) -> None:
        self._array, self._extras = self._rows[:0].copy(), []

    def print(self) -> None:
        print(f"DescList of mem type {int(self._type)}")
        for index in range(self.descCount()):
            print("   ", self[index])

    def __reduce__(self) -> tuple[type[Self], tuple[int], tuple[bytes, list[str | bytes]]]:
        return type(self), (int(self._type),), (self._rows.tobytes(), self._extras)

    def __setstate__(self, state: tuple[bytes, list[str | bytes]]) -> None:
        self._array = np.frombuffer(state[0], np.int64).reshape(-1, 3).copy()
        self._extras = list(state[1])


class nixlXferDList(_DescriptorList):
    _has_extra = False


class nixlRegDList(_DescriptorList):
    """The fourth field is for storage back ends, and has no effect here."""

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._rows)


class nixlRemoteDList(_DescriptorList):
    """The fourth field names an agent."""

    _no_extra = ""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for known in nixlXferDList, nixlRegDList, nixlRemoteDList:
            if (module, name) == (known.__module__, known.__name__):
                return known
        raise pickle.UnpicklingError(
            f"{module}.{name} is not one of towline's descriptor lists: serialize only those, and "
            "run both ends on towline"
        )


def deserialize(data: bytes) -> Any:
    """These bytes come from other processes, so they may name no code but these classes."""
    return _Unpickler(io.BytesIO(data)).load()
