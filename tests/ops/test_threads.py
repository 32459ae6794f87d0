"""Threads that share a node, and waiters that fall asleep."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import towline
from harness import EAGER, LARGE, every_path, outcome, pattern, same, within

# So rare a heartbeat never wakes a waiter whose message failed to.
QUIET = 3600


def in_threads(function, count=8):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


@every_path
def test_eight_threads_share_one_peer(connected):
    def echo(peer, tag):
        for _ in range(200):
            peer.send(peer.recv(tag=tag, timeout=60).wait().data, tag=tag, timeout=60).wait()

    def ask(tag):
        rng = random.Random(tag)
        for number in range(200):
            data = pattern(rng.choice([8, 8, 1000, EAGER + 1, LARGE]), tag << 16 | number)
            peer.send(data, tag=tag, timeout=60).wait()
            assert same(peer.recv(tag=tag, timeout=60).wait().data, data)

    peer, other = connected()
    other.start(lambda side: in_threads(lambda tag: echo(side.peer, tag)))
    in_threads(ask)
    other.hear()


def test_eight_threads_share_one_stream_and_each_message_goes_to_one(connected, node):
    def take(_):
        return [node.recv(timeout=60).wait().tag for _ in range(2000)]

    _, other = connected()
    other.start(lambda side: {side.peer.send(b"x", tag=tag).wait() for tag in range(16_000)})
    shares = in_threads(take)
    assert all(share == sorted(share) for share in shares)
    assert sorted(tag for share in shares for tag in share) == list(range(16_000))
    other.hear()


def test_threads_connect_and_close_side_by_side(node):
    def visit(_):
        for _ in range(15):
            peer = node.connect(address, timeout=60).wait()
            peer.send(b"x").wait()
            peer.close().wait()
            assert node.accept(timeout=60).wait().recv(timeout=60).wait().size == 1

    address = node.listen().address
    in_threads(visit)


def test_closing_a_node_wakes_every_waiter(pair, node):
    ops = [pair[0].recv() for _ in range(7)]

    def wait_or_close(number):
        if number < len(ops):
            return outcome(ops[number])
        outcome(node.accept(timeout=0.05))
        return outcome(node.close())

    assert in_threads(wait_or_close) == [towline.Closed] * 7 + [None]


@pytest.mark.parametrize(("longest", "count"), [(200e-6, 4000), (4e-3, 300)], ids=["spin", "nap"])
@pytest.mark.tls
def test_message_that_arrives_as_its_waiter_falls_asleep_wakes_it(
    connected, new_node, longest, count
):
    def rally(peer, seed):
        rng = random.Random(seed)
        for _ in range(count):
            with within(20):
                peer.recv(timeout=30).wait()
            until = time.perf_counter() + rng.uniform(0, longest)
            while time.perf_counter() < until:
                pass
            peer.send(b"x").wait()

    peer, other = connected(to=new_node(peer_timeout=QUIET), peer_timeout=QUIET)
    peer.send(b"x").wait()
    other.start(lambda side: rally(side.peer, 1))
    rally(peer, 2)
    other.hear()
