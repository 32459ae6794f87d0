"""towline, with `await` and with `wait()`."""

import asyncio
import contextlib
import ctypes
import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import towline
from sides.common import ADDRESS, Channel, main
from sides.job import IDLE_SECONDS, SILENCE, Job
from sides.messages import MessageSide
from sides.routes import check_transports

NEW_PEERS = 100


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # Or new peers would fit into memory that was freed earlier.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@cache
def open_node(channel: Channel) -> tuple[towline.Node, str, towline.Peer]:
    """Gives this rank's node, rank 1's address and the peer. The jobs of a sweep share them."""
    node = towline.Node()
    address = channel.exchange(node.listen(f"{ADDRESS}:0").address if channel.rank else None)[1]
    return node, address, (node.accept() if channel.rank else node.connect(address)).wait()


class Towline(MessageSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.node, self.address, self.peer = open_node(channel)
        if job.allocated:
            self.outs = [np.frombuffer(self.node.allocate(job.size), np.uint8) for _ in self.outs]
            for out in self.outs:
                out[:] = 0
        before = resident_bytes()
        idle = [self.use(self.new_peer()) for _ in range(job.idle_peers)]
        self.growth = max(channel.exchange(resident_bytes() - before))
        self.others = [self.post_other(i, idle) for i in range(job.other_receives)]

    def new_peer(self) -> towline.Peer:
        return (self.node.accept() if self.rank else self.node.connect(self.address)).wait()

    def use(self, peer: towline.Peer) -> towline.Peer:
        """Passes 1 MiB of small messages each way, so that all of the peer's memory is resident."""
        out, into = np.ones(16384, np.uint8), np.empty(16384, np.uint8)
        for _ in range(64):
            towline.gather([peer.recv(into), peer.send(out)]).wait()
        return peer

    def post_other(self, index: int, idle: list[towline.Peer]) -> towline.Op[towline.Message]:
        source = (self.peer, self.node, idle[index % len(idle)])[index % 3]
        return source.recv(np.empty(8, np.uint8), tag=1 + index)

    def close(self) -> dict[str, Any]:
        copied = sum(self.channel.exchange(self.node.stats()["single_copy_bytes"]))
        if copied and os.environ.get("TOWLINE_SINGLE_COPY") == "off":
            sys.exit("towline copied across processes although that was switched off")
        check_transports(self.peer)
        if any(op.done() for op in self.others):
            sys.exit("a receive that should have stayed posted has ended")
        for op in self.others:
            op.cancel()
        self.channel.exchange()
        self.node.close().wait()
        return {"peer_bytes": self.growth / self.job.idle_peers} if self.job.idle_peers else {}


class Blocking(Towline):
    def measure(self, seconds: float) -> dict[str, Any]:
        if self.job.work != "connect":
            return super().measure(seconds)
        self.peers = [self.peer]
        self.timed(1)
        self.fill()
        before = resident_bytes()
        elapsed = self.timed(NEW_PEERS)
        growth = sum(self.channel.exchange(resident_bytes() - before))
        self.check()
        return {"seconds": elapsed / NEW_PEERS, "peer_bytes": growth / NEW_PEERS}

    def connect(self, count: int) -> None:
        for _ in range(count):
            self.peer = self.new_peer()
            self.peers.append(self.peer)
            self.pingpong(1)

    def pingpong(self, count: int) -> None:
        send, recv, out, into = self.peer.send, self.peer.recv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                send(out).wait()
                recv(into, tag=0).wait()
        else:
            for _ in range(count):
                recv(into, tag=0).wait()
                send(out).wait()

    def wake(self, count: int) -> list[float]:
        send, recv, out, into = self.peer.send, self.peer.recv, self.outs[0], self.intos[0]
        times = []
        for _ in range(count):
            if self.rank == 0:
                time.sleep(SILENCE)
                times.append(time.monotonic())
                send(out).wait()
            else:
                recv(into, tag=0).wait()
                times.append(time.monotonic())
        return times


class Awaiting(Towline):
    async def pingpong(self, count: int) -> None:
        send, recv, out, into = self.peer.send, self.peer.recv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out)
                await recv(into, tag=0)
        else:
            for _ in range(count):
                await recv(into, tag=0)
                await send(out)

    async def stream(self, count: int) -> None:
        send, recv, out, into = self.peer.send, self.peer.recv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out)
            await recv(self.ack, tag=0)
        else:
            for _ in range(count):
                await recv(into, tag=0)
            await send(self.ack)

    async def window(self, count: int) -> None:
        send, recv, outs, intos = self.peer.send, self.peer.recv, self.outs, self.intos
        if self.rank == 0:
            for _ in range(count):
                await towline.gather([send(out) for out in outs])
                await recv(self.ack, tag=0)
        else:
            for _ in range(count):
                await towline.gather([recv(into, tag=0) for into in intos])
                await send(self.ack)

    async def wake(self, count: int) -> list[float]:
        send, recv, out, into = self.peer.send, self.peer.recv, self.outs[0], self.intos[0]
        times = []
        for _ in range(count):
            if self.rank == 0:
                await asyncio.sleep(SILENCE)
                times.append(time.monotonic())
                await send(out)
            else:
                await recv(into, tag=0)
                times.append(time.monotonic())
        return times

    async def idle(self, count: int) -> None:
        with contextlib.suppress(towline.Timeout):
            await self.node.recv(timeout=count * IDLE_SECONDS)
            sys.exit("an idle peer sent a message")


if __name__ == "__main__":
    main(Blocking, Awaiting)
