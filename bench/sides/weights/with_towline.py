"""towline.weights, with `wait()`. The trainer serves the store."""

import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import towline
from sides.common import ADDRESS, FEWEST_REPEATS, Channel, main
from sides.job import Job
from sides.routes import check_transports
from sides.weights import WeightsSide
from towline import weights


def bytes_sent() -> int:
    """By this host, with the headers of its packets."""
    rows = map(str.split, Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(row[9]) for row in rows if row[0] != "lo:")


class Blocking(WeightsSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.node, self.version = towline.Node(), 0
        self.store = None if self.rank else towline.serve_store(f"{ADDRESS}:0")
        directory = self.node.join(channel.exchange(self.store and self.store.url)[0])
        if self.rank == 0:
            self.publisher = weights.Publisher(directory, "policy")
        if self.rank or job.ranks == 1:
            self.subscriber = weights.Subscriber(directory, "policy")

    def step(self) -> None:
        self.version += 1
        if self.rank == 0:
            self.publisher.publish(self.state, version=self.version).wait()
        else:
            delta = self.job.work == "delta"
            self.subscriber.pull(self.state, after=self.version - 1, delta=delta).wait()

    def warm_up(self, seconds: float) -> int:
        self.timed(2)  # The first versions allocate the publisher's copies.
        return super().warm_up(seconds)

    def check(self) -> None:
        if self.job.work == "publish":
            for array in self.state.values():
                array[:] = 0
            self.subscriber.pull(self.state, after=self.version - 1).wait()
        super().check()

    def measure(self, seconds: float) -> dict[str, Any]:
        if self.job.work not in ("fan_out", "delta"):
            return super().measure(seconds)
        self.fill()
        if self.job.work == "delta":
            self.timed(1)
        rng, sent = np.random.default_rng(0), 0
        for _ in range(FEWEST_REPEATS):
            for array in self.state.values() if self.rank == 0 else ():
                changed = rng.choice(array.size, array.size // 100, replace=False)
                array.reshape(-1).view(np.uint16)[changed] += 1
            before = bytes_sent()
            self.timed(1)
            sent += bytes_sent() - before
        if (
            len({*map(tuple, self.channel.exchange(list(map(zlib.crc32, self.state.values()))))})
            > 1
        ):
            sys.exit("the replicas do not have the trainer's weights")
        return {"byte_share": sent / FEWEST_REPEATS / self.job.size}

    def close(self) -> dict[str, Any]:
        for peer in self.node.peers:
            check_transports(peer)
        self.channel.exchange()
        self.node.close().wait()
        self.channel.exchange()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
