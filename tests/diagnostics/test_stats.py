"""What a node and a peer say of themselves."""

import time

import pytest

import towline
from harness import LARGE, GiB, MiB, eventually, outcome, pattern, shrunk


def picked(stats, *names):
    return [stats[name] for name in names]


def test_traffic_is_counted_per_peer_and_per_node(connected, node):
    def echo(side):
        for _ in range(2):
            side.peer.send(memoryview(side.peer.recv().wait().data)[1:]).wait()

    names = "messages_sent", "bytes_sent", "messages_received", "bytes_received"
    for _ in range(2):
        peer, other = connected()
        assert picked(peer.stats(), *names) == [0, 0, 0, 0]
        other.start(echo)
        for size in (100, LARGE):
            peer.send(pattern(size)).wait()
            peer.recv().wait()
        other.hear()
        assert picked(peer.stats(), *names) == [2, LARGE + 100, 2, LARGE + 98]
    peer.close().wait()
    assert picked(node.stats(), *names) == [4, 2 * (LARGE + 100), 4, 2 * (LARGE + 98)]


def test_queue_depths_rise_and_fall(pair, node):
    ours, theirs = pair
    posted = ours.recv(tag=9)
    for _ in range(3):
        theirs.send(bytes(1000), tag=1)
    theirs.flush().wait()
    for stats in (ours.stats(), node.stats()):
        assert picked(stats, "unexpected_messages", "posted_receives") == [3, 1]
        assert 3000 <= stats["unexpected_bytes"] < 6000
    for _ in range(3):
        ours.recv().wait()
    posted.cancel()
    outcome(posted)
    for stats in (ours.stats(), node.stats()):
        assert (
            picked(stats, "unexpected_messages", "unexpected_bytes", "posted_receives") == [0] * 3
        )


def test_peers_are_counted_until_accepted_and_until_gone(node, remote):
    remote(node.listen().address)
    assert picked(node.stats(), "peers", "unaccepted_peers") == [1, 1]
    peer = node.accept().wait()
    assert picked(node.stats(), "peers", "unaccepted_peers") == [1, 0]
    peer.close().wait()
    eventually(lambda: picked(node.stats(), "peers", "handshakes", "peers_lost") == [0, 0, 0])


def test_stuck_program_can_be_asked_what_it_waits_for(pair, node):
    peer, start = pair[0], time.monotonic()
    ops = [peer.recv(bytearray(64), tag=7), peer.send(pattern(LARGE), tag=8), node.accept()]
    outcome(peer.closed(timeout=0.1))
    stats = node.stats()
    receive, send, accept = stats["pending"]
    assert stats["pending_ops"] == 3
    assert picked(receive, "kind", "tag", "size") == ["recv", 7, 64]
    assert picked(send, "kind", "tag", "size") == ["send", 8, LARGE]
    assert accept["kind"] == "accept"
    assert peer.remote_address in str(receive["peer"])
    assert not accept["peer"]
    assert 0.05 < send["age"] <= receive["age"] < time.monotonic() - start + 0.5
    for op in ops:
        op.cancel()
        outcome(op)
    assert node.stats()["pending"] == []


@pytest.mark.alone
def test_estimate_grows_with_size_and_is_of_the_right_order(connected):
    peer, other = connected()
    estimates = [peer.estimate(size) for size in (0, MiB, GiB)]
    assert 0 < estimates[0] < estimates[1] < estimates[2]
    assert estimates[0] < 0.001
    assert peer.stats()["messages_sent"] == 0
    data, times = pattern(shrunk(32 * MiB)), []
    other.start(
        lambda side: [side.peer.recv(b).wait().size for b in [bytearray(shrunk(32 * MiB))] * 4]
    )
    for _ in range(4):
        start = time.monotonic()
        peer.send(data).wait()
        times.append(time.monotonic() - start)
    assert 1 / 30 < peer.estimate(shrunk(32 * MiB)) / min(times) < 30
    other.hear()


@pytest.mark.parametrize("size", [100, LARGE])
def test_calls_are_counted_at_both_ends(node, new_node, size):
    caller = new_node()
    peer = caller.connect(node.listen().address).wait()
    node.serve("cut", lambda message: bytes(message.data)[1:])
    peer.call("cut", bytes(size)).wait()
    names = "call_bytes_received", "call_bytes_sent"
    assert picked(caller.stats(), *names) == [size - 1, size]
    eventually(lambda: picked(node.stats(), *names) == [size, size - 1])


@pytest.mark.parametrize("size", [100, LARGE])
def test_region_bytes_are_either_served_or_one_sided(node, new_node, size):
    reader = new_node()
    peer = reader.connect(node.listen().address).wait()
    with node.expose("kv", bytearray(size), writable=True):
        region = peer.region("kv").wait()
        region.write(bytes(size)).wait()
        region.read(bytearray(size)).wait()
    served = node.stats()["region_bytes_served"]
    assert served + reader.stats()["one_sided_bytes"] == 2 * size


def test_collectives_are_counted_on_their_node(new_node):
    with towline.Group(towline.open_store("memory://"), 0, 1, node=(node := new_node())) as group:
        group.allreduce(pattern(800)).wait()
    assert node.stats()["collective_bytes"] == 800
