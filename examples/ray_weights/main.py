"""Ray places a trainer and its replicas, and towline moves the weights between them.

    pip install ray
    python examples/ray_weights/main.py

The trainer exposes its arrays once. After each step, a replica reads them straight into its own:
only an address and a few numbers pass through Ray. With RAY_ADDRESS set, it joins that cluster.
"""

import time

import numpy as np
import ray

import towline

SHAPES = [(1024, 2048), (2048, 2048), (2048, 10)]


class Model:
    def __init__(self) -> None:
        self.node = towline.Node()
        self.layers = [np.zeros(shape, np.float32) for shape in SHAPES]

    def answer(self) -> float:
        values = np.ones(SHAPES[0][0], np.float32)
        for layer in self.layers:
            values = np.tanh(values @ layer)
        return float(values.sum())


@ray.remote
class Trainer(Model):
    def publish(self) -> bytes:
        """The address holds a secret, so those whom Ray gives it can connect from any host."""
        self.node.expose("weights", self.layers)  # A list of arrays is one region.
        return self.node.address

    def step(self, seed: int) -> None:
        """Stands in for training. It changes the arrays in place, so the region stays valid."""
        for layer in self.layers:
            layer += np.random.default_rng(seed).standard_normal(layer.shape, np.float32) / 100


@ray.remote
class Replica(Model):
    def follow(self, address: bytes) -> None:
        self.peer = self.node.connect(address).wait()
        self.weights = self.peer.region("weights").wait()

    def pull(self) -> str:
        start = time.perf_counter()
        self.weights.read(self.layers).wait()
        took = f"{(time.perf_counter() - start) * 1e3:.1f} ms"
        return f"{self.weights.size / 1e6:.0f} MB in {took} over {self.peer.transports[0][0]}"


def main() -> None:
    ray.init()
    trainer, replicas = Trainer.remote(), [Replica.remote() for _ in range(2)]
    address = trainer.publish.remote()
    ray.get([replica.follow.remote(address) for replica in replicas])

    for step in range(3):
        # Pulls and steps take turns, so that no replica reads half of an update.
        ray.get(trainer.step.remote(step))
        pulls = ray.get([replica.pull.remote() for replica in replicas])
        answers = ray.get([model.answer.remote() for model in (trainer, *replicas)])
        print(f"step {step}: pulled", " and ".join(pulls))
        print(f"step {step}: answers", *(f"{answer:.5f}" for answer in answers))
    ray.shutdown()


if __name__ == "__main__":
    main()
