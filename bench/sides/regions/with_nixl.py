"""NIXL on UCX, with its progress thread, prepared descriptor lists and a prepared request."""

import os
import sys
from typing import Any

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

from sides.common import Channel, main
from sides.job import Job
from sides.regions import RegionSide


class Blocking(RegionSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        # The progress thread spins, so it would only take half of the polling rank's core.
        config = nixl_agent_config(enable_prog_thread=self.rank == 1, backends=[])
        self.agent = agent = nixl_agent(str(self.rank), config)
        agent.create_backend("UCX", {"ucx_error_handling_mode": os.environ["BENCH_NIXL_ERRORS"]})
        agent.register_memory([(self.pool.ctypes.data, self.pool_size, 0, "")], "DRAM")
        cards = channel.exchange([agent.get_agent_metadata().hex(), self.pool.ctypes.data])
        other = agent.add_remote_agent(bytes.fromhex(cards[1 - self.rank][0]))
        if self.rank == 0:
            self.lists = mine, theirs = (
                self.prepare("", cards[0][1]),
                self.prepare(other, cards[1][1]),
            )
            here, there = (places.astype(np.int32) for places in self.places)
            verb = "WRITE" if self.writes else "READ"
            self.request = agent.make_prepped_xfer(verb, mine, here, theirs, there)

    def prepare(self, owner: str, base: int) -> Any:
        slots = [(base + slot * self.job.size, self.job.size, 0) for slot in range(self.slots)]
        return self.agent.prep_xfer_dlist(owner, slots, "DRAM")

    def transfer(self, count: int) -> None:
        post, poll, request = self.agent.transfer, self.agent.check_xfer_state, self.request
        for _ in range(count):
            state = post(request)
            while state == "PROC":
                state = poll(request)
            if state != "DONE":
                sys.exit("NIXL's transfer failed")

    def close(self) -> dict[str, Any]:
        if self.rank == 0:
            for handle in (self.request, *self.lists):
                handle.release()
        self.channel.exchange()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
    os._exit(0)  # The wheel's copy of libnl crashes in its destructor.
