"""towline, with `wait()`."""

from typing import Any

import numpy as np

import towline
from sides.common import Channel, main
from sides.gpu import GpuSide
from sides.job import Job


class Blocking(GpuSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.node = towline.Node()
        if self.rank == 1:
            self.source = self.make(is_source=True)
            self.node.expose("pool", self.source)
        else:
            self.target = self.make(is_source=False)
        address = channel.exchange(self.node.listen().address if self.rank else None)[1]
        self.peer = (self.node.accept() if self.rank else self.node.connect(address)).wait()
        if self.rank == 0:
            self.remote = self.peer.region("pool").wait()
        self.rows = np.column_stack([*self.places, np.ones_like(self.places[0])]) * job.size

    def transfer(self, count: int) -> None:
        for _ in range(count):
            (self.peer.send(self.source) if self.rank else self.peer.recv(self.target)).wait()

    def blocks(self, count: int) -> None:
        for _ in range(count if self.rank == 0 else 0):
            self.remote.read(self.target, blocks=self.rows).wait()

    def close(self) -> dict[str, Any]:
        self.node.close().wait()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
