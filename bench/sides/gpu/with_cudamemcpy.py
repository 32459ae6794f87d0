"""No library: rank 0 has both buffers, and has the driver copy one to the other."""

from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from sides.common import Channel, main
from sides.gpu import GpuSide
from sides.job import Job
from towline._bench.cuda import call, driver, on


def pinned_address(buffer: Any) -> c_void_p:
    if not isinstance(buffer, np.ndarray):
        return c_void_p(buffer.address)
    call("cuMemHostRegister_v2", c_void_p(buffer.ctypes.data), c_size_t(buffer.nbytes), 0)
    return c_void_p(buffer.ctypes.data)


class Blocking(GpuSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        if self.rank == 0:
            self.source, self.target = self.make(is_source=True), self.make(is_source=False)
            self.addresses = pinned_address(self.target), pinned_address(self.source)
            self.stream = c_void_p()
            call("cuStreamCreateWithPriority", byref(self.stream), 1, 0)

    def transfer(self, count: int) -> None:
        if self.rank == 1:
            return
        copy, wait = driver().cuMemcpyAsync, driver().cuStreamSynchronize
        arguments = *self.addresses, c_size_t(self.job.size), self.stream
        with on(0):
            for _ in range(count):
                if copy(*arguments) or wait(self.stream):
                    raise RuntimeError("the copy failed")

    def close(self) -> dict[str, Any]:
        return {}


if __name__ == "__main__":
    main(Blocking, None)
