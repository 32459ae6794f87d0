"""Names, lookups, closing, and what happens when one side freezes or dies."""

import gc
import itertools
import os
import random
import resource
import time
import weakref

import numpy as np
import pytest
from region_kit import each_memory, expose, filled, scatter

import towline
from harness import (
    KiB,
    MiB,
    descriptors,
    eventually,
    every_path,
    mapped_allocations,
    only,
    outcome,
    pattern,
    same,
    shrunk,
    within,
)

pytestmark = pytest.mark.usefixtures("patient")


def test_unknown_name_is_not_found_unless_waited_for(pair, node):
    _, peer = pair
    with pytest.raises(towline.NotFound, match=r'"kv".*wait=True'):
        peer.region("kv").wait()
    with pytest.raises(towline.Timeout, match='"kv"'):
        peer.region("kv", wait=True, timeout=0.01).wait()
    waiting = [peer.region(name, wait=True) for name in ("kv", "other", "kv")]
    peer.flush().wait()
    node.expose("kv", b"abc")
    assert waiting[0].wait().size == waiting[2].wait().size == 3
    pair[0].close().wait()
    assert outcome(waiting[1]) is towline.PeerClosed


def test_pending_lookups_have_a_limit(pair, node):
    _, peer = pair
    for _ in range(2):
        waiting = [peer.region("kv", wait=True) for _ in range(4096)]
        assert outcome(peer.region("kv")) is towline.LimitExceeded
        for op in waiting[1:]:
            op.cancel()
        with node.expose("kv", b"abc"):
            assert waiting[0].wait().size == 3


