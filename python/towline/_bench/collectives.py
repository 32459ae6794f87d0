"""Scenarios in a group of two, where the driver is rank 0."""

from time import perf_counter

import numpy as np

import towline
from towline._bench.payload import Bytes, Inbox, random_bytes
from towline._bench.trial import Trial


class Collective(Trial):
    """The group meets at a store that the responder serves."""

    calls_a_step = 1

    def prepare(self) -> int:
        self.rank = int(not self.driver)
        self.make_arrays()
        self.outs, self.intos = self.each(self.out), self.each(self.inbox.array)
        return 0 if self.driver else self.serve_store()

    def meet(self, port: int) -> None:
        node = self.meet_at_store(port)
        self.group = self.enter_context(towline.Group(self.store, self.rank, 2, node=node))

    def make_arrays(self) -> None:
        raise NotImplementedError

    def step(self, out: Bytes, into: Bytes) -> None:
        raise NotImplementedError

    def drive(self) -> list[float]:
        samples = []
        for out, into in zip(self.outs, self.intos, strict=True):
            start = perf_counter()
            self.step(out, into)
            samples.append((perf_counter() - start) / self.calls_a_step)
        return samples

    def answer(self) -> None:
        self.drive()


class Allreduce(Collective):
    def make_arrays(self) -> None:
        self.out = random_bytes(self.rank, self.count, self.size)
        self.inbox = Inbox(self.out + random_bytes(1 - self.rank, self.count, self.size), step=2)

    def step(self, out: Bytes, into: Bytes) -> None:
        self.group.allreduce(out, into).wait()


class Broadcast(Collective):
    """The ranks take turns as the root, which could otherwise run ahead."""

    calls_a_step = 2

    def make_arrays(self) -> None:
        self.out = random_bytes(self.rank, self.count, self.size)
        self.inbox = Inbox(random_bytes(1 - self.rank, self.count, self.size))

    def step(self, out: Bytes, into: Bytes) -> None:
        for root in (0, 1):
            self.group.broadcast(out if root == self.rank else into, root=root).wait()


class AllToAll(Collective):
    def make_arrays(self) -> None:
        def share(sender: int, receiver: int) -> Bytes:
            return random_bytes(2 * sender + receiver, self.count, self.size)

        self.out = np.hstack([share(self.rank, other) for other in (0, 1)])
        self.inbox = Inbox(np.hstack([share(other, self.rank) for other in (0, 1)]))

    def step(self, out: Bytes, into: Bytes) -> None:
        self.group.all_to_all(out, into).wait()
