"""What is the same for every library: the arrays, the warm-up, the clock and the check."""

import asyncio
import inspect
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sides.job import IDLE_SECONDS, SILENCE, Job

WARM_UP_SECONDS = 0.04
FEWEST_REPEATS = 4


class Channel:
    """Two named pipes between the ranks, so that no library carries its own bookkeeping."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.directory = directory
        self.rank = rank
        pipes = [(directory / f"from-{r}").open("w" if r == rank else "r") for r in (0, 1)]
        self._mine, self._theirs = pipes[rank], pipes[1 - rank]

    def exchange(self, value: Any = None) -> list[Any]:
        """Waits for the other rank, and gives both values, by rank."""
        values = []
        for speaker in (0, 1):
            if speaker == self.rank:
                print(json.dumps(value), file=self._mine, flush=True)
                values.append(value)
            else:
                values.append(
                    json.loads(self._theirs.readline() or sys.exit("the other rank left"))
                )
        return values


class Side:
    """One rank. A subclass connects, and has a method, plain or async, for each work that it does.

    Such a method takes the number of repeats. That of "wake" returns, for each message, the time
    just before its send or just after its receive.
    """

    def __init__(self, job: Job, channel: Channel) -> None:
        self.job = job
        self.channel = channel
        self.rank = channel.rank
        self.runner = asyncio.Runner()
        self.outs = [np.full(job.size, 0, np.uint8) for _ in range(job.in_flight)]
        self.intos = [np.full(job.size, 0, np.uint8) for _ in range(job.in_flight)]
        self.ack = np.zeros(1, np.uint8)

    def repeat(self, count: int) -> Any:
        result = getattr(self, self.job.work)(count)
        return self.runner.run(result) if inspect.iscoroutine(result) else result

    def close(self) -> dict[str, Any]:
        """Disconnects, and returns whatever else this library has to report."""
        raise NotImplementedError


def pattern(job: Job, sender: int, slot: int) -> NDArray[np.uint8]:
    """Bytes that no warm-up message holds. Their period is prime, so a misplaced piece shows."""
    rng = np.random.default_rng([sender, slot])
    return np.resize(rng.integers(1, 256, min(job.size, 65521), np.uint8), job.size)


def fill(side: Side) -> None:
    for slot, out in enumerate(side.outs):
        out[:] = pattern(side.job, side.rank, slot)


def check(side: Side) -> None:
    if side.rank == 0 and side.job.work != "pingpong":
        return
    for slot, into in enumerate(side.intos):
        if not np.array_equal(into, pattern(side.job, 1 - side.rank, slot)):
            sys.exit(f"rank {side.rank} did not receive the bytes that were sent")


def timed(side: Side, count: int) -> float:
    """Rank 0's time for `count` repeats, on both ranks."""
    side.channel.exchange()
    start = time.perf_counter()
    side.repeat(count)
    return float(side.channel.exchange(time.perf_counter() - start)[0])


def warm_up(side: Side, seconds: float) -> int:
    """Returns the number of repeats that take about `seconds`."""
    timed(side, 1)  # Lazy connections and page faults say nothing about the pace.
    count = 2
    while (elapsed := timed(side, count)) < WARM_UP_SECONDS:
        count *= 2
    return max(FEWEST_REPEATS, round(count * seconds / elapsed))


def measure_pace(side: Side, seconds: float) -> dict[str, Any]:
    count = warm_up(side, seconds)
    fill(side)
    elapsed = timed(side, count)
    check(side)
    messages = count * (2 if side.job.work == "pingpong" else side.job.in_flight)
    return {"seconds": elapsed / messages}


def measure_wake(side: Side, seconds: float) -> dict[str, Any]:
    side.repeat(FEWEST_REPEATS)
    fill(side)
    side.channel.exchange()
    sent, received = side.channel.exchange(side.repeat(max(FEWEST_REPEATS, int(seconds / SILENCE))))
    check(side)
    return {"seconds": statistics.median(r - s for s, r in zip(sent, received, strict=True))}


def measure_idle(side: Side, seconds: float) -> dict[str, Any]:
    side.runner.get_loop()
    side.channel.exchange()
    start = time.process_time()
    side.repeat(1)
    return {"cpu_share": max(side.channel.exchange(time.process_time() - start)) / IDLE_SECONDS}


def main(blocking: type[Side] | None, asynchronous: type[Side] | None) -> None:
    """Runs one rank; the arguments are the job's directory and the rank."""
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    order = json.loads((directory / "job.json").read_text())
    job = Job(**order["job"])
    kind = blocking if job.blocking else asynchronous
    if kind is None:
        sys.exit(f"this library has no {'blocking' if job.blocking else 'async'} side")
    side = kind(job, Channel(directory, rank))
    measure = {"wake": measure_wake, "idle": measure_idle}.get(job.work, measure_pace)
    result = measure(side, order["seconds"])
    side.channel.exchange()
    result |= side.close()
    if rank == 0:
        (directory / "result.json").write_text(json.dumps(result))
