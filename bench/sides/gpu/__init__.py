"""GPU memory: bytes go from rank 1 to rank 0, one transfer at a time. The works:

within    `size` bytes, from GPU memory to GPU memory.
upload    From host memory to GPU memory.
download  The other way.
blocks    Rank 0 reads `blocks` blocks of `size` bytes in one batch. Each rank's pool is on the GPU
          and has twice as many, and the blocks lie at random places in both.
"""

import sys
from typing import Any

import numpy as np

from sides.common import Channel, Side, pattern
from sides.job import Job
from towline._bench.cuda import Memory


class GpuSide(Side):
    """A subclass has the method `transfer`, and makes `source`, `target` or both."""

    source: Any = None
    target: Any = None

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.slots = 2 * job.blocks if job.work == "blocks" else 1
        rng = np.random.default_rng(0)
        self.places = [rng.permutation(self.slots)[: job.blocks] for _ in (0, 1)]

    def make(self, is_source: bool) -> Any:
        array = np.full(self.slots * self.job.size, 0, np.uint8)
        if self.job.work == ("upload" if is_source else "download"):
            return array
        memory = Memory(array.nbytes)
        memory.store(array)
        return memory

    def transfer(self, count: int) -> None:
        raise NotImplementedError

    def within(self, count: int) -> None:
        self.transfer(count)

    upload = download = blocks = within

    def fill(self) -> None:
        if isinstance(self.source, Memory):
            self.source.store(pattern(self.source.nbytes))
        elif self.source is not None:
            self.source[:] = pattern(self.source.nbytes)

    def check(self) -> None:
        if self.target is None:
            return
        sent = pattern(self.target.nbytes).reshape(self.slots, -1)
        expected = np.zeros_like(sent)
        expected[self.places[0]] = sent[self.places[1]]
        held = self.target.fetch() if isinstance(self.target, Memory) else self.target
        if not np.array_equal(held, expected.ravel()):
            sys.exit("rank 0 does not hold exactly the bytes that were moved")
