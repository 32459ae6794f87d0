"""Memory, descriptors and CPU time, over many peers and at the system's limits."""

import contextlib
import errno
import os
import resource
import time

import pytest

import towline
from harness import (
    LARGE,
    MiB,
    descriptors,
    eventually,
    only,
    outcome,
    pattern,
    resident,
    same,
    within,
)

SOAK = "TOWLINE_SOAK" in os.environ


def serve_visits(side):
    """Answers one message from each peer, up to an empty one."""
    size = 1
    while size:
        peer = side.node.accept().wait()
        size = peer.recv().wait().size
        peer.send(b"bye").wait()
        outcome(peer.close())


def visit(node, target, message=b"hello"):
    peer = node.connect(target).wait()
    peer.send(message).wait()
    assert bytes(peer.recv().wait().data) == b"bye"
    peer.close().wait()


def usage(side):
    eventually(lambda: side.node.stats()["peers"] == side.node.stats()["handshakes"] == 0)
    return descriptors(), resident()


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    hoard = []
    try:
        while True:
            hoard.append(os.dup(2))
    except OSError as error:
        assert error.errno == errno.EMFILE
    for _ in range(count):
        os.close(hoard.pop())
    try:
        yield
    finally:
        for descriptor in hoard:
            os.close(descriptor)


# Beside busy processes, each round trip can cost a time slice. Over TCP, the time is capped.
@pytest.mark.parametrize(
    "link", [pytest.param("shm", marks=pytest.mark.alone), "tcp"], indirect=True
)
@pytest.mark.timeout(600 if SOAK else 180)
def test_ten_thousand_connections_leave_memory_and_descriptors_flat(remote, link):
    def visits(side, count, seconds):
        end = time.monotonic() + seconds
        for number in range(count):
            visit(side.node, targets[number % 8 == 0])
            if time.monotonic() > end:
                break
        visit(side.node, targets[0], b"")

    server, client = remote(), remote()
    targets = server.run(lambda side: (side.node.listen().address, side.node.address))[::-1]
    readings = []
    for count in (300, 10_000):
        server.start(serve_visits)
        client.run(visits, count, 20 if link == "tcp" and not SOAK else 600)
        server.hear()
        readings.append([server.run(usage), client.run(usage)])
    for (opened, memory), (opened_after, memory_after) in zip(*readings, strict=True):
        assert opened_after <= opened + 4  # The last connection's may still be closing.
        assert memory_after < memory + 1.5 * MiB


@pytest.mark.tls
def test_nodes_that_come_and_go_leave_no_descriptor_or_thread(spawn, link):
    def counts():
        return descriptors(), len(os.listdir("/proc/self/task"))

    def churn(parent):
        readings = []
        for _ in range(20):
            with towline.Node() as node:
                node.connect(node.listen().address).wait().send(b"x").wait()
            del node
            readings.append(counts())
        opened, threads = map(max, zip(*readings[:3], strict=True))
        eventually(lambda: counts()[0] <= opened and counts()[1] <= threads)

    spawn(churn).join()


@pytest.mark.tls
def test_two_hundred_peers_at_once(remote, link):
    def raise_limit(side):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def crowd(side):
        peers = towline.gather([side.node.connect(address) for _ in range(50)]).wait()
        sends = [peer.send(pattern(100 + n * 1000, n)) for n, peer in enumerate(peers)]
        for n, peer in enumerate(peers):
            assert same(peer.recv().wait().data, pattern(100 + n * 1000, n))
        towline.gather(sends).wait()

    def echo(side):
        messages = [side.node.recv().wait() for _ in range(200)]
        towline.gather([message.peer.send(message.data) for message in messages]).wait()
        return len(side.node.peers)

    server, clients = remote(), [remote() for _ in range(4)]
    server.run(raise_limit)
    address = server.run(lambda side: side.node.listen().address)
    for client in clients:
        client.start(crowd)
    assert server.run(echo) == 200
    for client in clients:
        client.hear()


