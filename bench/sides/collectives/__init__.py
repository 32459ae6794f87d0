"""Collectives of float32, one after another. Each work is named for its collective.

`size` is the bytes of the largest array of a rank: the result of a gather, the source of a scatter.
Reductions are sums, and the root is rank 0. One group of processes does many jobs.

The work "train" is a step of DistributedDataParallel.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sides.common import Channel, Side, pattern
from sides.job import Job

Floats = NDArray[np.float32]


class CollectiveSide(Side):
    """A subclass binds `data` and `out`, which may be one array, to the library's call."""

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        whole = job.size // 4
        share = whole // job.ranks
        self.data = np.full(share if job.work in ("gather", "allgather") else whole, 0, np.float32)
        self.out = np.full(share if job.work.endswith("scatter") else whole, 0, np.float32)
        if job.in_place or job.work == "broadcast":
            self.out = self.data

    def bind(self) -> Callable[[], Any]:
        raise NotImplementedError

    def repeat(self, count: int) -> None:
        call = self.bind()
        for _ in range(count):
            call()

    def contribution(self, rank: int) -> Floats:
        """Small whole numbers, whose sum is exact in any order."""
        return pattern(len(self.data), rank).astype(np.float32)

    def fill(self) -> None:
        self.data[:] = self.contribution(self.rank)

    def expected(self) -> Floats | None:
        everyone = np.stack([self.contribution(rank) for rank in range(self.job.ranks)])

        def mine(arrays: Floats) -> Floats:
            return np.split(arrays, self.job.ranks, axis=-1)[self.rank]

        results: dict[str, Callable[[], Floats | None]] = {
            "allreduce": lambda: everyone.sum(0),
            "reduce": lambda: None if self.rank else everyone.sum(0),
            "reduce_scatter": lambda: mine(everyone.sum(0)),
            "broadcast": lambda: everyone[0],
            "allgather": everyone.ravel,
            "gather": lambda: None if self.rank else everyone.ravel(),
            "scatter": lambda: mine(everyone[0]),
            "all_to_all": lambda: mine(everyone).ravel(),
        }
        return results[self.job.work]()

    def check(self) -> None:
        if self.job.in_place:  # Sums of sums have overflowed, so one more call is checked.
            self.fill()
            self.repeat(1)
        if (expected := self.expected()) is not None and not np.array_equal(self.out, expected):
            sys.exit(f"rank {self.rank} has the wrong result of {self.job.work}")
