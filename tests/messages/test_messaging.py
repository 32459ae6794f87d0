"""Tags, masks, order, sizes that the receiver does not know, scattered buffers, probe and flush."""

import itertools
import random
import time

import numpy as np
import pytest

import towline
from harness import (
    EAGER,
    LARGE,
    TRANSPORTS,
    KiB,
    MiB,
    eventually,
    every_path,
    outcome,
    pattern,
    same,
    shrunk,
    small_and_large,
    within,
)


def post(side, messages):
    """Sends a pattern for each (tag, size), and returns once the receiver holds them all."""
    side.sends = [side.peer.send(pattern(size, tag), tag=tag) for tag, size in messages]
    side.peer.flush().wait()


def holds(message, tag, size):
    return (message.tag, message.size) == (tag, size) and same(message.data, pattern(size, tag))


def split(buffer, pieces, seed):
    """Separate arrays, some of them empty, that hold the bytes of `buffer`."""
    rng = random.Random(seed)
    cuts = sorted([0, *(rng.randint(0, len(buffer)) for _ in range(pieces - 1))])
    return [part.copy() for part in np.split(buffer, cuts)]


@small_and_large
def test_message_crosses_processes_both_ways(connected, link, size):
    peer, other = connected()
    other.start(lambda side: side.peer.send(side.peer.recv().wait().data, tag=5).wait())
    assert peer.send(pattern(size, 5)).wait() is None
    into = np.zeros(size, np.uint8)
    message = peer.recv(into).wait()
    assert holds(message, 5, size)
    assert message.data is into
    assert message.peer is peer
    assert peer.transports == TRANSPORTS[link]
    other.hear()


def test_default_tag_is_zero(pair):
    a, b = pair
    a.send(b"x").wait()
    assert b.recv().wait().tag == 0


@small_and_large
def test_queued_messages_are_picked_by_tag(connected, size):
    peer, other = connected()
    other.run(post, [(1, size), (2, size), (0, size), (3, size)])
    for tag in (0, 3, 1, 2):
        assert holds(peer.recv(tag=tag).wait(), tag, size)


@small_and_large
def test_posted_receives_are_picked_by_tag(connected, size):
    peer, other = connected()
    receives = {tag: peer.recv(tag=tag) for tag in (3, 9, 1, 2)}
    other.run(post, [(1, size), (2, size), (3, size)])
    assert all(holds(receives[tag].wait(), tag, size) for tag in (1, 2, 3))
    assert not receives[9].done()


def test_all_64_bits_of_a_tag_count(connected):
    peer, other = connected()
    tags = [0, 2**64 - 1, *(1 << bit for bit in range(64))]
    other.run(post, [(tag, 16) for tag in tags])
    assert all(holds(peer.recv(tag=tag).wait(), tag, 16) for tag in reversed(tags))


def test_mask_selects_the_bits_that_must_agree(connected):
    peer, other = connected()
    high = 1 << 63
    other.run(post, [(tag, 8) for tag in (0x1A, 0x2B, 0x2C, high | 0x1B, 0x77)])
    assert peer.recv(tag=0x2F, mask=0xF0).wait().tag == 0x2B
    assert peer.recv(tag=0x0B, mask=0x0F).wait().tag == high | 0x1B
    assert peer.probe(tag=high, mask=high) is None
    assert peer.recv(tag=0x77, mask=0).wait().tag == 0x1A


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_message_goes_to_the_oldest_receive_of_whatever_kind(pair, node, order):
    ours, theirs = pair
    kinds = [lambda: ours.recv(tag=7), lambda: ours.recv(tag=3, mask=3), lambda: node.recv(tag=7)]
    receives = [kinds[kind]() for kind in order]
    for size in range(3):
        theirs.send(bytes(size), tag=7).wait()
    assert [op.wait().size for op in receives] == [0, 1, 2]


