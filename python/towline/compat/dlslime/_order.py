"""An endpoint's accesses in flight, which a later access or notification must not overtake.

A queue pair does its work in order, while towline lets accesses take turns.
"""

import bisect
import contextlib
import operator
import threading
from collections import deque
from typing import TypeAlias

import towline
from towline import Op, RemoteRegion

Blocks: TypeAlias = list[tuple[int, int, int]]  # In towline's order: local, remote, length.
Ranges: TypeAlias = list[tuple[int, int, Op[None]]]  # Start, end and write; sorted and disjoint.

_START, _END = operator.itemgetter(0), operator.itemgetter(1)


def _overlap(ranges: Ranges, start: int, end: int) -> slice:
    first = bisect.bisect_right(ranges, start, key=_END)
    return slice(first, bisect.bisect_left(ranges, end, first, key=_START))


class InFlight:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accesses: deque[tuple[Op[None], RemoteRegion]] = deque()
        self._ranges: dict[RemoteRegion, Ranges] = {}
        self._until_sweep = 0  # Blocks. A sweep waits for as many as it has left standing.

    def add(self, op: Op[None], region: RemoteRegion, written: Blocks) -> None:
        if op.done():
            return
        with self._lock:
            self._forget_ended()
            self._accesses.append((op, region))
            if self._until_sweep <= 0:
                self._sweep()
            self._until_sweep -= len(written)
            ranges = self._ranges.setdefault(region, [])
            for _, start, length in written:
                end = start + length
                replaced = _overlap(ranges, start, end)
                for old_start, old_end, old in ranges[replaced]:
                    if old is op:
                        start, end = min(start, old_start), max(end, old_end)
                if length:
                    ranges[replaced] = [(start, end, op)]

    def busy_region(self) -> RemoteRegion | None:
        with self._lock:
            self._forget_ended()
            return self._accesses[0][1] if self._accesses else None

    def wait_for_overlapping(self, region: RemoteRegion, blocks: Blocks) -> None:
        """Waits for the earlier writes to any of these bytes."""
        if not self._ranges.get(region):
            return
        with self._lock:
            ranges = self._ranges.get(region, [])
            earlier = {
                op
                for _, start, length in blocks
                for _, _, op in ranges[_overlap(ranges, start, start + length)]
            }
        for op in earlier:
            if not op.done():
                with contextlib.suppress(towline.Error):  # Its own future reports that.
                    op.wait()

    def _forget_ended(self) -> None:
        while self._accesses and self._accesses[0][0].done():
            self._accesses.popleft()

    def _sweep(self) -> None:
        self._ranges = {
            region: pending
            for region, ranges in self._ranges.items()
            if (pending := [each for each in ranges if not each[2].done()])
        }
        self._until_sweep = sum(map(len, self._ranges.values()))
