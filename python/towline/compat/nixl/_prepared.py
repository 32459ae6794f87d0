"""Descriptors that have been checked against an agent's registrations."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import towline
from towline.compat.nixl._descriptors import Rows
from towline.compat.nixl._registrations import NUMBER, SIZE, START, Registrations
from towline.compat.nixl._remote import RegionConnection, RemoteAgent
from towline.compat.nixl._types import nixl_mem_t, nixlInvalidParamError, nixlNotFoundError

# The columns of a prepared descriptor. The last is a row of its list's `registrations`.
ADDRESS, LENGTH, OWNER = range(3)


@dataclass(frozen=True)
class Concatenation:
    """The regions of a list's registrations, without those that were gone at the lookup."""

    connection: RegionConnection
    region: towline.RemoteRegion | None
    shifts: Rows  # By registration: what turns an address into an offset.
    gone: Rows


def shifts_of(starts: Rows, sizes: Rows) -> Rows:
    """For pieces of memory that are laid end to end, what turns an address into an offset."""
    return np.cumsum(sizes) - sizes - starts


def _extents(runs: Rows) -> Rows:
    """Of rows of (address, length, device, stride, count). A bad run gets a negative length."""
    _, lengths, _, strides, counts = runs.T
    sound = (counts > 0) & (lengths >= 0) & ((strides >= lengths) | (counts == 1))
    sound &= strides.astype(float) * (counts - 1) + lengths < 2**62
    extents = runs[:, :3].copy()
    extents[:, LENGTH] = np.where(sound, strides * (counts - 1) + lengths, -1)
    return extents


class Prepared:
    """`remote` is None for the local side of transfers."""

    def __init__(
        self, table: Registrations, remote: RemoteAgent | None, memory: nixl_mem_t, descs: Rows
    ) -> None:
        """`descs` has three columns, or five for runs of evenly spaced descriptors."""
        strided = descs.shape[1] == 5
        whose = f"the agent {remote.name!r}" if remote else "this agent"
        found = table.require(memory, _extents(descs) if strided else descs, whose)
        used = np.bincount(found).astype(bool)
        self.table, self.remote = table, remote
        self.registrations: Rows = table.rows[np.flatnonzero(used)]
        self.rows = descs[:, :3].copy()
        self.rows[:, OWNER] = (np.cumsum(used) - 1)[found]
        if strided:
            strides, counts = descs[:, 3], descs[:, 4]
            self.rows = np.repeat(self.rows, counts, axis=0)
            steps = np.arange(len(self.rows)) - np.repeat(np.cumsum(counts) - counts, counts)
            self.rows[:, ADDRESS] += steps * np.repeat(strides, counts)
        self.numbers: list[int] = self.registrations[:, NUMBER].tolist()
        # The addresses between which all its memory lies. An empty registration may be anywhere.
        starts, sizes = self.registrations[self.registrations[:, SIZE] > 0, START:].T
        self.high = int((starts + sizes).max(initial=0))
        self.low = int(starts.min(initial=self.high))
        self._concatenation: Concatenation | None = None

    def select(self, indices: Any) -> Rows:
        chosen = np.asarray(indices)
        if chosen.ndim != 1:
            raise ValueError(f"indices are a flat list or array, not of the shape {chosen.shape}")
        if not chosen.size:
            raise nixlInvalidParamError("there are no indices: give at least one")
        chosen = chosen.astype(np.int64, copy=False)
        unsigned = chosen.view(np.uint64)
        if unsigned.max() >= len(self.rows):
            raise nixlInvalidParamError(
                f"there is no descriptor {chosen[unsigned.argmax()]} in a prepared list of "
                f"{len(self.rows)}"
            )
        return self.rows.take(chosen, axis=0)

    def is_known_to(self, connection: RegionConnection) -> bool:
        made = self._concatenation
        return bool(made and made.connection is connection) or connection.knows(self.numbers)

    def look_ahead(self) -> None:
        """Starts the lookups that the first transfer will need, which also reports any failure."""
        if self.remote and not self.is_known_to(connection := self.remote.connection()):

            def job() -> None:
                self.concatenate(connection)

            connection.run(job, waits=True)

    def concatenate(self, connection: RegionConnection) -> Concatenation:
        """For jobs. It waits, unless is_known_to(connection)."""
        made = self._concatenation
        if not made or made.connection is not connection:
            found = connection.look_up(self.numbers)
            regions = [region for region in found if region]
            there = np.array(list(map(bool, found)))
            shifts = shifts_of(self.registrations[:, START], self.registrations[:, SIZE] * there)
            whole = towline.RemoteRegion.concat(regions) if regions else None
            made = Concatenation(connection, whole, shifts, np.flatnonzero(~there))
            self._concatenation = made
        return made

    def refuse(self, owners: Rows, gone: Rows) -> None:
        """Raises if one of `owners` is in `gone`. Both are rows of `registrations`."""
        if gone.size and (both := np.intersect1d(owners, gone)).size:
            start, size = self.registrations[both[0], [START, SIZE]].tolist()
            whose = f"the agent {self.remote.name!r}" if self.remote else "this agent"
            raise nixlNotFoundError(
                f"{whose} has deregistered the {size} bytes at {start:#x}: register them, and make "
                "new handles from the new metadata"
            )
