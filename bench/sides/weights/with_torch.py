"""Gloo's broadcast, of each tensor in place. All are started before any is waited for."""

from typing import Any

import torch
import torch.distributed as dist

from sides.common import Channel, main
from sides.job import Job
from sides.weights import WeightsSide


class Blocking(WeightsSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        store = (channel.directory / "s").as_uri()
        dist.init_process_group("gloo", store, rank=self.rank, world_size=job.ranks)
        self.tensors = list(map(torch.from_numpy, self.state.values()))

    def step(self) -> None:
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in self.tensors]:
            work.wait()

    def close(self) -> dict[str, Any]:
        dist.destroy_process_group()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
