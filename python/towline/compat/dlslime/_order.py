"""An endpoint's accesses in flight, which a later access or notification must not overtake.

A queue pair does its work in order, while towline lets accesses take turns. Programs rely on that
order when they write data and then a flag.
"""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from towline import Op, RemoteRegion

Pair: TypeAlias = tuple[Any, Any]  # A local and a remote handle, or name.
Block: TypeAlias = tuple[int, int, int]  # In towline's order: local, remote, length.
Rows: TypeAlias = Sequence[tuple[Pair, Block]]

FLAG_MAX = 256  # Bytes.


def batches(rows: Rows) -> list[tuple[Pair, list[Block]]]:
    """One for each pair of regions."""
    by_pair: dict[Pair, list[Block]] = {}
    for pair, block in rows:
        by_pair.setdefault(pair, []).append(block)
    return list(by_pair.items())


def ends_with_flag(rows: Rows) -> bool:
    """Ordering every row would take a round trip for each, so only a short last one is ordered."""
    return len(rows) > 1 and rows[-1][1][2] <= FLAG_MAX


class InFlight:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accesses: deque[tuple[Op[None], RemoteRegion]] = deque()
        self._writes: list[Op[None]] = []

    def add(self, op: Op[None], region: RemoteRegion, *, writes: bool) -> None:
        if op.done():
            return
        with self._lock:
            self._forget_ended()
            self._accesses.append((op, region))
            if writes:
                self._writes.append(op)

    def busy_region(self) -> RemoteRegion | None:
        with self._lock:
            self._forget_ended()
            return self._accesses[0][1] if self._accesses else None

    def wait_for_writes(self) -> None:
        """Raises if one fails, since nothing follows a failure on a queue pair."""
        with self._lock:
            self._writes = [op for op in self._writes if not op.done()]
            pending = list(self._writes)
        for op in pending:
            op.wait()

    def _forget_ended(self) -> None:
        while self._accesses and self._accesses[0][0].done():
            self._accesses.popleft()
