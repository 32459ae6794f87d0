"""A safetensors file in /dev/shm, which the replica maps and copies into its tensors."""

import tempfile
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from sides.common import Channel, main
from sides.job import Job
from sides.weights import WeightsSide


class Blocking(WeightsSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm", prefix="towline-compare-")
        self.path = f"{channel.exchange(self.folder.name)[0]}/policy.safetensors"
        self.tensors = {name: torch.from_numpy(array) for name, array in self.state.items()}

    def step(self) -> None:
        if self.rank == 0:
            save_file(self.tensors, self.path)
        self.channel.exchange()
        if self.rank == 1:
            for name, tensor in load_file(self.path).items():
                self.tensors[name].copy_(tensor)

    def close(self) -> dict[str, Any]:
        self.folder.cleanup()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
