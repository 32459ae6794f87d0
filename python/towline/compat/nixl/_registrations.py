"""The registrations of one agent, as a table in which many descriptors are found at once."""

from dataclasses import dataclass

import numpy as np

from towline.compat.nixl._descriptors import Rows
from towline.compat.nixl._types import nixl_mem_t, nixlNotFoundError

# The columns. An agent numbers its registrations from 1 and never reuses a number. The number, as
# text, is the name of the registration's region.
NUMBER, MEMORY, DEVICE, START, SIZE = range(5)
COLUMNS = 5


@dataclass(frozen=True)
class _Index:
    """The registrations of one device by their start, which may overlap. For each of them, the row
    and the end of the one that reaches furthest among it and those before it. Of two that
    end together it is the outer one, so that it still serves once the inner one has gone."""

    starts: Rows
    rows: Rows
    ends: Rows


class Registrations:
    """It never changes: a change makes a new one, so no thread needs a lock to read it."""

    def __init__(self, rows: Rows | None = None) -> None:
        self.rows = np.empty((0, COLUMNS), np.int64) if rows is None else rows
        self._indexes: dict[tuple[int, int], _Index] = {}

    def plus(self, rows: Rows) -> "Registrations":
        return Registrations(np.concatenate([self.rows, rows]))

    def minus(self, numbers: Rows) -> "Registrations":
        return Registrations(self.rows[~np.isin(self.rows[:, NUMBER], numbers)])

    def between(self, low: int, high: int) -> Rows:
        """The numbers of those that have an address from `low` to `high`."""
        starts = self.rows[:, START]
        return self.rows[(starts <= high) & (starts + self.rows[:, SIZE] >= low), NUMBER]

    def _index(self, memory: int, device: int) -> _Index:
        if (memory, device) not in self._indexes:
            table = self.rows
            rows = np.flatnonzero((table[:, MEMORY] == memory) & (table[:, DEVICE] == device))
            rows = rows[np.argsort(table[rows, START], kind="stable")]
            starts = table[rows, START]
            ends = starts + table[rows, SIZE]
            furthest = np.maximum.accumulate(ends)
            best = np.searchsorted(furthest, furthest)
            # An address below every start finds the last entry, which nothing fits.
            index = _Index(starts, np.append(rows[best], -1), np.append(furthest, -1))
            self._indexes[memory, device] = index
        return self._indexes[memory, device]

    def find(self, memory: nixl_mem_t, descriptors: Rows) -> Rows:
        """For each descriptor, the row of a registration that holds the whole of it, or -1."""
        found = np.empty(len(descriptors), np.int64)
        devices = descriptors[:, 2]
        one_device = not (devices != devices[:1]).any()
        for device in (devices[:1] if one_device else np.unique(devices)).tolist():
            which = slice(None) if one_device else devices == device
            addresses, lengths = descriptors[which, 0], descriptors[which, 1]
            index = self._index(memory, device)
            places = np.searchsorted(index.starts, addresses, "right") - 1
            fits = ((addresses | lengths) >= 0) & (lengths <= index.ends[places] - addresses)
            found[which] = np.where(fits, index.rows[places], -1)
        return found

    def require(self, memory: nixl_mem_t, descriptors: Rows, whose: str) -> Rows:
        """Like find(), but all must be found."""
        if not len(descriptors):
            raise nixlNotFoundError("the list has no descriptors: give at least one")
        found = self.find(memory, descriptors)
        if found.min() < 0:
            first = int(found.argmin())
            address, length, device = descriptors[first].view(np.uint64).tolist()
            raise nixlNotFoundError(
                f"descriptor {first} ({length} bytes at {address:#x}, {memory.name} {device}) lies "
                f"in no one registration of {whose}: register that memory, and give other agents "
                "the new metadata"
            )
        return found
