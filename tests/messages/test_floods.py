"""Credits: a receiver that does not receive holds a bounded amount, and only its flooders wait."""

import pytest

import towline
from harness import EAGER, LARGE, KiB, MiB, eventually, every_path, outcome, pattern, resident, same
from harness.checks import short_timeout

LIMIT = 2 * MiB


def flood(side, size, count):
    data = pattern(size)
    side.sends = [side.peer.send(data, tag=number) for number in range(count)]
    return outcome(side.peer.flush(timeout=0.3))


def drain(peer, size, count):
    data = pattern(size)
    for number in range(count):
        message = peer.recv().wait()
        assert message.tag == number
        assert same(message.data, data)


@pytest.fixture
def small(link, new_node):
    return new_node(unexpected_limit=LIMIT)


@pytest.mark.parametrize(("size", "count"), [(0, 50_000), (KiB, 20_000), (EAGER, 2000)])
@pytest.mark.tls
def test_flood_is_held_back_and_then_arrives_whole(connected, small, size, count):
    peer, other = connected(to=small)
    before = resident()
    assert other.run(flood, size, count) is towline.Timeout
    eventually(lambda: small.stats()["unexpected_bytes"] > LIMIT // 2)
    assert resident() - before < LIMIT + 8 * MiB
    assert small.stats()["unexpected_bytes"] <= LIMIT
    assert 0 < small.stats()["unexpected_messages"] < count
    assert other.run(lambda side: side.peer.stats()["queued_sends"]) > 0
    drain(peer, size, count)
    assert other.run(lambda side: {outcome(op) for op in side.sends}) == {None}
    assert small.stats()["unexpected_bytes"] == 0


def test_flood_of_large_messages_is_held_back_too(connected, small):
    peer, other = connected(to=small)
    assert other.run(flood, LARGE, 50_000) is towline.Timeout
    assert eventually(lambda: peer.stats()["unexpected_messages"]) < 50_000
    drain(peer, LARGE, 10)


def test_later_sends_wait_behind_a_flood_whatever_their_tag(connected, small):
    peer, other = connected(to=small)
    other.run(flood, KiB, 4000)
    other.run(lambda side: side.sends.append(side.peer.send(b"late", tag=10**6)))
    assert outcome(peer.recv(tag=10**6, timeout=0.1)) is towline.Timeout
    drain(peer, KiB, 4000)
    assert bytes(peer.recv().wait().data) == b"late"


def test_flooders_share_one_limit_and_starve_nobody(connected, small):
    flooders = [connected(to=small) for _ in range(4)]
    for _, other in flooders:
        other.start(flood, 4 * KiB, 1000)
    assert [other.hear() for _, other in flooders] == [towline.Timeout] * 4
    assert small.stats()["unexpected_bytes"] <= LIMIT
    peer, other = connected(to=small)
    for size in (8, EAGER, LARGE):
        other.start(
            lambda side, size: [side.peer.send(pattern(size), tag=n).wait() for n in range(20)],
            size,
        )
        drain(peer, size, 20)
        other.hear()
    for peer, _ in flooders:
        drain(peer, 4 * KiB, 1000)


@pytest.mark.tls
def test_flood_stops_neither_heartbeats_nor_the_other_direction(connected, new_node):
    short = {"peer_timeout": short_timeout()}
    peer, other = connected(to=new_node(unexpected_limit=LIMIT, **short), **short)
    other.run(flood, KiB, 4000)
    assert outcome(peer.closed(timeout=1.4 * short_timeout())) is towline.Timeout
    op = peer.send(pattern(LARGE))
    other.run(lambda side: drain(side.peer, LARGE, 1))
    assert op.wait() is None


def test_send_that_waits_for_room_can_be_cancelled(connected, small):
    peer, other = connected(to=small)
    other.run(flood, KiB, 4000)
    assert (
        other.run(lambda side: (side.sends[-1].cancel(), outcome(side.sends[-1]))[1])
        is towline.Cancelled
    )
    other.start(lambda side: side.peer.send(b"end").wait())
    drain(peer, KiB, 3999)
    assert bytes(peer.recv().wait().data) == b"end"
    other.hear()


@pytest.mark.tls
def test_close_delivers_exactly_the_sends_that_found_room(connected, small):
    peer, other = connected(to=small)
    other.run(flood, KiB, 4000)
    outcomes = other.run(
        lambda side: (side.peer.close().wait(), [outcome(op) for op in side.sends])[1]
    )
    sent = outcomes.count(None)
    assert outcomes == [None] * sent + [towline.Closed] * (4000 - sent)
    drain(peer, KiB, sent)
    assert outcome(peer.recv()) is towline.PeerClosed


def test_room_comes_back_when_a_flooder_is_dropped(connected, small):
    for _ in range(3):
        peer, other = connected(to=small)
        other.run(flood, KiB, 4000)
        eventually(lambda: small.stats()["unexpected_bytes"] > LIMIT // 2)
        other.kill()
        outcome(peer.close(abort=True))
        eventually(lambda: small.stats()["unexpected_bytes"] == 0)


def test_peers_that_have_gone_idle_leave_room_for_another(link, new_node):
    node, sender, data = new_node(unexpected_limit=16 * MiB), new_node(), pattern(EAGER)
    address = node.listen().address
    for _ in range(24):
        theirs, ours = sender.connect(address).wait(), node.accept().wait()
        receives = [ours.recv() for _ in range(100)]
        towline.gather([theirs.send(data) for _ in receives] + receives).wait()
    assert node.stats()["unexpected_bytes"] == 0
    theirs = sender.connect(address).wait()
    sends = [theirs.send(data) for _ in range(2 * MiB // EAGER)]
    sends += [theirs.send(b"wanted first", tag=1)]
    assert outcome(node.recv(tag=1, timeout=30)) is None
    towline.gather(sends).wait()


@every_path
def test_large_message_does_not_wait_for_a_stream_of_small_ones_to_end(connected):
    count = 16_000

    def post(side):
        into = bytearray(EAGER)
        side.ops = [side.peer.recv(into, tag=0) for _ in range(count)] + [side.peer.recv(tag=1)]
        side.first = towline.first(side.ops[-2:])

    def large_one_ended_first(side):
        towline.gather(side.ops).wait()
        return side.first.wait() is side.ops[-1]

    def overtakes():
        other.run(post)
        other.freeze()
        sends = [peer.send(data) for _ in range(100)]
        sends += [peer.send(pattern(LARGE), tag=1)]
        sends += [peer.send(data) for _ in range(count - 100)]
        other.thaw()
        towline.gather(sends).wait()
        return other.run(large_one_ended_first)

    (peer, other), data = connected(), pattern(EAGER)
    # The stream passes a thread that stalls in its copy. A link that starves it always loses.
    assert any(overtakes() for _ in range(8))
