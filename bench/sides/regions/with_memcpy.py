"""No library: rank 0 has both pools, and copies the blocks in a C loop."""

import ctypes
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from sides.common import Channel, main, pattern
from sides.job import Job
from sides.regions import RegionSide


class Blocking(RegionSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        if self.rank == 0:
            source, library = Path(__file__).with_name("copy_blocks.c"), channel.directory / "c.so"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            self.copy = ctypes.CDLL(str(library)).copy_blocks
            self.copy.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2
            self.other_pool = np.full(self.pool_size, 0, np.uint8)
            self.blocks = self.rows()

    def transfer(self, count: int) -> None:
        arrays = (self.pool, self.other_pool, self.blocks)
        self.copy(*(array.ctypes.data for array in arrays), self.job.blocks, count)

    def fill(self) -> None:
        if self.rank == 0:
            self.other_pool[:] = pattern(self.pool_size)

    def close(self) -> dict[str, Any]:
        return {}


if __name__ == "__main__":
    main(Blocking, None)
