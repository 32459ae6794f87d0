"""towline, with `wait()`."""

import statistics
import sys
import time
from typing import Any

import numpy as np

import towline
from sides.common import ADDRESS, FEWEST_REPEATS, Channel, Side, main, pattern
from sides.job import Job
from sides.routes import check_transports

SMALL = 64 << 10
HEAD_START = 0.1  # Of the large message's time.


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.large, self.small = np.full(job.size, 0, np.uint8), np.full(SMALL, 0, np.uint8)
        self.node = node = towline.Node()
        if self.rank == 1:
            node.expose("small", self.small)
            node.serve("small", lambda _: self.small)
        address = channel.exchange(node.listen(f"{ADDRESS}:0").address if self.rank else None)[1]
        self.peer = (node.accept() if self.rank else node.connect(address)).wait()
        if self.rank == 0:
            self.remote = self.peer.region("small").wait()

    def fetch_small(self) -> None:
        if self.job.work == "read_beside":
            self.remote.read(self.small).wait()
        else:
            self.small = np.frombuffer(self.peer.call("small", b"").wait(), np.uint8)

    def move_both(self, delay: float) -> tuple[float, float]:
        """Gives the seconds of the message, and of the transfer that starts `delay` after it."""
        self.channel.exchange()
        if self.rank == 1:
            self.peer.send(self.large).wait()
            large, small = self.channel.exchange()[0]
            return large, small
        start = time.perf_counter()
        receive = self.peer.recv(self.large, tag=0)
        time.sleep(delay)
        fetch_start = time.perf_counter()
        self.fetch_small()
        small = time.perf_counter() - fetch_start
        receive.wait()
        large = time.perf_counter() - start
        self.channel.exchange([large, small])
        return large, small

    def measure(self, seconds: float) -> dict[str, Any]:
        shortest = min(self.move_both(0)[0] for _ in range(2))
        self.fill()
        count = max(FEWEST_REPEATS, round(seconds / shortest))
        times = [self.move_both(HEAD_START * shortest) for _ in range(count)]
        self.check()
        return {"time_share": statistics.median(small / large for large, small in times)}

    def fill(self) -> None:
        if self.rank == 1:
            self.large[:], self.small[:] = pattern(self.job.size, 0), pattern(SMALL, 1)

    def check(self) -> None:
        for seed, array in enumerate((self.large, self.small)):
            if self.rank == 0 and not np.array_equal(array, pattern(len(array), seed)):
                sys.exit("rank 0 did not receive the bytes that were sent")

    def close(self) -> dict[str, Any]:
        check_transports(self.peer)
        self.channel.exchange()
        self.node.close().wait()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
