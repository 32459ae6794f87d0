"""The driver asks for each transfer, and waits for its end."""

import importlib
import os
import sys
import zlib
from typing import Any

import numpy as np
import ray
import torch

from sides.common import Channel, Side, main, pattern
from sides.engines.ray_cluster import start_ray
from sides.job import Job

CARRIER = os.environ["BENCH_CARRIER"]
TRANSPORT = None if CARRIER == "store" else CARRIER


class Model:
    def __init__(self) -> None:
        self.tensors: list[Any] = []
        if TRANSPORT == "nixl":  # The package nixl would only forward to this one.
            for module in "", "._api":
                sys.modules[f"nixl{module}"] = importlib.import_module(f"nixl_cu12{module}")

    def make(self, size: int, count: int) -> None:
        rows = np.random.default_rng(0).permutation(2 * count)[:count] if count > 1 else [0]
        self.whole = torch.zeros(min(2, count) * count, size // count, dtype=torch.uint8)
        self.tensors = [self.whole[row] for row in rows]

    def fill(self) -> None:
        self.whole.view(-1).copy_(torch.from_numpy(pattern(self.whole.numel(), 1)))

    def give(self) -> list[Any]:
        """The store would pickle a view's whole storage, so it gets arrays, which are quickest."""
        return self.tensors if TRANSPORT else [tensor.numpy() for tensor in self.tensors]

    def take(self, given: list[Any]) -> None:
        """What comes out of the store is read-only, so a tensor must be a copy."""
        self.tensors = given if TRANSPORT else [torch.from_numpy(array.copy()) for array in given]

    def checksums(self) -> list[int]:
        return [zlib.crc32(np.asarray(tensor)) for tensor in self.tensors]


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        if TRANSPORT == "towline":
            importlib.import_module("towline.ray").register()
        start_ray(channel.directory)
        actor = ray.remote(enable_tensor_transport=bool(TRANSPORT))(Model)
        self.source, self.target = actor.remote(), actor.remote()
        ray.get([self.source.make.remote(job.size, job.blocks), self.target.checksums.remote()])
        self.give = self.source.give.options(tensor_transport=TRANSPORT)

    def tensors(self, count: int) -> None:
        for _ in range(count):
            ray.get(self.target.take.remote(self.give.remote()))

    def warm_up(self, seconds: float) -> int:
        self.tensors(8)  # Ray's store is several times slower until it has touched its pages.
        return super().warm_up(seconds)

    def fill(self) -> None:
        ray.get(self.source.fill.remote())

    def check(self) -> None:
        sent, got = ray.get([model.checksums.remote() for model in (self.source, self.target)])
        if sent != got:
            sys.exit("the receiver does not have the source's tensors")

    def close(self) -> dict[str, Any]:
        ray.shutdown()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
