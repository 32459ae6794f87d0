"""One-sided transfers: rank 1 owns a pool of blocks, and its program takes no part. The works:

read   Rank 0 reads `blocks` blocks of `size` bytes in one batch, while rank 1 sleeps. Each rank's
       pool has twice as many, and the blocks lie at random places in both.
write  The same, the other way.
peek   "read", while rank 1 computes in Python.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sides.common import Channel, Side, pattern
from sides.job import Job


class RegionSide(Side):
    """A subclass has the method `transfer`, which only rank 0 runs."""

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.writes = job.work == "write"
        self.source = 0 if self.writes else 1
        self.slots = 2 * job.blocks
        self.pool_size = self.slots * job.size
        self.pool = np.full(self.pool_size, 0, np.uint8)
        rng = np.random.default_rng(0)
        # By rank: which slots of its pool take part.
        self.places = [rng.permutation(self.slots)[: job.blocks] for _ in (0, 1)]

    def rows(self) -> NDArray[np.int64]:
        """Of (local offset, remote offset, length)."""
        return np.column_stack([*self.places, np.ones_like(self.places[0])]) * self.job.size

    def transfer(self, count: int) -> Any:
        raise NotImplementedError

    def read(self, count: int) -> Any:
        return self.transfer(count) if self.rank == 0 else None

    write = read

    def peek(self, count: int) -> Any:
        while self.rank == 1 and not self.channel.is_called():
            sum(range(10_000))
        return self.read(count)

    def fill(self) -> None:
        if self.rank == self.source:
            self.pool[:] = pattern(self.pool_size)

    def check(self) -> None:
        if self.rank == self.source:
            return
        sent = pattern(self.pool_size).reshape(self.slots, -1)
        expected = np.zeros_like(sent)
        expected[self.places[self.rank]] = sent[self.places[self.source]]
        if not np.array_equal(self.pool, expected.ravel()):
            sys.exit(f"rank {self.rank} does not hold exactly the blocks that were moved")