@pytest.mark.parametrize("short", ["client", "server"])
@pytest.mark.tls
def test_running_out_of_descriptors_names_the_cure_and_passes(remote, link, short):
    def connect(side):
        op = side.node.connect(address)
        if outcome(op):
            return str(op.exception())
        op.result().close().wait()
        return None

    def connect_with(side, count):
        with descriptors_left(count):
            return connect(side)

    def serve_with(side, count):
        with descriptors_left(count):
            side.parent.tell()
            side.parent.hear()

    server, client = remote(), remote()
    address = server.run(lambda side: side.node.listen().address)
    assert client.run(connect) is None
    errors = []
    for count in range(12):
        server.run(usage), client.run(usage)
        if short == "client":
            errors.append(client.run(connect_with, count))
        else:
            server.run(serve_with, count)
            errors.append(client.run(connect))
            server.tell()
            server.hear()
    assert errors[0] is not None
    assert [error for error in errors if error and "ulimit -n" not in error] == []
    assert client.run(connect) is None


def test_node_and_listener_without_descriptors_name_the_cure(spawn):
    def starve(parent):
        with towline.Node() as node:
            for call in (towline.Node, node.listen):
                with descriptors_left(0), pytest.raises(towline.LimitExceeded, match="ulimit -n"):
                    call()
            return node.connect(node.listen().address).wait().alive

    assert spawn(starve).join()


@pytest.mark.tls
def test_idle_node_uses_no_cpu(node, remote):
    def idle(side):
        peers = [side.peer] + [side.node.connect(address).wait() for _ in range(9)]
        for peer in peers:
            peer.send(b"x").wait()
        side.peer.send(pattern(LARGE))
        side.node.flush().wait()
        start = time.process_time()
        time.sleep(0.7)
        outcome(side.node.recv(timeout=0.7))
        return (time.process_time() - start) / 1.4

    address = node.listen().address
    assert remote(address).run(idle) < 0.005


@pytest.mark.tls
def test_sender_that_waits_for_a_frozen_receiver_uses_no_cpu(remote, link):
    def push(side):
        for _ in range(500):
            side.peer.send(bytes(30_000))
        outcome(side.peer.flush(timeout=0.2))
        start = time.process_time()
        outcome(side.peer.flush(timeout=0.5))
        return (time.process_time() - start) / 0.5

    receiver = remote()
    sender = remote(receiver.run(lambda side: side.node.listen().address))
    receiver.freeze()
    assert sender.run(push) < 0.02


@only("shm")
@pytest.mark.timeout(400)
def test_departed_peers_whose_messages_wait_lock_nobody_out_and_none_is_lost(node, remote):
    def fill(side):
        for number in range(4096):
            peer = side.node.connect(address).wait()
            peer.send(b"", tag=number).wait()
            peer.close().wait()

    address, other = node.address, remote()
    other.run(fill)
    assert node.connect(address).wait().alive
    tags = [node.accept().wait().recv().wait().tag for _ in range(4096)]
    assert tags == list(range(4096))
    assert node.accept().wait().alive


@only("shm")
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("patient")
def test_live_peer_past_the_unaccepted_limit_is_refused(node, remote):
    def fill(side):
        for _ in range(4096):
            side.node.connect(address).wait()

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 5000:
        pytest.skip("needs a limit of 5,000 descriptors")
    address = node.address
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        other = remote(fresh=True)
        other.run(fill)
        with within(10), pytest.raises(towline.LimitExceeded, match="accept"):
            node.connect(address).wait()
        node.accept().wait()
        assert node.connect(address).wait().alive
    finally:
        node.close(abort=True).wait()
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_longest_token_works_and_a_longer_one_is_refused(link, new_node):
    address = new_node(token="t" * 1024).listen().address
    assert new_node(token="t" * 1024).connect(address).wait().alive
    assert outcome(new_node(token="t" * 1023 + "u").connect(address)) is towline.AuthError
    with pytest.raises(ValueError, match="1024"):
        new_node(token="t" * 1025)


def test_unexpected_limit_has_a_minimum(new_node):
    with pytest.raises(ValueError, match="unexpected_limit"):
        new_node(unexpected_limit=64 * 1024 - 1)


def test_buffer_may_have_a_million_pieces_and_no_more(pair):
    a, b = pair
    send = a.send([b"x"] * 2**20)
    assert bytes(b.recv().wait().data) == b"x" * 2**20
    send.wait()
    with pytest.raises(ValueError, match=str(2**20)):
        a.send([b"x"] * (2**20 + 1))
