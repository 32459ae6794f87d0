"""A program on NIXL's API, which runs on NIXL and on towline's layer."""

import importlib.util
import os
import sys
from typing import Any

import numpy as np

from sides.common import Channel, Side, main, network_bytes, pattern
from sides.job import Job

# The environment of the other libraries has NIXL's build, and not the package that chooses one.
nixl = importlib.import_module("nixl" if importlib.util.find_spec("nixl") else "nixl_cu12")

CHOICES = 64  # Of indices, which are drawn beforehand and taken in turn.


class Blocking(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.slots = 2 * job.blocks
        self.pool = np.full((self.slots, job.size), 0, np.uint8)
        layers = np.split(self.pool, job.registrations)
        spins = self.rank == 1 or "BENCH_NIXL_DEFAULTS" in os.environ
        config = nixl.nixl_agent_config(enable_prog_thread=spins, backends=[])
        self.agent = agent = nixl.nixl_agent(str(self.rank), config)
        agent.create_backend("UCX", {"ucx_error_handling_mode": os.environ["BENCH_NIXL_ERRORS"]})
        agent.register_memory([(one.ctypes.data, one.nbytes, 0, "") for one in layers], "DRAM")
        blocks = [block.ctypes.data for block in self.pool]
        cards = channel.exchange([agent.get_agent_metadata().hex(), blocks])
        other = agent.add_remote_agent(bytes.fromhex(cards[1 - self.rank][0]))
        if self.rank == 0:
            self.lists = [
                agent.prep_xfer_dlist(name, [(start, job.size, 0) for start in starts], "DRAM")
                for name, (_, starts) in zip(["", other], cards, strict=True)
            ]
        rng = np.random.default_rng(0)
        self.choices = [
            [rng.permutation(self.slots)[: job.blocks].astype(np.int32) for _ in (0, 1)]
            for _ in range(CHOICES)
        ]
        self.made = self.checked_from = self.network_bytes = 0

    def fetch(self, count: int) -> None:
        self.made += count
        if self.rank == 1:
            return
        agent, (mine, theirs) = self.agent, self.lists
        for turn in range(self.made - count, self.made):
            here, there = self.choices[turn % CHOICES]
            request = agent.make_prepped_xfer("READ", mine, here, theirs, there, b"fetched")
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                sys.exit("the transfer failed")
            agent.release_xfer_handle(request)

    def contents(self) -> Any:
        return pattern(self.slots * self.job.size).reshape(self.slots, -1)

    def fill(self) -> None:
        self.checked_from, self.network_bytes = self.made, network_bytes()
        if self.rank == 1:
            self.pool[:] = self.contents()

    def check(self) -> None:
        if self.rank == 1:
            while len(self.agent.update_notifs().get("0", [])) < self.made:
                pass
            return
        sources = np.full(self.slots, self.slots)  # Past the end, for a block that was not read.
        for turn in range(self.checked_from, self.made):
            here, there = self.choices[turn % CHOICES]
            sources[here] = there
        expected = np.pad(self.contents(), [(0, 1), (0, 0)])[sources]
        if not np.array_equal(self.pool, expected):
            sys.exit("rank 0 does not hold exactly the blocks that were read")
        moved = (self.made - self.checked_from) * self.job.blocks * self.job.size
        if os.environ.get("UCX_TLS") == "tcp" and network_bytes() - self.network_bytes < moved:
            sys.exit("the bytes did not go over TCP, which is what this row measures")

    def close(self) -> dict[str, Any]:
        self.channel.exchange()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
    os._exit(0)  # The wheel's copy of libnl crashes in its destructor.
