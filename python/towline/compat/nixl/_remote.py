"""An agent whose metadata has been loaded."""

import threading

import numpy as np

import towline
from towline.compat.nixl._connection import Connection
from towline.compat.nixl._registrations import NUMBER, Registrations
from towline.compat.nixl._types import nixlNotFoundError

_LOOKUPS_AT_ONCE = 4096  # The most that may be pending on one peer.


class RegionConnection(Connection):
    """Keeps the regions that have been looked up, and None for those that were not there."""

    def __init__(self, node: towline.Node, address: bytes) -> None:
        super().__init__(node, address)
        self.regions: dict[int, towline.RemoteRegion | None] = {}

    def knows(self, numbers: list[int]) -> bool:
        return all(map(self.regions.__contains__, numbers))

    def look_up(self, numbers: list[int]) -> list[towline.RemoteRegion | None]:
        """For jobs. It waits, unless all are known."""
        peer, regions = self.peer(), self.regions
        unknown = [number for number in numbers if number not in regions]
        for start in range(0, len(unknown), _LOOKUPS_AT_ONCE):
            batch = unknown[start : start + _LOOKUPS_AT_ONCE]
            lookups = [peer.region(str(number)) for number in batch]
            failure = None
            for number, lookup in zip(batch, lookups, strict=True):
                try:
                    regions[number] = lookup.wait()
                except towline.NotFound:
                    regions[number] = None
                except towline.Error as error:
                    failure = error  # Each is waited for, or each would be logged.
            if failure:
                raise failure
        return [regions[number] for number in numbers]


class RemoteAgent:
    def __init__(self, node: towline.Node, name: str, instance: str, address: bytes) -> None:
        self.name, self.instance = name, instance
        self.table = Registrations()
        self.removed = False
        self.latest = RegionConnection(node, address)
        self._node, self._address = node, address
        self._lock = threading.RLock()

    def require(self) -> None:
        if self.removed:
            raise nixlNotFoundError(
                f"the agent {self.name!r} was removed or lost since this handle was made: load its "
                "metadata, and make new handles"
            )

    def connection(self) -> RegionConnection:
        """A new one if the last was lost, since the agent may only have been frozen for a while.
        Its address holds a secret, so no other agent can answer in its place."""
        with self._lock:
            self.require()
            if self.latest.lost:
                self.latest = RegionConnection(self._node, self._address)
            return self.latest

    def update(self, table: Registrations) -> None:
        gone = np.setdiff1d(self.table.rows[:, NUMBER], table.rows[:, NUMBER])
        self.table = table
        if gone.size:
            # A copy, since a job may be using the old one.
            regions = self.latest.regions.copy()
            for number in gone.tolist():
                regions.pop(number, None)
            self.latest.regions = regions

    def remove(self) -> None:
        with self._lock:
            self.removed = True
        self.latest.close()
