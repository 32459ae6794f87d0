"""One rank of the trainer. Under FSDP2 it holds some rows of each tensor, and publishes those."""

from collections.abc import Iterator

import common
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import towline
from towline import weights


def train(store: str, rank: int, size: int) -> Iterator[tuple[int, float]]:
    """Gives each version that it has published, with its loss."""
    dist.init_process_group("towline", f"{store}-torch", rank=rank, world_size=size)
    model, tokens = common.load()
    mesh = init_device_mesh("cpu", (size,))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    with towline.Node() as node:
        publisher = weights.Publisher(node.join(store), "policy", rank=rank, size=size)
        for version in range(1, 1000):
            publishing = publisher.publish(model.state_dict(), version=version)
            loss = common.loss_of(model, tokens)  # It only reads the weights, so it need not wait.
            loss.backward()
            publishing.wait()
            optimizer.step()
            optimizer.zero_grad()
            yield version, loss.item()
