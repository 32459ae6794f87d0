"""A process that is frozen in mid-transfer must do no harm when it wakes, however late.

A round counts only if its op was pending at the freeze, and each test runs until enough have.
"""

import random
import time

import numpy as np
import pytest

import towline
from harness import MiB, every_path, outcome, pattern, same, shrunk

pytestmark = every_path

SIZE = shrunk(24 * MiB)
PEER_TIMEOUT = 0.4
SCRIBBLE = 0x5C
each_ending = pytest.mark.parametrize(
    ("ending", "rounds"), [("abort", 25), ("cancel", 3), ("peer_timeout", 3)]
)
ERRORS = {
    "abort": (None, towline.Closed, towline.PeerLost),
    "cancel": (None, towline.Cancelled, towline.PeerLost),
    "peer_timeout": (None, towline.PeerLost),
}


def prepare(side):
    side.data, side.into = pattern(SIZE), np.zeros(SIZE, np.uint8)


def connect(side, address):
    op = side.node.connect(address)
    side.peer = None if outcome(op) is towline.ConnectError else op.result()
    return side.peer is not None


class Rounds:
    """Yields a new connection to `other` until `wanted` rounds have caught an op in flight.

    If `other` stalls, the node's short timeout may lose it at any step.
    """

    def __init__(self, new_node, remote, ending, wanted):
        self.node = new_node(peer_timeout=PEER_TIMEOUT)
        self.other = remote(peer_timeout=1000)
        self.other.run(prepare)
        self.ending, self.wanted, self.rng = ending, shrunk(wanted), random.Random(ending)
        self.window = 0.008

    def __iter__(self):
        address = self.node.listen().address
        while self.wanted:
            if self.other.run(connect, address):
                yield (peer := self.node.accept().wait())
                peer.close(abort=True).wait()
            else:
                outcome(self.node.accept(timeout=0))

    def freeze_and_end(self, peer, op):
        time.sleep(self.rng.uniform(0, self.window))
        caught = not op.done()
        self.other.freeze()
        self.wanted -= caught
        self.window *= 1.1 if caught else 0.7  # Settles near the length of a transfer.
        if self.ending == "abort":
            peer.close(abort=True).wait()
        elif self.ending == "cancel":
            op.cancel()
        error = outcome(op)
        assert error in ERRORS[self.ending]
        return error


@each_ending
@pytest.mark.tls
def test_frozen_sender_never_writes_after_the_receive_has_ended(
    link, new_node, remote, ending, rounds
):
    def send(side):
        op = side.peer.send(side.data)
        outcome(side.peer.flush())
        side.parent.tell()
        return outcome(op)

    rounds, data, into = Rounds(new_node, remote, ending, rounds), pattern(SIZE), pattern(SIZE)
    for peer in rounds:
        into[:] = 0
        rounds.other.run(send)
        error = rounds.freeze_and_end(peer, peer.recv(into))
        if error is None:
            assert same(into, data)
        into[:] = SCRIBBLE
        rounds.other.thaw()
        if error is towline.Cancelled and peer.alive:
            again = peer.recv()
            if outcome(again) is not towline.PeerLost or "peer_timeout" not in str(
                again.exception()
            ):
                assert same(again.result().data, data)
        rounds.other.hear()
        assert (into == SCRIBBLE).all()


@each_ending
@pytest.mark.tls
def test_frozen_receiver_never_succeeds_with_what_was_written_after_the_send(
    link, new_node, remote, ending, rounds
):
    def receive(side):
        side.into[:] = 0
        op = side.peer.recv(side.into)
        side.parent.tell()
        return outcome(op), same(side.into, side.data)

    rounds, original, data = Rounds(new_node, remote, ending, rounds), pattern(SIZE), pattern(SIZE)
    for peer in rounds:
        data[:] = original
        rounds.other.run(receive)
        sent = rounds.freeze_and_end(peer, peer.send(data))
        data[:] = SCRIBBLE
        rounds.other.thaw()
        outcome(peer.close())
        received, intact = rounds.other.hear()
        assert intact if received is None else issubclass(received, towline.PeerLost)
        assert not (sent is towline.Cancelled and received is None)
