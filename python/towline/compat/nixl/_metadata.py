"""An agent's metadata, and its bytes: a line of JSON, two arrays and a checksum."""

import json
import zlib
from dataclasses import dataclass

import numpy as np

from towline.compat.nixl._descriptors import Rows
from towline.compat.nixl._registrations import COLUMNS, NUMBER, Registrations
from towline.compat.nixl._types import nixlMismatchError

_MAGIC = b"towline nixl 1\n"


@dataclass(frozen=True)
class Metadata:
    name: str
    instance: str  # Random, to tell an agent from an earlier one of its name.
    address: bytes  # The node's. Partial metadata may leave it empty.
    rows: Rows
    # From `low` to `high`, the registrations up to `last_number` that are not in `alive` have gone.
    low: int
    high: int
    last_number: int
    alive: Rows

    def applied_to(self, known: Registrations) -> Registrations:
        """Dropping what has gone keeps it from hiding a later registration of the same memory."""
        near = known.between(self.low, self.high)
        gone = np.setdiff1d(near[near <= self.last_number], self.alive)
        return known.minus(np.concatenate([gone, self.rows[:, NUMBER]])).plus(self.rows)

    def to_bytes(self) -> bytes:
        head = [self.name, self.instance, self.address.hex(), self.low, self.high, self.last_number]
        line = json.dumps([*head, len(self.rows)]).encode()
        body = b"".join([_MAGIC, line, b"\n", self.rows.tobytes(), self.alive.tobytes()])
        return body + _checksum(body)

    @staticmethod
    def from_bytes(data: bytes) -> "Metadata":
        body = data[:-4]
        if not body.startswith(_MAGIC) or data[-4:] != _checksum(body):
            raise nixlMismatchError(
                "these bytes are not the metadata of an agent on towline: pass them on unchanged, "
                "and run both ends under `towline compat`"
            )
        line, _, arrays = body.removeprefix(_MAGIC).partition(b"\n")
        name, instance, address, low, high, last_number, count = json.loads(line)
        rows, alive = np.split(np.frombuffer(arrays, np.int64), [count * COLUMNS])
        rows = rows.reshape(count, COLUMNS)
        return Metadata(name, instance, bytes.fromhex(address), rows, low, high, last_number, alive)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)
