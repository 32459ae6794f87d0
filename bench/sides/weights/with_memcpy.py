"""One call of memcpy for as many bytes as the state has, between two arrays that are in use."""

import ctypes
import sys
from typing import Any

import numpy as np

from sides.common import Channel, Side, main, pattern
from sides.job import Job


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.source, self.copy = np.full(job.size, 0, np.uint8), np.full(job.size, 0, np.uint8)

    def publish(self, count: int) -> None:
        for _ in range(count):
            ctypes.memmove(self.copy.ctypes.data, self.source.ctypes.data, self.job.size)

    def fill(self) -> None:
        self.source[:] = pattern(self.job.size)

    def check(self) -> None:
        if not np.array_equal(self.copy, self.source):
            sys.exit("the copy differs from its source")

    def close(self) -> dict[str, Any]:
        return {}


if __name__ == "__main__":
    main(Blocking, None)
