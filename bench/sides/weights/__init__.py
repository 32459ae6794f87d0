"""A trainer, rank 0, gives its weights to replicas: `size` bytes of 16-bit floats in 300 tensors.

sync     From the moment that the trainer begins until the replica's own tensors hold the weights.
publish  Until the trainer may change its tensors again. Nobody pulls.
fan_out  As sync, for all other ranks at once. The figure is what the trainer's host sends.
delta    The same figure for one replica that has the last version, with 1% of the elements changed.
"""

import sys

import numpy as np

from sides.common import Channel, Side, pattern
from sides.job import Job

TENSORS, COLUMNS = 300, 2048

# As in a transformer, a quarter of the tensors are small, and the others matrices of a few sizes.
SHARES = (0, 1, 2, 4) * (TENSORS // 4)


def shapes(size: int) -> list[tuple[int, int]]:
    rows = size // (2 * COLUMNS) - TENSORS
    ends = np.cumsum([0, *SHARES]) * rows // sum(SHARES)
    return [(1 + int(count), COLUMNS) for count in np.diff(ends)]


class WeightsSide(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.state = {
            f"layers.{number}.weight": np.full(shape, 0, np.float16)
            for number, shape in enumerate(shapes(job.size))
        }

    def step(self) -> None:
        """Moves one version."""
        raise NotImplementedError

    def repeat(self, count: int) -> None:
        """The trainer does not begin a version before the last has arrived."""
        for _ in range(count):
            self.step()
            self.channel.exchange()

    def fill(self) -> None:
        for seed, array in enumerate(self.state.values()):
            if self.rank == 0:
                array.reshape(-1).view(np.uint8)[:] = pattern(array.nbytes, seed)

    def check(self) -> None:
        for seed, (name, array) in enumerate(self.state.items()):
            if array.tobytes() != pattern(array.nbytes, seed).tobytes():
                sys.exit(f"rank {self.rank} does not have the trainer's {name}")