@every_path
@pytest.mark.parametrize("first", ["sends", "receives"])
def test_small_and_large_messages_match_in_the_order_sent(connected, first):
    peer, other = connected()
    sizes = random.Random(1).choices([0, 8, 4 * KiB, EAGER, EAGER + 1, LARGE], k=120)
    messages = list(enumerate(sizes))
    if first == "sends":
        other.run(post, messages)
    receives = [peer.recv() for _ in messages]
    if first == "receives":
        other.run(post, messages)
    assert all(holds(op.wait(), *sent) for op, sent in zip(receives, messages, strict=True))


def test_thousands_of_receives_each_get_their_own_tag(connected):
    peer, other = connected()
    receives = [peer.recv(tag=tag << 20) for tag in range(shrunk(10_000))]
    other.run(post, [(tag << 20, 8) for tag in reversed(range(shrunk(10_000)))])
    assert all(holds(op.wait(), tag << 20, 8) for tag, op in enumerate(receives))


@small_and_large
def test_receive_without_a_buffer_gets_a_writable_one_of_its_own(connected, size):
    peer, other = connected()
    other.run(post, [(1, size), (1, size)])
    first, second = peer.recv().wait(), peer.recv().wait()
    np.frombuffer(first.data, np.uint8)[:] = 0
    assert bytes(first.data) == bytes(size)
    assert holds(second, 1, size)


@small_and_large
def test_short_message_leaves_the_rest_of_the_buffer_alone(connected, size):
    peer, other = connected()
    other.run(post, [(1, size)])
    into = np.full(2 * MiB, 0xEE, np.uint8)
    assert peer.recv(into).wait().size == size
    assert same(into[:size], pattern(size, 1))
    assert (into[size:] == 0xEE).all()


@small_and_large
@pytest.mark.parametrize("first", ["send", "receive"])
def test_truncated_message_stays_at_the_front_of_the_queue(connected, size, first):
    peer, other = connected()
    into = np.zeros(size - 1, np.uint8)
    op = peer.recv(into) if first == "receive" else None
    other.run(post, [(7, size), (8, 1)])
    with pytest.raises(towline.Truncated, match=f"{size}.*{size - 1}.*queued") as error:
        (op or peer.recv(into)).wait()
    assert error.value.size == size
    assert not into.any()
    assert holds(peer.recv().wait(), 7, size)
    assert holds(peer.recv().wait(), 8, 1)


@small_and_large
@pytest.mark.parametrize("first", ["send", "receive"])
def test_discarded_message_ends_its_send_and_spares_the_next_receive(pair, size, first):
    a, b = pair

    def receive():
        return [b.recv(np.zeros(size - 1, np.uint8), discard=True) for _ in range(2)]

    receives = receive() if first == "receive" else None
    sends = [a.send(pattern(size, 7), tag=7), a.send(pattern(1, 8), tag=8)]
    a.flush().wait()
    too_short, fitting = receives or receive()
    with pytest.raises(towline.Truncated, match="discarded") as error:
        too_short.wait()
    assert error.value.size == size
    assert fitting.wait().tag == 8
    towline.gather(sends).wait()
    assert b.probe() is None


def test_empty_buffer_is_not_the_same_as_none(pair):
    a, b = pair
    a.send(b"x").wait()
    assert outcome(b.recv(bytearray())) is towline.Truncated


@every_path
@small_and_large
@pytest.mark.parametrize(
    "pieces", [(1, 5), (5, 1), (3, 7), (1000, 900), (1500, 2), (2, 3000)], ids=str
)
def test_scattered_buffers_may_be_split_differently(connected, size, pieces):
    peer, other = connected()
    other.start(lambda side: side.peer.send(split(pattern(size), pieces[0], 1)).wait())
    into = split(np.zeros(size + 50, np.uint8), pieces[1], 2)
    assert peer.recv(into).wait().size == size
    assert same(np.concatenate(into), bytes(pattern(size)) + bytes(50))
    other.hear()


