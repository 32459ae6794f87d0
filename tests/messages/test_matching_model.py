"""Random sends, receives, probes and cancels, against a model that is two lists."""

import dataclasses
import random

import numpy as np
import pytest

import towline
from harness import EAGER, MEDIUM, KiB, outcome, pattern, same

TAGS = [0, 1, 2, 3, 1 << 63, (1 << 63) + 1]
EXACT = 2**64 - 1
MASKS = [EXACT, EXACT, EXACT, 0, 1, 2, 1 << 63]
SIZES = [8, 100, EAGER, EAGER + 1, MEDIUM + 1, 200 * KiB]


@dataclasses.dataclass(eq=False)
class Sent:
    number: int
    peer: towline.Peer
    tag: int
    size: int


@dataclasses.dataclass(eq=False)
class Receive:
    source: towline.Peer | towline.Node
    tag: int
    mask: int
    op: towline.Op = None
    capacity: float = float("inf")

    def matches(self, sent):
        anyone = isinstance(self.source, towline.Node)
        return (anyone or self.source is sent.peer) and not (self.tag ^ sent.tag) & self.mask


def send(side, number, tag, size):
    vars(side).setdefault("sends", {})[number] = side.peer.send(pattern(size, number), tag=tag)
    side.peer.flush().wait()


def withdraw(side, number):
    side.sends[number].cancel()
    error = outcome(side.sends.pop(number))
    side.peer.flush().wait()
    return error


class Model:
    """No queued message ever matches a posted receive. Both lists run from oldest to newest."""

    def __init__(self, node, processes, seed):
        self.node, self.processes, self.rng = node, processes, random.Random(seed)
        self.queued, self.posted, self.count = [], [], 0

    def send(self):
        self.count += 1
        peer = self.rng.choice(list(self.processes))
        sent = Sent(self.count, peer, self.rng.choice(TAGS), self.rng.choice(SIZES))
        self.processes[peer].run(send, sent.number, sent.tag, sent.size)
        self.queued.append(sent)
        for receive in [receive for receive in self.posted if receive.matches(sent)]:
            if sent in self.queued:
                self.posted.remove(receive)
                self.settle(receive)

    def receive(self):
        receive, into = self.any_receive(), None
        if self.rng.random() < 0.5:
            receive.capacity = self.rng.choice(SIZES)
            into = np.empty(receive.capacity, np.uint8)
        receive.op = receive.source.recv(into, tag=receive.tag, mask=receive.mask)
        if self.candidates(receive):
            self.settle(receive)
        else:
            self.posted.append(receive)

    def probe(self):
        receive = self.any_receive()
        found = receive.source.probe(tag=receive.tag, mask=receive.mask)
        expected = [(sent.peer, sent.tag, sent.size) for sent in self.candidates(receive)]
        assert (found.peer, found.tag, found.size) in expected if expected else found is None

    def cancel_receive(self):
        if self.posted:
            op = self.posted.pop(self.rng.randrange(len(self.posted))).op
            op.cancel()
            assert outcome(op) is towline.Cancelled

    def cancel_send(self):
        if large := [sent for sent in self.queued if sent.size > MEDIUM]:
            self.queued.remove(sent := self.rng.choice(large))
            assert self.processes[sent.peer].run(withdraw, sent.number) is towline.Cancelled

    def any_receive(self):
        source = self.rng.choice([self.node, *self.processes])
        return Receive(source, self.rng.choice(TAGS), self.rng.choice(MASKS))

    def candidates(self, receive):
        """The oldest match of each peer: no order is promised between peers."""
        return list({s.peer: s for s in reversed(self.queued) if receive.matches(s)}.values())

    def settle(self, receive):
        candidates = self.candidates(receive)
        try:
            message = receive.op.wait()
        except towline.Truncated as error:
            assert error.size > receive.capacity
            assert error.size in [sent.size for sent in candidates]
            return
        [sent] = [sent for sent in candidates if sent.peer is message.peer]
        assert (message.tag, message.size) == (sent.tag, sent.size)
        assert same(memoryview(message.data)[: sent.size], pattern(sent.size, sent.number))
        self.queued.remove(sent)

    def check(self):
        assert not any(receive.op.done() for receive in self.posted)
        stats = self.node.stats()
        assert stats["unexpected_messages"] == len(self.queued)
        assert stats["posted_receives"] == len(self.posted)


@pytest.mark.parametrize("seed", range(6))
def test_matching_follows_the_model(node, connected, seed):
    model = Model(node, dict(connected() for _ in range(2)), seed)
    steps = [model.send, model.receive, model.probe, model.cancel_receive, model.cancel_send]
    for turn in range(600):
        # Sends and receives take turns to lead, so that each queue grows deep and empties.
        weights = [6, 2, 2, 1, 1] if turn // 60 % 2 else [2, 6, 2, 1, 1]
        model.rng.choices(steps, weights)[0]()
        model.check()
    while model.queued:
        model.settle(Receive(node, 0, 0, node.recv()))
    for process in model.processes.values():
        assert process.run(lambda side: {outcome(op) for op in side.sends.values()}) == {None}
