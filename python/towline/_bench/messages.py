"""Scenarios of messages, which have an array each."""

from time import perf_counter

import towline
from towline._bench.payload import Bytes, Inbox, random_bytes
from towline._bench.trial import ACK, DATA, Trial

WINDOW = 64


def windows(messages: list[Bytes]) -> list[list[Bytes]]:
    return [messages[first : first + WINDOW] for first in range(0, len(messages), WINDOW)]


class Messages(Trial):
    both_ways = False

    def prepare(self) -> int:
        if self.driver or self.both_ways:
            self.out = random_bytes(int(self.driver), self.count, self.size)
        if not self.driver or self.both_ways:
            self.inbox = Inbox(random_bytes(int(not self.driver), self.count, self.size))
        self.outs, self.intos = self.each(self.out), self.each(self.inbox.array)
        return 0


class Pingpong(Messages):
    both_ways = True

    def drive(self) -> list[float]:
        peer, samples = self.peer, []
        for out, into in zip(self.outs, self.intos, strict=True):
            start = perf_counter()
            peer.send(out, tag=DATA).wait()
            peer.recv(into, tag=DATA).wait()
            samples.append((perf_counter() - start) / 2)
        return samples

    def answer(self) -> None:
        peer = self.peer
        for out, into in zip(self.outs, self.intos, strict=True):
            peer.recv(into, tag=DATA).wait()
            peer.send(out, tag=DATA).wait()


class Windows(Messages):
    def drive(self) -> list[float]:
        peer, samples = self.peer, []
        for window in windows(self.outs):
            start = perf_counter()
            towline.gather([peer.send(out, tag=DATA) for out in window]).wait()
            peer.recv(tag=ACK).wait()
            samples.append((perf_counter() - start) / len(window))
        return samples

    def answer(self) -> None:
        peer = self.peer
        for window in windows(self.intos):
            towline.gather([peer.recv(into, tag=DATA) for into in window]).wait()
            peer.send(b"", tag=ACK).wait()


class Arrays(Messages):
    def drive(self) -> list[float]:
        peer, samples = self.peer, []
        for out in self.outs:
            start = perf_counter()
            peer.send(out, tag=DATA).wait()
            peer.recv(tag=ACK).wait()  # A send may end while its bytes are still on their way.
            samples.append(perf_counter() - start)
        return samples

    def answer(self) -> None:
        for into in self.intos:
            self.peer.recv(into, tag=DATA).wait()
            self.peer.send(b"", tag=ACK).wait()


class Duplex(Messages):
    both_ways = True

    def drive(self) -> list[float]:
        peer, samples = self.peer, []
        for out, into in zip(self.outs, self.intos, strict=True):
            start = perf_counter()
            towline.gather([peer.recv(into, tag=DATA), peer.send(out, tag=DATA)]).wait()
            peer.recv(tag=ACK).wait()
            samples.append((perf_counter() - start) / 2)
        return samples

    def answer(self) -> None:
        peer = self.peer
        for out, into in zip(self.outs, self.intos, strict=True):
            towline.gather([peer.recv(into, tag=DATA), peer.send(out, tag=DATA)]).wait()
            peer.send(b"", tag=ACK).wait()
