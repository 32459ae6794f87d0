"""Peers that die, fall silent, or only look as if they had."""

import ctypes
import time

import numpy as np
import pytest

import towline
from harness import (
    LARGE,
    MiB,
    eventually,
    every_path,
    outcome,
    pattern,
    same,
    shrunk,
    within,
)
from harness.checks import short_timeout

pytestmark = pytest.mark.usefixtures("patient")

HOLDS = {
    "recv": lambda peer: peer.recv(),
    "send": lambda peer: peer.send(pattern(LARGE)),
    "flush": lambda peer: (peer.send(b"x"), peer.flush())[1],
    "close": lambda peer: (peer.send(b"x"), peer.close())[1],
}


def echo(side, count):
    for _ in range(count):
        side.peer.send(side.peer.recv().wait().data).wait()


@pytest.mark.parametrize("held", HOLDS)
@pytest.mark.tls
def test_killed_peer_ends_what_is_held_on_it_at_once(connected, held):
    peer, other = connected()
    other.freeze()
    op = HOLDS[held](peer)
    assert not op.done()
    with within(10):
        other.kill()
        assert outcome(op) is towline.PeerLost


def test_killed_peer_is_gone_for_every_purpose(connected, node):
    peer, other = connected()
    gone, pending = peer.closed(), peer.recv()
    name = peer.remote_address
    other.kill()
    assert gone.wait() is None
    with pytest.raises(towline.PeerLost, match=name) as error:
        pending.wait()
    assert isinstance(error.value, ConnectionError)
    assert not peer.alive
    assert not node.peers
    assert node.stats()["peers_lost"] == 1
    for op in (peer.send(b"x"), peer.send(pattern(LARGE)), peer.recv(), peer.flush()):
        assert outcome(op) is towline.PeerLost


@pytest.mark.tls
def test_killed_peer_leaves_its_small_messages_and_takes_its_large_ones(connected, node):
    def send(side):
        side.peer.send(pattern(LARGE), tag=1)
        side.peer.send(b"one", tag=1)
        side.peer.send(b"two", tag=1)
        side.peer.flush().wait()

    peer, other = connected()
    other.run(send)
    other.kill()
    peer.closed().wait()
    assert bytes(peer.recv().wait().data) == b"one"
    assert bytes(node.recv().wait().data) == b"two"
    assert outcome(peer.recv()) is towline.PeerLost


@pytest.mark.parametrize("source", ["peer", "node"])
def test_receive_that_a_killed_peer_leaves_empty_takes_nothing_out_of_order(
    connected, node, source
):
    def send(side):
        for tag, size in enumerate([LARGE, 8, 8]):
            side.peer.send(pattern(size), tag=tag)
        side.peer.flush().wait()

    peer, other = connected()
    other.run(send)
    other.freeze()
    source = peer if source == "peer" else node
    first, second = source.recv(), source.recv()
    assert second.wait().tag == 1
    other.kill()
    assert outcome(first) is towline.PeerLost
    assert source.recv().wait().tag == 2


@every_path
@pytest.mark.parametrize("size", [8, 8000, 4 * MiB])
@pytest.mark.tls
def test_peer_killed_in_mid_stream_costs_the_others_nothing(connected, node, size):
    def stream(side):
        data = pattern(size)
        while True:
            side.peer.send(data).wait()

    bystander, bystander_process = connected()
    waiting = node.recv(tag=99)
    for victims in range(3):
        peer, other = connected()
        bystander_process.start(echo, 1)
        other.start(stream)
        receives = [peer.recv() for _ in range(8 if size > MiB else shrunk(2000))]
        receives[victims].wait()
        ours = bystander.send(pattern(LARGE, victims))
        other.kill()
        with within(10):
            peer.closed().wait()
        data = pattern(size)
        for op in receives:
            assert outcome(op) is towline.PeerLost or same(op.result().data, data)
        assert same(bystander.recv().wait().data, pattern(LARGE, victims))
        ours.wait()
        bystander_process.hear()
    assert not waiting.done()


@every_path
@pytest.mark.alone
@pytest.mark.tls
def test_receiver_killed_in_mid_stream_ends_the_sends(connected):
    peer, other = connected()
    data = pattern(8 * MiB)
    other.start(lambda side: [side.peer.recv(data).wait() for _ in range(10**6)])
    sends = [peer.send(data) for _ in range(2000)]
    sends[1].wait()
    with within(10):
        other.kill()
        outcomes = {outcome(op) for op in sends}
    assert outcomes == {None, towline.PeerLost}


