"""Scenarios that move scattered blocks, as of a KV cache. The responder's program takes no part."""

from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from towline._bench.payload import Inbox, random_bytes
from towline._bench.trial import KIB, Trial

BLOCK = 16 * KIB
REGION = "blocks"


def shuffled(count: int, seed: int) -> NDArray[np.intp]:
    return np.random.PCG64(seed).random_raw(count).argsort()


def scatter(size: int) -> NDArray[np.int64]:
    """Rows of (destination, source, length) that cover `size` bytes. An odd end stays in place."""
    whole, rest = divmod(size, BLOCK)
    rows = np.column_stack([shuffled(whole, 0), shuffled(whole, 1), np.ones(whole, int)]) * BLOCK
    return np.vstack([rows, [size - rest, size - rest, rest]]) if rest else rows


class Read(Trial):
    writes = False

    def prepare(self) -> int:
        sent, self.rows = random_bytes(0, self.count, self.size), scatter(self.size)
        if self.driver == self.writes:
            self.pool = self.out = sent
        else:
            expected = np.empty_like(sent)
            for destination, source, length in self.rows.tolist():
                expected[:, destination : destination + length] = sent[:, source : source + length]
            self.inbox = Inbox(expected)
            self.pool = self.inbox.array
        self.buffer = self.whole(self.pool)
        if not self.driver:
            self.enter_context(self.link.node.expose(REGION, self.buffer, writable=self.writes))
        return 0

    def meet(self, port: int) -> None:
        if self.driver:
            self.remote = self.peer.region(REGION).wait()

    def drive(self) -> list[float]:
        move = self.remote.write if self.writes else self.remote.read
        rows = self.rows[:, [1, 0, 2]].copy() if self.writes else self.rows
        samples = []
        for first in range(0, self.pool.size, self.size):
            blocks = rows + np.array([first, first, 0])
            start = perf_counter()
            move(self.buffer, blocks=blocks).wait()
            samples.append(perf_counter() - start)
        return samples


class Write(Read):
    writes = True
