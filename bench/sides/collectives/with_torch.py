"""torch.distributed, on the backend that BENCH_BACKEND names: Gloo or towline's."""

import os
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sides.collectives import CollectiveSide
from sides.common import Channel, main
from sides.job import Job

LAYERS = 4
WIDTH = 1024
BATCH = 64


class Blocking(CollectiveSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        if not dist.is_initialized():
            backend, store = os.environ["BENCH_BACKEND"], (channel.directory / "s").as_uri()
            dist.init_process_group(backend, store, rank=self.rank, world_size=job.ranks)
        self.training = Training(self.rank) if job.work == "train" else None

    def bind(self) -> Callable[[], Any]:
        if self.training:
            return self.training.step
        data, out = torch.from_numpy(self.data), torch.from_numpy(self.out)

        def shares(tensor: torch.Tensor) -> list[torch.Tensor] | None:
            return None if self.rank else list(tensor.chunk(self.job.ranks))

        return {
            "allreduce": partial(dist.all_reduce, data),
            "reduce": partial(dist.reduce, data, 0),
            "reduce_scatter": partial(dist.reduce_scatter_tensor, out, data),
            "broadcast": partial(dist.broadcast, data, 0),
            "allgather": partial(dist.all_gather_into_tensor, out, data),
            "gather": partial(dist.gather, data, shares(out), 0),
            "scatter": partial(dist.scatter, out, shares(data), 0),
            "all_to_all": partial(dist.all_to_all_single, out, data),
        }[self.job.work]

    def check(self) -> None:
        if not self.training:
            super().check()
        elif len(set(self.channel.exchange(self.training.checksum()))) != 1:
            sys.exit("the ranks' weights have drifted apart")

    def close(self) -> dict[str, Any]:
        dist.destroy_process_group()
        return {}


class Training:
    """Each rank has its own batch, so the weights stay alike only if gradients are averaged."""

    def __init__(self, rank: int) -> None:
        torch.manual_seed(rank)
        layers = [
            m for _ in range(LAYERS) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
        ]
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.inputs, self.targets = torch.randn(2, BATCH, WIDTH)

    def step(self) -> None:
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.model(self.inputs), self.targets).backward()
        self.optimizer.step()

    def checksum(self) -> int:
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters())
        return zlib.crc32(weights.detach().numpy())


if __name__ == "__main__":
    main(Blocking, None)
