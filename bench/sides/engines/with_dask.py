"""A LocalCluster, whose protocol is the carrier."""

import math
import sys
from typing import Any

import dask.array as da
import distributed

from sides.common import Channel, Side, main
from sides.engines import CARRIER
from sides.job import Job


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
        self.spread(seed=0)

    def spread(self, seed: int) -> None:
        side = math.isqrt(self.job.size // 8)
        self.x = None  # The old one goes first, so that both workers get the same share again.
        self.x = da.random.default_rng(seed).random((side, side)).persist()
        distributed.wait(self.x)

    def transpose(self, count: int) -> None:
        self.sums = [(self.x + self.x.T).sum().compute() for _ in range(count)]

    def warm_up(self, seconds: float) -> int:
        """One repeat takes seconds, so there are fewer than of other works."""
        return max(2, round(seconds / self.timed(1)))

    def fill(self) -> None:
        self.spread(seed=1)

    def check(self) -> None:
        expected = 2 * self.x.sum().compute()
        if not all(math.isclose(total, expected, rel_tol=1e-12) for total in self.sums):
            sys.exit(f"the sums are {self.sums}, not {expected}")

    def close(self) -> dict[str, Any]:
        self.client.close()
        self.cluster.close()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
