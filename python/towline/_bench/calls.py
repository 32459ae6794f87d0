"""Scenarios in which the reply is the request, so that one check covers both ways."""

import asyncio
from time import perf_counter
from typing import Any

import numpy as np

import towline
from towline import actors
from towline._bench.cuda import Memory
from towline._bench.payload import Bytes, Corrupt, Inbox, random_bytes
from towline._bench.trial import ACK, Trial
from towline._cli import CommandError
from towline.actors._connection import node_for
from towline.actors._ref import connection_of

ECHO = "echo"

NEEDS_TRUST = "actors run code, so they need the same TOWLINE_TOKEN on both sides"


def keep(reply: Any, into: Bytes) -> None:
    if len(reply) != len(into):
        raise Corrupt(f"a reply has {len(reply)} bytes, and its request had {len(into)}")
    into[:] = reply.fetch() if isinstance(reply, Memory) else np.frombuffer(reply, np.uint8)


class Echoed(Trial):
    def make_arrays(self) -> None:
        if self.driver:
            self.out = random_bytes(0, self.count, self.size)
            self.inbox = Inbox(self.out.copy())


class Call(Echoed):
    def prepare(self) -> int:
        self.make_arrays()
        if not self.driver:
            self.link.node.serve(ECHO, lambda message: message.data)
            self.callback(self.link.node.serve, ECHO, None)
        return 0

    def drive(self) -> list[float]:
        samples = []
        for out, into in zip(self.each(self.out), self.inbox.array, strict=True):
            start = perf_counter()
            reply = self.peer.call(ECHO, out).wait()
            samples.append(perf_counter() - start)
            keep(reply, into)
        return samples


class Echo(actors.Actor):
    def echo(self, array: Bytes | Memory) -> Bytes | Memory:
        return array


class ActorCall(Echoed):
    """The responder starts a pool, in which the driver spawns the actor."""

    def prepare(self) -> int:
        if not self.peer.trusted:
            raise CommandError(NEEDS_TRUST)
        self.make_arrays()
        self.runner = self.enter_context(asyncio.Runner())
        return 0 if self.driver else self.runner.run(self.start_pool())

    async def start_pool(self) -> int:
        pool = await actors.start_pool(f"{self.link.here}:0", processes=0, token=self.link.token)
        self.callback(lambda: self.runner.run(pool.close()))
        await pool.add_process({f"TOWLINE_{k.upper()}": v for k, v in self.link.settings().items()})
        return int(pool.address.rpartition(":")[2])

    def meet(self, port: int) -> None:
        self.runner.run(self.spawn(port) if self.driver else self.await_spawn())

    def moving_node(self) -> towline.Node:
        return node_for(connection_of(self.ref).token)

    async def spawn(self, port: int) -> None:
        pool = await actors.connect(f"{self.link.there}:{port}", token=self.link.token)
        self.ref = await pool.spawn(Echo)
        await self.peer.send(b"", tag=ACK)

    async def await_spawn(self) -> None:
        """The pool answers only while this loop runs."""
        await self.peer.recv(tag=ACK)

    def drive(self) -> list[float]:
        return self.runner.run(self.call_all())

    async def call_all(self) -> list[float]:
        samples = []
        for out, into in zip(self.each(self.out), self.inbox.array, strict=True):
            start = perf_counter()
            reply = await self.ref.echo(out)
            samples.append(perf_counter() - start)
            keep(reply, into)
        return samples
