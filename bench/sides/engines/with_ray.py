"""Two Ray actors. The driver asks for each transfer, and waits for its end."""

import sys
import zlib
from typing import Any

import numpy as np
import ray

import towline
from sides.common import Channel, Side, main, pattern
from sides.engines import CARRIER
from sides.engines.ray_cluster import start_ray
from sides.job import Job

LAYERS = 16


class Model:
    def __init__(self, size: int) -> None:
        self.layers = [np.full(size // LAYERS, 0, np.uint8) for _ in range(LAYERS)]

    def fill(self) -> None:
        for index, layer in enumerate(self.layers):
            layer[:] = pattern(layer.size, index)

    def checksums(self) -> list[int]:
        return [zlib.crc32(layer) for layer in self.layers]

    def give(self) -> list[Any]:
        return self.layers

    def load(self, layers: list[Any]) -> None:
        for own, given in zip(self.layers, layers, strict=True):
            own[:] = given

    def view(self, layers: list[Any]) -> None:
        self.layers = layers

    def publish(self) -> bytes:
        self.node = towline.Node()
        self.node.expose("weights", self.layers, writable=True)
        return self.node.address

    def follow(self, address: bytes) -> None:
        self.weights = towline.Node().connect(address).wait().region("weights").wait()

    def pull(self) -> None:
        self.weights.read(self.layers).wait()

    def push(self) -> None:
        self.weights.write(self.layers).wait()


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        start_ray(channel.directory)
        self.trainer, self.replica = (ray.remote(Model).remote(job.size) for _ in range(2))
        if CARRIER == "towline":
            ray.get(self.trainer.follow.remote(self.replica.publish.remote()))
        if CARRIER == "towline, pulling":
            ray.get(self.replica.follow.remote(self.trainer.publish.remote()))

    def weights(self, count: int) -> None:
        for _ in range(count):
            if CARRIER == "towline":
                ray.get(self.trainer.push.remote())
            elif CARRIER == "towline, pulling":
                ray.get(self.replica.pull.remote())
            else:
                ray.get(getattr(self.replica, CARRIER).remote(self.trainer.give.remote()))

    def warm_up(self, seconds: float) -> int:
        self.weights(8)  # Ray's store is several times slower until it has touched its pages.
        return super().warm_up(seconds)

    def fill(self) -> None:
        ray.get(self.trainer.fill.remote())

    def check(self) -> None:
        sent, got = ray.get([model.checksums.remote() for model in (self.trainer, self.replica)])
        if sent != got:
            sys.exit("the replica does not have the trainer's weights")

    def close(self) -> dict[str, Any]:
        ray.shutdown()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
