"""Messages between two ranks. The works:

pingpong  Rank 0 sends and then receives; rank 1 receives and then sends.
stream    Rank 0 sends one array again and again; rank 1 acknowledges the last.
window    Rank 0 starts `in_flight` sends and waits for all, rank 1 as many receives; rank 1
          acknowledges each window.
wake      Rank 0 sleeps for SILENCE and then sends; rank 1 is waiting in a receive. The loop
          returns, for each message, the time just before its send or just after its receive.
idle      Both wait, for IDLE_SECONDS, for a message that does not come.
connect   Rank 0 makes new connections to rank 1, and does one ping-pong on each.
posted    A ping-pong through callbacks, with `other_receives` receives that never match.
"""

import statistics
import sys
import time
from typing import Any

import numpy as np

from sides.common import FEWEST_REPEATS, Channel, Side, pattern
from sides.job import IDLE_SECONDS, SILENCE, Job


class MessageSide(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.outs = [np.full(job.size, 0, np.uint8) for _ in range(job.in_flight)]
        self.intos = [np.full(job.size, 0, np.uint8) for _ in range(job.in_flight)]
        self.ack = np.zeros(1, np.uint8)

    def fill(self) -> None:
        for slot, out in enumerate(self.outs):
            out[:] = pattern(self.job.size, self.rank, slot)

    def check(self) -> None:
        if self.rank == 0 and self.job.work not in ("pingpong", "posted"):
            return
        for slot, into in enumerate(self.intos):
            if not np.array_equal(into, pattern(self.job.size, 1 - self.rank, slot)):
                sys.exit(f"rank {self.rank} did not receive the bytes that were sent")

    def measure(self, seconds: float) -> dict[str, Any]:
        if self.job.work == "wake":
            return {"seconds": self.measure_wake(seconds)}
        if self.job.work == "idle":
            return {"cpu_share": self.measure_idle()}
        return super().measure(seconds)

    def measure_wake(self, seconds: float) -> float:
        self.repeat(FEWEST_REPEATS)
        self.fill()
        self.channel.exchange()
        count = max(FEWEST_REPEATS, int(seconds / SILENCE))
        sent, received = self.channel.exchange(self.repeat(count))
        self.check()
        return float(statistics.median(r - s for s, r in zip(sent, received, strict=True)))

    def measure_idle(self) -> float:
        self.runner.get_loop()
        self.channel.exchange()
        start = time.process_time()
        self.repeat(1)
        return float(max(self.channel.exchange(time.process_time() - start))) / IDLE_SECONDS
