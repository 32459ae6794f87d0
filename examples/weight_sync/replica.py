"""One rank of a replica, in bfloat16. With several ranks, each holds a slice of every MLP."""

from collections.abc import Iterator

import common
import torch

import towline
from towline import weights


def split_mlps(model: torch.nn.Module, group: towline.Group) -> dict[str, weights.Shard]:
    """Tensor parallelism: the first layer is split by its outputs, and the second by its inputs."""
    shards = {}

    def split(name: str, dim: int) -> None:
        whole = model.get_parameter(name)
        width = whole.shape[dim] // group.size
        whole.data, shape = whole.narrow(dim, group.rank * width, width).clone(), whole.shape
        offsets = [group.rank * width if each == dim else 0 for each in range(len(shape))]
        shards[name] = weights.Shard(whole.data, offsets, shape)

    def add_up(layer: torch.nn.Module, _inputs: tuple, output: torch.Tensor) -> torch.Tensor:
        group.allreduce(share := output - layer.bias).wait()
        return share + layer.bias

    for number, block in enumerate(model.transformer.h):
        for name, dim in ("c_fc.weight", 1), ("c_fc.bias", 0), ("c_proj.weight", 0):
            split(f"transformer.h.{number}.mlp.{name}", dim)
        block.mlp.c_fc.nf //= group.size
        block.mlp.c_proj.register_forward_hook(add_up)
    return shards


def follow(store: str, name: str, rank: int, size: int) -> Iterator[tuple[int, float]]:
    """Gives each version that it has pulled, with its loss."""
    model, tokens = common.load()
    model.requires_grad_(False).bfloat16()
    for parameter in model.parameters():
        parameter.zero_()  # All that it knows comes from the trainer.
    with towline.Group(towline.open_store(store), rank, size, name=name) as group:
        shards = split_mlps(model, group)
        state = model.state_dict() | shards

        subscriber, version = weights.Subscriber(group.node.join(store), "policy"), 0
        while True:
            version = subscriber.pull(state, after=version, delta=True).wait()
            # Each rank gets the newest version that it sees, so one may have to catch up.
            while len(versions := set(every_ranks(group, version))) > 1:
                if version < max(versions):
                    version = subscriber.pull(state, after=version, delta=True).wait()
            yield version, common.loss_of(model, tokens).item()


def every_ranks(group: towline.Group, number: int) -> list[int]:
    numbers = torch.empty(group.size, dtype=torch.int64)
    group.allgather(torch.tensor([number]), numbers).wait()
    return numbers.tolist()