@every_path
def test_pieces_that_straddle_chunks_arrive_whole(connected):
    peer, other = connected()
    size = 24 * MiB + 3
    other.start(lambda side: side.peer.send(split(pattern(size), 40, 1)).wait())
    into = split(np.zeros(size, np.uint8), 33, 2)
    peer.recv(into).wait()
    assert same(np.concatenate(into), pattern(size))
    other.hear()


@small_and_large
def test_probe_describes_a_message_and_leaves_it(connected, node, size):
    peer, other = connected()
    assert peer.probe() is None
    assert node.probe() is None
    other.run(post, [(0x11, size), (0x22, 3)])
    for source in (peer, node):
        first = source.probe()
        assert (first.tag, first.size, first.peer, first.data) == (0x11, size, peer, None)
        assert source.probe(tag=0x22).size == 3
        assert source.probe(tag=0x02, mask=0x0F).tag == 0x22
        assert source.probe(tag=0x33) is None
    assert holds(peer.recv().wait(), 0x11, size)
    assert peer.probe().tag == 0x22


@pytest.mark.parametrize("flusher", ["peer", "node"])
def test_flush_waits_until_the_other_side_has_the_messages(connected, node, flusher):
    peer, other = connected()
    other.freeze()
    peer.send(b"small", tag=1)
    large = peer.send(pattern(LARGE), tag=2)
    flush = (peer if flusher == "peer" else node).flush
    assert outcome(flush(timeout=0.1)) is towline.Timeout
    other.thaw()
    assert flush().wait() is None
    other.freeze()
    assert not large.done()
    other.thaw()
    assert other.run(lambda side: [side.peer.probe(tag=tag).size for tag in (1, 2)]) == [5, LARGE]


def test_flush_with_nothing_to_do_ends(pair, new_node):
    assert pair[0].flush().wait() is None
    assert new_node().flush().wait() is None


def test_small_send_ends_without_a_receive_and_a_large_one_does_not(connected):
    peer, other = connected()
    data = pattern(EAGER)
    peer.send(data).wait()
    data[:] = 0
    large = peer.send(pattern(EAGER + 1))
    peer.flush().wait()
    assert not large.done()
    assert other.run(lambda side: same(side.peer.recv().wait().data, pattern(EAGER)))
    assert other.run(lambda side: same(side.peer.recv().wait().data, pattern(EAGER + 1)))
    large.wait()


@small_and_large
def test_node_receives_from_any_peer_and_a_peer_only_from_its_own(connected, node, size):
    (first, first_process), (second, second_process) = connected(), connected()
    own = first.recv(tag=2)
    second_process.run(post, [(2, size), (3, size)])
    first_process.run(post, [(4, size)])
    messages = {m.tag: m for m in (node.recv().wait() for _ in range(3))}
    assert {tag: m.peer for tag, m in messages.items()} == {2: second, 3: second, 4: first}
    assert all(holds(m, tag, size) for tag, m in messages.items())
    assert not own.done()


def test_node_receives_from_a_peer_that_it_has_not_accepted(node, remote):
    op = node.recv()
    remote(node.listen().address).run(post, [(1, 8)])
    assert op.wait().peer is node.accept().wait()


@every_path
def test_transfer_goes_on_while_neither_program_waits(connected):
    peer, other = connected()
    op = peer.recv()
    other.run(lambda side: side.peer.send(pattern(16 * MiB, 1), tag=1).done())
    eventually(op.done)
    assert holds(op.result(), 1, 16 * MiB)


@every_path
def test_large_messages_cross_in_both_directions_at_once(connected):
    def exchange(peer, ours, theirs):
        sends = [peer.send(pattern(8 * MiB, ours), tag=ours) for _ in range(4)]
        messages = towline.gather([peer.recv() for _ in range(4)]).wait()
        towline.gather(sends).wait()
        return all(holds(message, theirs, 8 * MiB) for message in messages)

    peer, other = connected()
    other.start(lambda side: exchange(side.peer, 1, 2))
    assert exchange(peer, 2, 1)
    assert other.hear()