@pytest.mark.parametrize("held", ["recv", "send", "flush"])
@pytest.mark.tls
def test_frozen_peer_is_lost_after_peer_timeout(impatient, held):
    def hold(node, peer, other):
        other.freeze()
        return other, HOLDS[held](peer)

    with within(30, at_least=0.25):
        other, op = impatient(hold)
        with pytest.raises(towline.PeerLost, match="peer_timeout"):
            op.wait()
    other.thaw()
    assert (
        other.run(lambda side: outcome(side.node.accept().wait().recv(tag=9))) is towline.PeerLost
    )


@pytest.mark.tls
def test_peer_frozen_for_less_than_peer_timeout_goes_on(connected, new_node):
    peer, other = connected(to=new_node(peer_timeout=8), peer_timeout=8)
    other.start(echo, 1)
    other.freeze()
    peer.send(pattern(LARGE))
    assert outcome(peer.closed(timeout=2)) is towline.Timeout
    other.thaw()
    assert same(peer.recv().wait().data, pattern(LARGE))
    other.hear()


def test_peer_that_holds_its_gil_for_long_is_not_lost(connected, new_node):
    # Only our timeout is short: the peer has to learn how often we need to hear from it.
    peer, other = connected(to=new_node(peer_timeout=short_timeout()))
    seconds = 1.4 * short_timeout()
    with within(60, at_least=seconds):
        other.run(lambda side: ctypes.PyDLL(None).usleep(int(seconds * 1e6)))
    other.start(echo, 1)
    peer.send(b"still here").wait()
    assert bytes(peer.recv().wait().data) == b"still here"
    other.hear()


@every_path
@pytest.mark.alone
@pytest.mark.tls
def test_peer_that_is_busy_with_bulk_data_is_not_lost(connected, new_node):
    def stream(side):
        data, end = np.ones(128 * MiB, np.uint8), time.monotonic() + 1
        while time.monotonic() < end:
            side.peer.send(data).wait()
        side.peer.send(b"").wait()

    peer, other = connected(to=new_node(peer_timeout=0.4), peer_timeout=0.4)
    other.start(stream)
    into = np.zeros(128 * MiB, np.uint8)
    while peer.recv(into).wait().size:
        pass
    assert peer.alive
    other.hear()


@pytest.mark.tls
def test_link_that_drops_every_packet_loses_the_peer_on_both_hosts(network, remote):
    def hold(side):
        ops = [hold(side.peer) for name, hold in HOLDS.items() if name != "close"]
        eventually(lambda: all(op.done() for op in ops), 30)
        return [outcome(op) for op in ops]

    def hold_receive_and_close(side):
        with within(30):
            return outcome(side.peer.recv(tag=9)), outcome(side.node.close())

    a, b = network.two_hosts()
    server = remote(host=a, peer_timeout=short_timeout())
    address = server.run(lambda side: side.node.listen("10.7.0.1:0").address)
    client = remote(address, host=b, peer_timeout=short_timeout())
    server.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
    a.drop_packets()
    b.drop_packets()
    client.start(hold)
    assert server.run(hold_receive_and_close) == (towline.PeerLost, None)
    assert client.hear() == [towline.PeerLost] * 3


def test_receive_from_any_that_matched_a_dead_peer_never_swaps_another_peers_messages(
    connected, node
):
    def offer(side):
        side.op = side.peer.send(pattern(LARGE))
        side.peer.flush().wait()

    (_, doomed), (_, other) = connected(), connected()
    doomed.run(offer)
    doomed.freeze()
    first, second = node.recv(), node.recv()
    other.run(lambda side: [side.peer.send(b"", tag=tag).wait() for tag in (1, 2)])
    assert second.wait().tag == 1
    doomed.kill()
    assert outcome(first) is towline.PeerLost
    assert node.recv().wait().tag == 2


def test_receive_from_any_whose_message_is_taken_back_never_swaps_another_peers(network, remote):
    def offer(side):
        side.op = side.peer.send(pattern(LARGE))
        side.peer.flush().wait()

    def overtake(side, address):
        side.first, second = side.node.recv(), side.node.recv()
        side.other = towline.Node().connect(address).wait()
        for tag in (1, 2):
            side.other.send(b"", tag=tag).wait()
        return second.wait().tag

    def receive_again(side):
        with pytest.raises(towline.Cancelled, match="receive again"):
            side.first.wait()
        return side.node.recv().wait().tag

    a, b = network.two_hosts()
    receiver = remote(host=a)
    address = receiver.run(lambda side: side.node.listen("10.7.0.1:0").address)
    sender = remote(address, host=b)
    sender.run(offer)
    b.drop_packets()  # So the sender takes its offer back unaware of the claim.
    assert receiver.run(overtake, address) == 1
    assert sender.run(lambda side: (side.op.cancel(), outcome(side.op))[1]) is towline.Cancelled
    assert receiver.run(receive_again) == 2
