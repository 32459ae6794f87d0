"""A LocalCluster, whose protocol is the carrier."""

import math
import sys
import time
from typing import Any

import dask.array as da
import distributed
import numpy as np

from sides.common import Channel, Side, main
from sides.engines import CARRIER
from sides.job import Job


def corner(chunk: Any) -> float:
    return float(chunk[-1, -1])


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.cluster = distributed.LocalCluster(
            protocol=CARRIER,
            n_workers=2,
            threads_per_worker=1,
            dashboard_address=None,
            local_directory=channel.directory,
        )
        self.client = distributed.Client(self.cluster)
        self.workers = list(self.client.nthreads())
        self.random = da.random.default_rng(0)

    def fill(self) -> None:
        self.halves = []  # The old ones go first.
        side = math.isqrt(self.job.size // 8)
        chunks = da.empty((side, side)).chunksize
        for worker in self.workers:
            half = self.random.random((side // 2, side), chunks=chunks)
            self.halves.append(self.client.persist(half, workers=[worker]))
        distributed.wait(self.halves)

    def transpose(self) -> float:
        x = da.concatenate(self.halves)
        return float((x + x.T).sum().compute())

    def swap(self) -> float:
        corners = [
            self.client.submit(corner, chunk, workers=[other])
            for half, other in zip(self.halves, reversed(self.workers), strict=True)
            for chunk in distributed.futures_of(half)
        ]
        return float(sum(self.client.gather(corners)))

    def moved(self) -> int:
        sent = self.client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return sum(sent.values())

    def once(self) -> float:
        self.fill()
        chunks = distributed.futures_of(self.halves)
        share, times = (np.sum, 2) if self.job.work == "transpose" else (corner, 1)
        expected = times * sum(self.client.gather(self.client.map(share, chunks)))
        if self.job.work == "warm_swap":
            np.ones(self.job.size * 3 // 2, np.uint8)
        before, start = self.moved(), time.perf_counter()
        total = self.transpose() if self.job.work == "transpose" else self.swap()
        seconds = time.perf_counter() - start
        if not math.isclose(total, expected, rel_tol=1e-12):
            sys.exit(f"the sum is {total}, not {expected}")
        if (moved := self.moved() - before) < self.job.size // 4:
            sys.exit(f"only {moved} bytes passed between the workers")
        return seconds

    def measure(self, seconds: float) -> dict[str, Any]:
        """One repeat can take seconds, so there are fewer than of other works."""
        count = math.ceil(seconds / self.once())
        return {"seconds": sum(self.once() for _ in range(count)) / count}

    def close(self) -> dict[str, Any]:
        self.client.close()
        self.cluster.close()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
