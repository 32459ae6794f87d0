"""Calls to one actor, in a process that the library starts. There is one rank. The works:

call   One call at a time, with an integer there and an integer back.
calls  `in_flight` such calls are started, and then all are awaited.
hand   One call at a time, with an array of `size` bytes there and an integer back.
"""

import os
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sides.common import Channel, Side, pattern
from sides.job import Job


def pin(cpu: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cpu})


class Tally:
    """The actor."""

    total = 0
    kept: Any = b""

    def add(self, number: int) -> int:
        self.total += number
        return self.total

    def take(self, array: NDArray[np.uint8], keep: bool) -> int:
        self.kept = array if keep else b""
        self.total += 1
        return self.total

    def checksum(self) -> int:
        return zlib.crc32(self.kept)

    def settle(self, cpu: int) -> None:
        pin(cpu)


class ActorSide(Side):
    """Starts with both cores, which a library's helper processes keep. Then it and the actor get
    one each. Each work returns the last reply."""

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.array = np.full(job.size, 0, np.uint8)
        self.made = 0
        mine, theirs = sorted(os.sched_getaffinity(0))
        self.start()
        self.ask("settle", theirs)
        pin(mine)

    def start(self) -> None:
        raise NotImplementedError

    def ask(self, method: str, *args: Any) -> Any:
        """A call outside the timed loops."""
        raise NotImplementedError

    def repeat(self, count: int) -> None:
        self.made += count * self.job.in_flight
        if super().repeat(count) != self.made:
            sys.exit("the last reply does not count all the calls")

    def fill(self) -> None:
        self.array[:] = pattern(self.job.size)

    def check(self) -> None:
        if self.job.work == "hand" and self.ask("checksum") != zlib.crc32(self.array):
            sys.exit("the actor did not receive the bytes that were sent")
