"""Starway: rank 0 is its client, and rank 1 its server. It runs towline's layer too."""

import asyncio
import functools
from typing import Any

import starway

from sides.common import Channel, main
from sides.job import Job
from sides.messages import MessageSide

EXACT_TAG = 2**64 - 1


class Awaiting(MessageSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.end = starway.Server() if self.rank else starway.Client()
        address = channel.exchange(self.end.listen_address().hex() if self.rank else None)[1]
        self.runner.run(self.connect(bytes.fromhex(address)))

    async def connect(self, address: bytes) -> None:
        if self.rank == 0:
            await self.end.aconnect_address(address)
            self.send = self.end.asend
            await self.send(self.ack, 0)
        else:
            await self.end.arecv(self.ack, 0, EXACT_TAG)
            self.send = functools.partial(self.end.asend, self.end.list_clients().pop())

    async def pingpong(self, count: int) -> None:
        send, recv, out, into = self.send, self.end.arecv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out, 0)
                await recv(into, 0, EXACT_TAG)
        else:
            for _ in range(count):
                await recv(into, 0, EXACT_TAG)
                await send(out, 0)

    async def window(self, count: int) -> None:
        send, recv, outs, intos = self.send, self.end.arecv, self.outs, self.intos
        if self.rank == 0:
            for _ in range(count):
                await asyncio.gather(*[send(out, 0) for out in outs])
                await recv(self.ack, 0, EXACT_TAG)
        else:
            for _ in range(count):
                await asyncio.gather(*[recv(into, 0, EXACT_TAG) for into in intos])
                await send(self.ack, 0)

    async def stream(self, count: int) -> None:
        send, recv, out, into = self.send, self.end.arecv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out, 0)
            await recv(self.ack, 0, EXACT_TAG)
        else:
            for _ in range(count):
                await recv(into, 0, EXACT_TAG)
            await send(self.ack, 0)

    def close(self) -> dict[str, Any]:
        loop = self.runner.get_loop()
        loop.run_until_complete(self.end.aclose(loop))
        return {}


if __name__ == "__main__":
    main(None, Awaiting)
