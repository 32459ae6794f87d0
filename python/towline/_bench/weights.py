"""The responder publishes a state, and the driver pulls it."""

from time import perf_counter
from typing import Any

import towline
from towline import weights
from towline._bench.payload import Inbox, random_bytes
from towline._bench.trial import ACK, Trial

TENSORS = 64


class Sync(Trial):
    def prepare(self) -> int:
        """Each message of a batch is one version."""
        self.count, self.version = min(self.count, 8), 0
        self.out = random_bytes(0, self.count, self.size)
        if self.driver:
            self.inbox, self.out = Inbox(self.out), self.out[:0]
        self.states = list(map(self.cut, self.each(self.inbox.array if self.driver else self.out)))
        return 0 if self.driver else self.serve_store()

    def cut(self, message: Any) -> dict[str, Any]:
        ends = [self.size * number // TENSORS for number in range(TENSORS + 1)]
        return {f"layer {n}": message[ends[n] : ends[n + 1]] for n in range(TENSORS)}

    def meet(self, port: int) -> None:
        directory = self.meet_at_store(port).join(self.store)
        if self.driver:
            self.subscriber = self.enter_context(weights.Subscriber(directory, "bench"))
        else:
            self.publisher = self.enter_context(weights.Publisher(directory, "bench"))
            self.publisher.publish(self.states[0], version=0).wait()  # It allocates one copy.

    def drive(self) -> list[float]:
        samples = []
        for state in self.states:
            start = perf_counter()
            self.peer.send(b"", tag=ACK).wait()
            pull = self.subscriber.pull(state, after=self.version)
            if towline.first([pull, lost := self.peer.closed()]).wait() is lost:
                raise towline.PeerLost("the other side has gone")
            self.version = pull.wait()
            samples.append(perf_counter() - start)
            lost.cancel()
        return samples

    def answer(self) -> None:
        for state in self.states:
            self.peer.recv(tag=ACK).wait()
            self.version += 1
            self.publisher.publish(state, version=self.version).wait()
