"""What is the same for every library: the warm-up, the clock, and when the bytes are checked."""

import asyncio
import inspect
import itertools
import json
import os
import select
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sides.job import Job

WARM_UP_SECONDS = 0.04
FEWEST_REPEATS = 4

LOOPBACK = "127.0.0.1"
ADDRESS = os.environ.get("BENCH_ADDRESS", LOOPBACK)  # Of this rank's host.


class Channel:
    """Named pipes between the ranks, so that no library carries its own bookkeeping."""

    def __init__(self, directory: Path, rank: int, ranks: int) -> None:
        self.directory = directory
        self.rank = rank
        self._ranks = range(ranks)
        # Opening a pipe waits for its other end, so all ranks go in one order.
        self._pipes = {
            (a, b): (directory / f"from-{a}-to-{b}").open("w" if a == rank else "r")
            for a, b in itertools.permutations(self._ranks, 2)
            if rank in (a, b)
        }

    def exchange(self, value: Any = None) -> list[Any]:
        """Waits for the other ranks, and gives all values, by rank."""
        values = []
        for speaker in self._ranks:
            if speaker == self.rank:
                for listener in set(self._ranks) - {speaker}:
                    print(json.dumps(value), file=self._pipes[speaker, listener], flush=True)
                values.append(value)
            else:
                line = self._pipes[speaker, self.rank].readline()
                values.append(json.loads(line or sys.exit("another rank left")))
        return values

    def is_called(self) -> bool:
        """Whether rank 0 has begun the next exchange."""
        return bool(select.select([self._pipes[0, self.rank]], [], [], 0)[0])


class Side:
    """One rank. A subclass connects, and has a method, plain or async, for each work that it does.

    Such a method takes the number of repeats.
    """

    def __init__(self, job: Job, channel: Channel) -> None:
        self.job = job
        self.channel = channel
        self.rank = channel.rank
        self.runner = asyncio.Runner()

    def repeat(self, count: int) -> Any:
        result = getattr(self, self.job.work)(count)
        return self.runner.run(result) if inspect.iscoroutine(result) else result

    def fill(self) -> None:
        """Gives the sources contents that they did not have during the warm-up."""
        raise NotImplementedError

    def check(self) -> None:
        """Ends the process unless the destinations hold what they should."""
        raise NotImplementedError

    def close(self) -> dict[str, Any]:
        """Disconnects, and returns whatever else this library has to report."""
        raise NotImplementedError

    def timed(self, count: int) -> float:
        """The slowest rank's time for `count` repeats, on every rank."""
        self.channel.exchange()
        start = time.perf_counter()
        self.repeat(count)
        return float(max(self.channel.exchange(time.perf_counter() - start)))

    def warm_up(self, seconds: float) -> int:
        """Returns the number of repeats that take about `seconds`."""
        self.timed(1)  # Lazy connections and page faults say nothing about the pace.
        count = 2
        while (elapsed := self.timed(count)) < WARM_UP_SECONDS:
            count *= 2
        return max(FEWEST_REPEATS, round(count * seconds / elapsed))

    def measure(self, seconds: float) -> dict[str, Any]:
        count = self.warm_up(seconds)
        self.fill()
        elapsed = self.timed(count)
        self.check()
        return {"seconds": elapsed / (count * self.job.operations)}


def pattern(size: int, *seed: int) -> NDArray[np.uint8]:
    """Bytes that no warm-up holds. Their period is prime, so a misplaced piece shows."""
    rng = np.random.default_rng(seed)
    return np.resize(rng.integers(1, 256, min(size, 65521), np.uint8), size)


def network_bytes() -> int:
    """What this host has sent and received on devices other than lo."""
    rows = map(str.split, Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo:")


def main(blocking: type[Side] | None, asynchronous: type[Side] | None) -> None:
    """Runs one rank; the arguments are the jobs' directory and the rank."""
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    order = json.loads((directory / "job.json").read_text())
    jobs = [Job(**job) for job in order["jobs"]]
    channel = Channel(directory, rank, jobs[0].ranks)
    results = []
    for job in jobs:
        kind = blocking if job.blocking else asynchronous
        if kind is None:
            sys.exit(f"this library has no {'blocking' if job.blocking else 'async'} side")
        side = kind(job, channel)
        results.append(side.measure(order["seconds"]))
    channel.exchange()
    results[-1] |= side.close()
    if rank == 0:
        (directory / "result.json").write_text(json.dumps(results))
