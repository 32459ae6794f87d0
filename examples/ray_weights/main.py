"""Ray places a trainer and its replicas, and towline moves the weights between them.

    pip install ray torch
    python examples/ray_weights/main.py

The trainer returns its tensors through the tensor transport "towline". Each replica reads them from
the trainer's memory, and only their shapes pass through Ray. With RAY_ADDRESS set, it joins that
cluster.
"""

import time

import ray
import torch
from ray.experimental import wait_tensor_freed

import towline

SHAPES = [(1024, 2048), (2048, 2048), (2048, 10)]

towline.ray.register()


class Model:
    def __init__(self) -> None:
        self.layers = [torch.zeros(shape) for shape in SHAPES]

    def answer(self) -> float:
        values = torch.ones(SHAPES[0][0])
        for layer in self.layers:
            values = torch.tanh(values @ layer)
        return float(values.sum())


@ray.remote
class Trainer(Model):
    @ray.method(tensor_transport="towline")
    def weights(self) -> list[torch.Tensor]:
        return self.layers

    def step(self, seed: int) -> None:
        """Stands in for training."""
        torch.manual_seed(seed)
        for layer in self.layers:
            wait_tensor_freed(layer)  # It was not copied, so no replica may still be reading it.
            layer += torch.randn_like(layer) / 100


@ray.remote(enable_tensor_transport=True)
class Replica(Model):
    def load(self, layers: list[torch.Tensor]) -> int:
        self.layers = layers
        return sum(layer.nbytes for layer in layers)


def update(trainer: ray.actor.ActorHandle, replicas: list[ray.actor.ActorHandle]) -> str:
    """The ref is dropped on return, which lets the trainer change its tensors again."""
    start, weights = time.perf_counter(), trainer.weights.remote()
    sizes = ray.get([replica.load.remote(weights) for replica in replicas])
    return f"{sum(sizes) / 1e6:.0f} MB in {(time.perf_counter() - start) * 1e3:.1f} ms"


def main() -> None:
    ray.init()
    trainer, replicas = Trainer.remote(), [Replica.remote() for _ in range(2)]
    for step in range(3):
        ray.get(trainer.step.remote(step))
        print(f"step {step}: moved", update(trainer, replicas))
        answers = ray.get([model.answer.remote() for model in (trainer, *replicas)])
        print(f"step {step}: answers", *(f"{answer:.5f}" for answer in answers))
    ray.shutdown()


if __name__ == "__main__":
    main()
