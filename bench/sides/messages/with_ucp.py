"""UCX-Py: rank 0 is its client, and rank 1 its server. It runs towline's layer too."""

import asyncio
from typing import Any

import ucp
from ucp._libs import ucx_api
from ucp._libs.arr import Array
from ucp._libs.utils_test import blocking_flush, blocking_recv, blocking_send

from sides.common import Channel, main
from sides.job import Job
from sides.messages import MessageSide


class Awaiting(MessageSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.ep = self.runner.run(self.connect())

    async def connect(self) -> Any:
        if self.rank == 0:
            return await ucp.create_endpoint("127.0.0.1", self.channel.exchange()[1])
        accepted: asyncio.Queue[Any] = asyncio.Queue()
        self.listener = ucp.create_listener(accepted.put)
        self.channel.exchange(self.listener.port)
        return await accepted.get()

    async def pingpong(self, count: int) -> None:
        send, recv, out, into = self.ep.send, self.ep.recv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out)
                await recv(into)
        else:
            for _ in range(count):
                await recv(into)
                await send(out)

    async def window(self, count: int) -> None:
        send, recv, outs, intos = self.ep.send, self.ep.recv, self.outs, self.intos
        if self.rank == 0:
            for _ in range(count):
                await asyncio.gather(*map(send, outs))
                await recv(self.ack)
        else:
            for _ in range(count):
                await asyncio.gather(*map(recv, intos))
                await send(self.ack)

    async def stream(self, count: int) -> None:
        send, recv, out, into = self.ep.send, self.ep.recv, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                await send(out)
            await recv(self.ack)
        else:
            for _ in range(count):
                await recv(into)
            await send(self.ack)

    def close(self) -> dict[str, Any]:
        self.ep.abort()
        return {}


class Polling(MessageSide):
    """The low-level interface, whose program calls progress() until a callback has run."""

    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.worker = ucx_api.UCXWorker(ucx_api.UCXContext())
        addresses = channel.exchange(bytes(self.worker.get_address()).hex())
        address = ucx_api.UCXAddress.from_buffer(bytes.fromhex(addresses[1 - self.rank]))
        self.ep = ucx_api.UCXEndpoint.create_from_worker_address(self.worker, address, False)
        blocking_flush(self.ep)
        unused = Array(bytearray(1))
        for tag in range(1, job.other_receives + 1):
            ucx_api.tag_recv_nb(self.worker, unused, 1, tag, lambda *_: None)

    def posted(self, count: int) -> None:
        worker, ep, out, into = self.worker, self.ep, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                blocking_send(worker, ep, out)
                blocking_recv(worker, ep, into)
        else:
            for _ in range(count):
                blocking_recv(worker, ep, into)
                blocking_send(worker, ep, out)

    def close(self) -> dict[str, Any]:
        self.worker.close()
        return {}


if __name__ == "__main__":
    main(Polling, Awaiting)
