"""Over TCP, a large message's first bytes leave before a receive has asked for them."""

import random

import numpy as np
import pytest

import towline
from harness import KiB, MiB, only, outcome, pattern, same
from harness.proxy import Proxy

FIRST_CHUNK = 60 * KiB
SIZE = 200 * KiB
COUNT = 18


@pytest.fixture
def watched(link, new_node):
    """A sender, its receiver, and a function that counts the bytes between them."""
    node = new_node()
    with Proxy(node.listen("127.0.0.1:0").port) as proxy:
        sender = new_node().connect(proxy.address).wait()
        receiver = node.accept().wait()
        yield sender, receiver, lambda: sum(each.passed for each in proxy.connections)
        sender.close().wait()


@only("tcp")
def test_first_chunk_is_not_sent_again_to_a_receive_that_was_waiting(watched):
    sender, receiver, passed = watched
    for number in range(COUNT):
        op = receiver.recv()
        sender.send(pattern(SIZE, number)).wait()
        assert same(op.wait().data, pattern(SIZE, number))
    assert passed() < COUNT * SIZE + FIRST_CHUNK


@only("tcp")
def test_receiver_that_is_always_late_is_seldom_sent_a_first_chunk(watched):
    sender, receiver, passed = watched
    for number in range(COUNT):
        op = sender.send(pattern(SIZE, number))
        sender.flush().wait()
        assert same(receiver.recv().wait().data, pattern(SIZE, number))
        op.wait()
    assert FIRST_CHUNK < passed() - COUNT * SIZE < 3 * FIRST_CHUNK


@pytest.mark.tls
@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)
def test_message_is_whole_whenever_its_receive_is_posted_or_cancelled(pair):
    sender, receiver = pair
    rng = random.Random(1)
    for number in range(200):
        size = rng.choice([2 * FIRST_CHUNK + 1, 128 * KiB + 1, SIZE, MiB])
        data, into = pattern(size, number), np.zeros(size, np.uint8)
        pieces = np.split(into, [rng.randrange(FIRST_CHUNK), rng.randrange(FIRST_CHUNK, size)])
        early = receiver.recv(pieces) if rng.random() < 0.9 else None
        send = sender.send(np.split(data, [rng.randrange(size)]))
        if early and rng.random() < 0.3:
            early.cancel()
        if not early or outcome(early) is towline.Cancelled:
            receiver.recv(pieces).wait()
        send.wait()
        assert same(into, data)
