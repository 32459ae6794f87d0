"""Trains a small classifier under DistributedDataParallel.

    towline run -n 2 -- python examples/ddp/train.py
    towline run -n 2 -- python examples/ddp/train.py --backend gloo

torchrun starts it as well. Only the backend's name says that towline is used.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn

FEATURES, CLASSES, BATCH = 32, 10, 64


def train(steps: int, width: int) -> list[float]:
    """Gives the loss of each step, averaged over the ranks."""
    torch.manual_seed(0)
    teacher = nn.Linear(FEATURES, CLASSES)  # Labels the data, alike on every rank.
    torch.manual_seed(1 + dist.get_rank())  # DDP gives every rank the weights of the first.
    layers = [nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.ReLU()]
    layers += [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    losses = []
    for _ in range(steps):
        inputs = torch.randn(BATCH, FEATURES)
        loss = nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="towline", help="towline, or gloo")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=512, help="of the hidden layers")
    args = parser.parse_args()

    dist.init_process_group(backend=args.backend)
    start = time.perf_counter()
    losses = train(args.steps, args.width)
    if dist.get_rank() == 0:
        for step in range(0, args.steps, 20):
            print(f"step {step}: loss {losses[step]:.6f}")
        print(f"{args.steps} steps on {args.backend} in {time.perf_counter() - start:.2f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