@only("shm")
def test_wrong_exposures_are_explained(node):
    node.expose("kv", b"abc")
    for name, buffer, error, text in [
        ("kv", bytearray(1), ValueError, "exposed already"),
        ("", bytearray(1), ValueError, "from 1 to 1024"),
        ("x" * 1025, bytearray(1), ValueError, "from 1 to 1024"),
        ("a\0b", bytearray(1), ValueError, "null"),
        (7, bytearray(1), TypeError, "must be a str"),
        ("b", b"abc", ValueError, "read-only"),
        ("b", np.zeros(4)[::2], ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=text):
            node.expose(name, buffer, writable=True)
        if isinstance(buffer, bytearray):
            buffer.clear()
    assert node.stats()["regions"] == 1
    node.close().wait()
    with pytest.raises(towline.Closed):
        node.expose("late", b"")


@every_path
@each_memory
@pytest.mark.tls
def test_old_handle_never_reaches_a_later_region_of_its_name(connected, memory):
    peer, other = connected()
    other.run(expose, MiB, memory)
    old = peer.region("kv").wait()
    other.run(lambda side: side.region.close().wait())
    other.run(expose, MiB, memory, True, "kv", 1)
    into = np.zeros(MiB, np.uint8)
    for op in old.read(into), old.read(into[:8]), old.write(into), old.fetch_add(0, 1):
        with pytest.raises(towline.NotFound, match="closed it"):
            op.wait()
    peer.region("kv").wait().read(into).wait()
    assert same(into, pattern(MiB, 1))


@only("shm")
@pytest.mark.parametrize("closing", ["region", "node"])
def test_buffer_is_held_for_as_long_as_it_is_exposed(pair, node, closing):
    array = pattern(100).copy()
    kept = weakref.ref(array)
    region = node.expose("kv", array)
    closer = region if closing == "region" else node
    del array, region
    gc.collect()
    pair[1].region("kv").wait().read(into := bytearray(100)).wait()
    assert same(into, pattern(100)) and kept() is not None
    closer.close().wait()
    assert kept() is None
    closer.close().wait()


@only("shm")
def test_allocated_memory_is_returned_by_owner_and_reader(pair, node):
    eventually(lambda: not node.stats()["handshakes"])
    gc.collect()
    before = descriptors(), mapped_allocations()
    layers = [node.allocate("1 MiB"), node.allocate(5)]
    assert [len(layer) for layer in layers] == [MiB, 5] and not any(layers[0])
    layers[1][:] = b"hello"
    with node.expose("kv", [layers[0][3:9], layers[0][10:], layers[1]]):
        kv = pair[1].region("kv").wait()
        kv.read(into := bytearray(6), offset=MiB - 5).wait()
        assert into == b"\0hello" and mapped_allocations() == before[1] + 4
    del layers
    eventually(lambda: descriptors() <= before[0] and mapped_allocations() == before[1])


def test_impossible_allocations_are_explained(remote):
    def attempt(side):
        with pytest.raises(MemoryError, match="this machine has"):
            side.node.allocate("1000TiB")
        with pytest.raises(ValueError, match="size"):
            side.node.allocate(-1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with pytest.raises(towline.LimitExceeded, match="ulimit -n"):
            [side.node.allocate(0) for _ in range(64)]

    remote().run(attempt)


@only("shm")
def test_more_regions_than_a_link_has_seals_can_be_read(pair, node):
    words = np.arange(5000)
    for i in range(len(words)):
        node.expose(str(i), words[i : i + 1])
    copy = np.zeros_like(words)
    for i in range(len(words)):
        pair[1].region(str(i)).wait().read(copy[i : i + 1]).wait()
    assert np.array_equal(copy, words)


@only("rdma")
def test_peers_are_served_while_a_large_region_is_registered(node, connected):
    peer, other = connected()
    other.run(
        lambda side: side.node.expose("large", np.zeros(200 * MiB, np.uint8), writable=True).size
    )
    other.run(expose, 8)
    other.freeze()
    lookups = [peer.region("large"), peer.region("kv")]
    first = towline.first(lookups)
    other.thaw()
    assert first.wait() is lookups[1]
    large, seam = lookups[0].wait(), {"offset": 63 * MiB}
    large.write(pattern(4 * MiB), **seam).wait()
    large.read(back := np.zeros(4 * MiB, np.uint8), **seam).wait()
    assert same(back, pattern(4 * MiB)) and node.stats()["one_sided_bytes"] == 8 * MiB


@only("rdma")
def test_region_that_closes_while_it_is_registered_ends_its_lookup(pair, node):
    region = node.expose("large", np.zeros(1000 * MiB, np.uint8))
    lookup = pair[1].region("large")
    assert outcome(pair[1].region("other")) is towline.NotFound
    region.close().wait()
    assert outcome(lookup.wait().read(bytearray(1))) is towline.NotFound


def hammer(side, size):
    """Reads and writes each region of the name until it closes. Every byte ever written is 1."""
    ones, into = np.ones(size, np.uint8), np.empty(size, np.uint8)
    batches = itertools.cycle([None, scatter(size // (16 * KiB), 16 * KiB), None])
    ends = set()
    while (kv := side.peer.region("kv", wait=True).wait()).size:
        while True:
            blocks, into[:] = next(batches), 9
            write, read = kv.write(ones, blocks=blocks), kv.read(into, blocks=blocks)
            ends |= {outcome(write), outcome(read)}
            if read.exception():
                break
            assert into.max() <= 1, "a read succeeded with bytes from after the close"
    return ends


@every_path
@each_memory
@pytest.mark.tls
def test_closed_memory_never_changes_though_a_writer_was_frozen(node, connected, memory, link):
    size, rng = 8 * MiB, random.Random(1)
    array = filled(node, memory, size)
    _, other = connected()
    other.start(hammer, size)
    for _ in range(shrunk(12)):
        array[:] = 0
        region = node.expose("kv", array, writable=True)
        eventually(lambda: array[:: 16 * KiB].any())
        time.sleep(rng.uniform(0, 0.005))
        other.freeze()
        closing = region.close()
        # Only the other side's answer or its loss takes a key for RDMA from it.
        if link == "rdma":
            other.thaw()
        with within(20):
            closing.wait()
        array[:] = 7
        other.thaw()
        with node.expose("kv", later := np.zeros(size, np.uint8), writable=True):
            eventually(later[:: 16 * KiB].any)  # The peer has seen its old ops end.
        assert (array == 7).all()
    node.expose("kv", b"")
    assert other.hear() - {None} == {towline.NotFound}


@every_path
@each_memory
@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.tls
def test_owner_killed_during_a_batch_gives_peer_lost(connected, memory, verb):
    size = shrunk(32 * MiB)
    peer, other = connected()
    other.run(expose, size, memory)
    kv = peer.region("kv").wait()
    buffers = np.zeros((3, size), np.uint8)
    ops = [getattr(kv, verb)(buffer) for buffer in buffers]
    other.kill()
    with within(20):
        for op, buffer in zip(ops, buffers, strict=True):
            assert outcome(op) in (None, towline.PeerLost)
            assert op.exception() or verb == "write" or same(buffer, pattern(size))
        peer.closed().wait()
    assert outcome(getattr(kv, verb)(buffers[0])) is towline.PeerLost


@every_path
@pytest.mark.tls
def test_close_ends_when_a_peer_is_killed_in_mid_access(node, connected):
    array = np.zeros(8 * MiB, np.uint8)
    region = node.expose("kv", array, writable=True)
    _, other = connected()
    other.start(hammer, len(array))
    eventually(array.any)
    other.freeze()
    closing = region.close()
    other.kill()
    with within(20):
        closing.wait()


@pytest.mark.parametrize("link", ["ring", "tcp"], indirect=True)
@pytest.mark.parametrize("size", [8, 40 * MiB])
def test_read_from_a_frozen_owner_times_out_and_leaves_the_buffer_alone(connected, size):
    peer, other = connected()
    other.run(expose, size)
    kv = peer.region("kv").wait()
    other.freeze()
    into = np.zeros(size, np.uint8)
    with within(20):
        assert outcome(kv.read(into, timeout=0.05)) is towline.Timeout
    other.thaw()
    kv.read(later := np.zeros(size, np.uint8)).wait()
    assert same(later, pattern(size)) and not into.any()


@every_path
@pytest.mark.tls
def test_nothing_of_a_cancelled_write_lands_after_its_end(connected):
    peer, other = connected()
    other.run(expose, shrunk(100 * MiB))
    kv = peer.region("kv").wait()
    other.freeze()
    write = kv.write(np.zeros(shrunk(100 * MiB), np.uint8), notify=b"")
    write.cancel()
    other.thaw()
    assert outcome(write) is towline.Cancelled
    other.run(lambda side: side.memory.fill(7))
    peer.close().wait()
    assert other.run(lambda side: (side.memory == 7).all() and side.peer.probe() is None)


@every_path
def test_close_lets_writes_and_their_notifications_finish(pair, node):
    node.expose("kv", memory := np.zeros(shrunk(40 * MiB), np.uint8), writable=True)
    kv = pair[1].region("kv").wait()
    write = kv.write(pattern(shrunk(40 * MiB)), notify=b"there")
    closing = pair[1].close()
    assert outcome(kv.write(b"late")) is towline.Closed
    closing.wait()
    assert write.result() is None and same(memory, pattern(shrunk(40 * MiB)))
    assert pair[0].recv().wait().data == b"there"


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)  # Elsewhere, writes do not queue.
def test_failed_write_withholds_the_notifications_behind_it(connected):
    peer, other = connected()
    other.run(expose, 8, "ordinary", True, "k")
    other.run(expose, 8, "ordinary", True, "v")
    k, v = peer.region("k").wait(), peer.region("v").wait()
    other.freeze()
    ops = [v.write(b"x", notify=b"1"), k.fetch_add(0, 0), v.write(b"x", notify=b"2")]
    queued = [k.write(b"x") for _ in range(70)]  # More than are sent at once.
    last = v.write(b"x", notify=b"3")
    queued[-1].cancel()
    other.thaw()
    with pytest.raises(towline.Cancelled, match="earlier write"):
        last.wait()
    towline.gather([*ops, v.write(b"x", notify=b"4")]).wait()
    notices = other.run(lambda side: [bytes(side.peer.recv().wait().data) for _ in range(3)])
    assert notices == [b"1", b"2", b"4"]


@only("tcp")
def test_small_access_does_not_wait_for_the_whole_of_a_large_one(connected):
    peer, other = connected()
    other.run(expose, 64 * MiB)
    kv = peer.region("kv").wait()
    other.freeze()
    ops = [kv.read(np.empty(64 * MiB, np.uint8)), kv.fetch_add(0, 1)]
    first = towline.first(ops)
    other.thaw()
    assert first.wait() is ops[1]
    towline.gather(ops).wait()


@every_path
def test_owner_that_closes_ends_accesses_in_flight(pair, node):
    node.expose("kv", pattern(shrunk(40 * MiB)), writable=True)
    kv = pair[1].region("kv").wait()
    ops = [access(np.zeros(shrunk(40 * MiB), np.uint8)) for access in (kv.read, kv.write) * 2]
    with within(20):
        node.close().wait()
    pair[1].closed().wait()
    assert {outcome(op) for op in ops} <= {None, towline.PeerClosed}
    assert outcome(kv.read(bytearray(1))) is towline.PeerClosed


@only("shm")
def test_region_over_unmapped_memory_fails_a_read_on_one_host(pair, node):
    node.expose("kv", towline.buffer(4096, 4096))
    with pytest.raises(towline.Error, match="not there"):
        pair[1].region("kv").wait().read(bytearray(8)).wait()
    assert pair[1].alive


def test_forked_child_gets_errors_from_regions(remote):
    def fork(side):
        region = side.node.expose("kv", side.node.allocate(8))
        kv = side.node.connect(side.node.address).wait().region("kv").wait()
        if not (child := os.fork()):
            for attempt in region.close, lambda: kv.read(bytearray(8)):
                try:
                    attempt()
                    os._exit(1)
                except towline.Closed:
                    pass
            os._exit(0)
        kv.read(bytearray(8)).wait()
        return os.waitpid(child, 0)[1]

    assert remote().run(fork) == 0
