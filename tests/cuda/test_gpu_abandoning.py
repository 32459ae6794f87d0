"""A transfer with GPU memory at either end can be abandoned while it moves."""

import pytest
from gpu_kit import fetch, holds, main_paths, place, zeros

import towline
from harness import LARGE, MiB, eventually, outcome, pattern

PIECE, PIECES = 16 * MiB, 10_000  # Together they outlast any pause of a test, in no more memory.

pytestmark = [
    main_paths,
    pytest.mark.stand_in,
    pytest.mark.parametrize("frozen", [False, True], ids=["running", "frozen"]),
    pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("gpu", "host"), ("host", "gpu")]),
]


def has_begun(buffer):
    return fetch(buffer[:8]).any()


def abandon(op, other, frozen):
    if frozen:
        other.freeze()
    op.cancel()
    assert outcome(op) is towline.Cancelled


def test_abandoned_send_is_never_received(connected, here, there, frozen):
    def receive(side):
        side.into = place(there, zeros(PIECE))
        side.received = side.peer.recv([side.into] * PIECES)

    def got_the_next(side):
        size = side.received.wait().size
        return holds(side.into[:size], pattern(LARGE, 1))

    peer, other = connected()
    other.run(receive)
    sent = peer.send([place(here, pattern(PIECE))] * PIECES)
    other.run(lambda side: eventually(lambda: has_begun(side.into), 60))
    abandon(sent, other, frozen)
    other.thaw()
    peer.send(place(here, pattern(LARGE, 1))).wait()
    assert other.run(got_the_next)


def test_abandoned_receive_leaves_its_message_and_its_buffer(connected, here, there, frozen):
    def send(side):
        side.sent = [
            side.peer.send([place(there, pattern(PIECE))] * PIECES),
            side.peer.send(place(there, pattern(LARGE, 1))),
        ]

    peer, other = connected()
    into, again = place(here, zeros(PIECE)), place(here, zeros(LARGE))
    other.run(send)
    received = peer.recv([into] * PIECES)
    eventually(lambda: has_begun(into), 60)
    abandon(received, other, frozen)
    into.store(zeros(PIECE)) if here == "gpu" else into.fill(0)
    other.thaw()
    assert outcome(peer.recv(again, discard=True)) is towline.Truncated
    peer.recv(again).wait()
    other.run(lambda side: len(towline.gather(side.sent).wait()))
    assert holds(again, pattern(LARGE, 1)) and not fetch(into).any()