@pytest.mark.parametrize("how", ["cancel", "timeout"])
@pytest.mark.usefixtures("patient")
def test_large_send_that_nobody_receives_can_be_withdrawn(connected, how):
    peer, other = connected()
    op = peer.send(pattern(LARGE), tag=1, timeout=0.2 if how == "timeout" else None)
    peer.send(b"next", tag=1)
    peer.flush().wait()
    if how == "cancel":
        op.cancel()
    eventually(op.done)
    assert outcome(op) is (towline.Cancelled if how == "cancel" else towline.Timeout)
    assert other.run(lambda side: bytes(side.peer.recv().wait().data)) == b"next"
    assert other.run(lambda side: side.peer.probe()) is None


@every_path
@pytest.mark.tls
def test_send_that_is_cancelled_as_it_matches_is_either_received_or_not(connected):
    def receive_until_empty(side):
        tags, rng = [], random.Random(2)
        while (message := side.peer.recv().wait()).size:
            assert holds(message, message.tag, 100 * KiB)
            tags.append(message.tag)
            # A receive that is already posted always wins, so the next one comes late by a bit.
            outcome(side.peer.closed(timeout=rng.uniform(0, 5e-4)))
        return tags

    peer, other = connected()
    other.start(receive_until_empty)
    rng, sent, cancelled = random.Random(1), [], 0
    for tag in itertools.count():
        data = pattern(100 * KiB, tag)
        op = peer.send(data, tag=tag, timeout=rng.choice([None, 1e-5, 1e-4, 1e-3]))
        if rng.random() < 0.7:
            op.cancel()
        error = outcome(op)
        data[:] = 0
        assert error in (None, towline.Cancelled, towline.Timeout)
        sent += [] if error else [tag]
        cancelled += bool(error)
        if min(len(sent), cancelled) >= 100:
            break
    peer.send(b"").wait()
    assert other.hear() == sent


def test_poll_tells_whether_the_op_has_ended(pair):
    here, there = pair
    receive = here.recv()
    assert receive.poll() is False
    there.send(b"abc").wait()
    assert eventually(receive.poll) is True
    assert bytes(receive.result().data) == b"abc"


@pytest.mark.tls
@pytest.mark.usefixtures("patient")
def test_cancelled_send_to_a_frozen_peer_ends_soon_and_is_never_received(connected):
    def post(side):
        side.ops = [side.peer.recv() for _ in range(2)]

    def cancel_two_together():
        """After a stall between the cancels, the first send would have to ask the peer."""
        peer, other = connected()
        other.run(post)
        other.freeze()
        sends, start = [peer.send(pattern(LARGE)) for _ in range(2)], time.monotonic()
        for op in sends:
            op.cancel()
        return time.monotonic() - start < 0.05 and (peer, other, sends)

    peer, other, sends = eventually(cancel_two_together, 60)
    with within(10):
        assert [outcome(op) for op in sends] == [towline.Cancelled] * 2
    peer.send(b"1").wait()
    peer.send(b"2").wait()
    other.thaw()
    assert other.run(lambda side: [bytes(op.wait().data) for op in side.ops]) == [b"1", b"2"]


def test_cancelled_send_to_a_frozen_peer_never_swaps_later_messages(connected):
    def post(side):
        side.ops = [side.peer.recv() for _ in range(2)]

    peer, other = connected()
    other.run(post)
    other.freeze()
    first = peer.send(pattern(LARGE), tag=1, timeout=0.01)
    peer.send(b"", tag=2).wait()
    assert outcome(peer.closed(timeout=0.3)) is towline.Timeout
    peer.send(b"", tag=3).wait()
    other.thaw()
    tags = other.run(lambda side: [op.wait().tag for op in side.ops])
    assert tags == ([2, 3] if outcome(first) else [1, 2])
