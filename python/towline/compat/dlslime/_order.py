"""Keeps an endpoint's reads and writes in the order of one queue pair.

towline runs the accesses that are in flight in any order, but programs write data and then a flag.
So a step starts only when the write before it has ended. Until then it waits here, and whichever
comes first starts it: a thread that waits for it, or towline's callback thread.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import towline
from towline import Op, RemoteRegion
from towline.compat._exit import at_exit

Pair: TypeAlias = tuple[Any, Any]  # A local and a remote handle, or name.
Block: TypeAlias = tuple[int, int, int]  # In towline's order: local, remote, length.
Rows: TypeAlias = Sequence[tuple[Pair, Block]]

FLAG_MAX = 256  # Bytes.
MOST_WAITING = 4096  # Steps. A call that would queue more waits for room.


def batches(rows: Rows) -> list[tuple[Pair, list[Block]]]:
    """Groups the rows by their pair of regions."""
    by_pair: dict[Pair, list[Block]] = {}
    for pair, block in rows:
        by_pair.setdefault(pair, []).append(block)
    return list(by_pair.items())


def in_order(rows: Rows, *, writes: bool) -> list[Rows]:
    """Cuts the rows into parts that move one after another, so that of two rows with the same
    destination the later one wins, and a flag comes last."""
    if writes and _ends_with_flag(rows):
        return [*_disjoint(rows[:-1], 1), rows[-1:]]
    return _disjoint(rows, int(writes))


def _disjoint(rows: Rows, side: int) -> list[Rows]:
    """`side` is 0 if the destinations are the local ranges, and 1 if they are the remote ones."""
    if len(rows) < 2:
        return [rows]
    ranges = sorted([(pair[side], block[side], block[2]) for pair, block in rows if block[2]])
    if not any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(ranges)):
        return [rows]
    half = len(rows) // 2
    return _disjoint(rows[:half], side) + _disjoint(rows[half:], side)


def _ends_with_flag(rows: Rows) -> bool:
    """Ordering every row would take a round trip for each, so only a short last one is ordered."""
    return len(rows) > 1 and rows[-1][1][2] <= FLAG_MAX


class Step:
    """Accesses that start together. `outcome` is None until they have started, or cannot."""

    __slots__ = ("fences", "on_start", "outcome", "start")

    def __init__(self, start: Callable[[], Op[Any]], *, fences: bool) -> None:
        self.start: Callable[[], Op[Any]] | None = start
        self.fences = fences  # Later steps wait for it, as for a write.
        self.outcome: Op[Any] | Exception | None = None
        self.on_start: Callable[[], object] | None = None


class SendQueue:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiting: deque[Step] = deque()
        self._write: Op[Any] | None = None  # The latest write, which the waiting steps follow.
        self._watched: Op[Any] | None = None  # The write that has our on_done() callback.
        self._accesses: deque[tuple[Op[None], RemoteRegion]] = deque()
        self._process = os.getpid()
        _queues.add(self)

    def submit(self, steps: list[Step]) -> None:
        while len(self._waiting) >= MOST_WAITING:
            self.wait_for_write()
        with self.lock:
            if not self._waiting and self._write and self._write.done():
                self._write = None  # A failure reaches only the steps that waited for the write.
            self._waiting += steps
            self._advance()

    def wait_for_write(self) -> None:
        """Waits for the write in flight, and starts the steps that follow it."""
        with self.lock:
            write = self._write if self._waiting else None
        if write:
            with contextlib.suppress(towline.Error):
                write.wait()
        self._advance()

    def drain(self) -> None:
        """Returns once every step has started, so that closing the node lets them finish."""
        while self._waiting and self._process == os.getpid():
            self.wait_for_write()

    def note_access(self, op: Op[None], region: RemoteRegion) -> None:
        self.busy_region()
        self._accesses.append((op, region))

    def busy_region(self) -> RemoteRegion | None:
        """Returns the region of an access that is still in flight, if there is one."""
        while self._accesses and self._accesses[0][0].done():
            self._accesses.popleft()
        return self._accesses[0][1] if self._accesses else None

    def _advance(self, _: object = None) -> None:
        with self.lock:
            while self._waiting and not (self._write and not self._write.done()):
                # As on a queue pair, nothing follows a write that has failed.
                if (error := self._write and self._write.exception()) or (error := self._start()):
                    while self._waiting:
                        self._finish_first(error)
            if self._waiting and self._write and self._write is not self._watched:
                self._watched = self._write
                with contextlib.suppress(towline.Closed):  # No callback runs at exit.
                    self._write.on_done(self._advance)

    def _start(self) -> Exception | None:
        step = self._waiting[0]
        assert step.start
        try:
            op = step.start()
        except Exception as error:
            return error
        self._write = op if step.fences else None
        self._finish_first(op)
        return None

    def _finish_first(self, outcome: Op[Any] | Exception) -> None:
        step = self._waiting[0]
        step.outcome = outcome
        self._waiting.popleft()
        if step.on_start:
            step.on_start()
        step.start = step.on_start = None  # This may drop the last reference to the endpoint.


_queues: weakref.WeakSet[SendQueue] = weakref.WeakSet()


@at_exit
def _drain_all() -> None:
    for queue in list(_queues):
        queue.drain()
