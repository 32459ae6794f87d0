"""Mooncake's transfer engine, with its batch calls."""

import sys
from typing import Any

import numpy as np
from mooncake.engine import TransferEngine

from sides.common import ADDRESS, Channel, main
from sides.job import Job
from sides.regions import RegionSide


def succeed(status: int) -> None:
    if status != 0:
        sys.exit(f"Mooncake gave the status {status}")


class Blocking(RegionSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.engine = TransferEngine()
        succeed(self.engine.initialize(ADDRESS, "P2PHANDSHAKE", "tcp", ""))
        succeed(self.engine.register_memory(self.pool.ctypes.data, self.pool_size))
        self.owner = channel.exchange(f"{ADDRESS}:{self.engine.get_rpc_port()}")[1]
        self.columns = (
            self.rows() + np.array([*channel.exchange(self.pool.ctypes.data), 0])
        ).T.tolist()

    def transfer(self, count: int) -> None:
        engine = self.engine
        move = engine.batch_transfer_sync_write if self.writes else engine.batch_transfer_sync_read
        for _ in range(count):
            succeed(move(self.owner, *self.columns))

    def close(self) -> dict[str, Any]:
        succeed(self.engine.unregister_memory(self.pool.ctypes.data))
        return {}


if __name__ == "__main__":
    main(Blocking, None)
