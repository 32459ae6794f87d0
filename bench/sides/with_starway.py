"""Starway: rank 0 is its client, and rank 1 its server."""

from typing import Any

import starway

from sides.common import Channel, Side, main
from sides.job import Job

EXACT_TAG = 2**64 - 1


class Awaiting(Side):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.end = starway.Server() if self.rank else starway.Client()
        address = channel.exchange(self.end.listen_address().hex() if self.rank else None)[1]
        self.runner.run(self.connect(bytes.fromhex(address)))

    async def connect(self, address: bytes) -> None:
        if self.rank == 0:
            await self.end.aconnect_address(address)
            await self.end.asend(self.ack, 0)
        else:
            await self.end.arecv(self.ack, 0, EXACT_TAG)

    async def stream(self, count: int) -> None:
        send, recv, out, into = self.end.asend, self.end.arecv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out, 0)
            await recv(self.ack, 0, EXACT_TAG)
        else:
            for _ in range(count):
                await recv(into, 0, EXACT_TAG)
            await send(self.end.list_clients().pop(), self.ack, 0)

    def close(self) -> dict[str, Any]:
        loop = self.runner.get_loop()
        loop.run_until_complete(self.end.aclose(loop))
        return {}


if __name__ == "__main__":
    main(None, Awaiting)
