"""pyzmq, with PAIR sockets over ipc://, its fastest way on one host, or over tcp://."""

import asyncio
import time
from typing import Any

import zmq
import zmq.asyncio

from sides.common import ADDRESS, LOOPBACK, Channel, main
from sides.job import SILENCE, Job
from sides.messages import MessageSide


class Pyzmq(MessageSide):
    def __init__(self, job: Job, channel: Channel) -> None:
        super().__init__(job, channel)
        self.context = zmq.Context()
        self.sockets = [self.connect(index) for index in range(1 + job.idle_peers)]
        self.socket = self.sockets[0] if job.blocking else zmq.asyncio.Socket(self.sockets[0])

    def connect(self, index: int) -> zmq.SyncSocket:
        socket = self.context.socket(zmq.PAIR)
        if self.rank == 1:
            local = f"ipc://{self.channel.directory}/socket-{index}"
            socket.bind(local if ADDRESS == LOOPBACK else f"tcp://{ADDRESS}:*")
        url = self.channel.exchange(socket.getsockopt_string(zmq.LAST_ENDPOINT))[1]
        if self.rank == 0:
            socket.connect(url)
        socket.send(b"")
        socket.recv()
        return socket

    def close(self) -> dict[str, Any]:
        self.context.destroy(linger=0)
        return {}


class Blocking(Pyzmq):
    def pingpong(self, count: int) -> None:
        send, recv, out, into = self.socket.send, self.socket.recv_into, self.outs[0], self.intos[0]
        if self.rank == 0:
            for _ in range(count):
                send(out)
                recv(into)
        else:
            for _ in range(count):
                recv(into)
                send(out)

    def window(self, count: int) -> None:
        send, recv, outs, intos = self.socket.send, self.socket.recv_into, self.outs, self.intos
        if self.rank == 0:
            for _ in range(count):
                for out in outs:
                    send(out)
                recv(self.ack)
        else:
            for _ in range(count):
                for into in intos:
                    recv(into)
                send(self.ack)

    def wake(self, count: int) -> list[float]:
        send, recv, out, into = self.socket.send, self.socket.recv_into, self.outs[0], self.intos[0]
        times = []
        for _ in range(count):
            if self.rank == 0:
                time.sleep(SILENCE)
                times.append(time.monotonic())
                send(out)
            else:
                recv(into)
                times.append(time.monotonic())
        return times


class Awaiting(Pyzmq):
    async def wake(self, count: int) -> list[float]:
        send, recv, out, into = self.socket.send, self.socket.recv_into, self.outs[0], self.intos[0]
        times = []
        for _ in range(count):
            if self.rank == 0:
                await asyncio.sleep(SILENCE)
                times.append(time.monotonic())
                await send(out)
            else:
                await recv(into)
                times.append(time.monotonic())
        return times


if __name__ == "__main__":
    main(Blocking, Awaiting)
