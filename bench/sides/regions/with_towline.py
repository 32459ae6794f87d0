"""towline, with `await`."""

from typing import Any

import numpy as np

import towline
from sides.common import ADDRESS, Channel, main
from sides.job import Job
from sides.regions import RegionSide
from sides.routes import check_transports


class Awaiting(RegionSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.node = towline.Node()
        if self.rank == 1:
            if job.allocated:
                self.pool = np.frombuffer(self.node.allocate(self.pool_size), np.uint8)
                self.pool[:] = 0
            self.node.expose("pool", self.pool, writable=self.writes)
        listener = self.node.listen(f"{ADDRESS}:0") if self.rank else None
        address = channel.exchange(listener and listener.address)[1]
        self.peer = (self.node.accept() if self.rank else self.node.connect(address)).wait()
        if self.rank == 0:
            self.remote = self.peer.region("pool").wait()
        self.blocks = self.rows()

    async def transfer(self, count: int) -> None:
        move, pool = self.remote.write if self.writes else self.remote.read, self.pool
        if self.job.blocks == 1:
            start, offset, size = self.blocks[0].tolist()
            block = pool[start : start + size]
            for _ in range(count):
                await move(block, offset=offset)
        else:
            for _ in range(count):
                await move(pool, blocks=self.blocks)

    def close(self) -> dict[str, Any]:
        check_transports(self.peer)
        self.channel.exchange()
        self.node.close().wait()
        return {}


if __name__ == "__main__":
    main(None, Awaiting)
