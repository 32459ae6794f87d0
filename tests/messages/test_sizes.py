"""Exact bytes and exact sizes, from nothing to more than 32 bits can count."""

import os

import numpy as np
import pytest

from harness import GiB, KiB, MiB, every_path, only, pattern, same

# Every threshold is a power of two, or lies a header's length below one.
AROUND_THRESHOLDS = sorted(
    {*range(130)}
    | {(1 << bit) + step for bit in range(7, 25) for step in (-1, 0, 1)}
    | {(1 << bit) - step for bit in range(12, 19) for step in range(7, 74, 8)}
    | {(1 << bit) - step for bit in range(12, 19) for step in range(8, 74, 8)}
    | {3 * MiB, 6 * MiB + 1, 12 * MiB - 1}
)
GUARD = 0xEE


def send_each(side, sizes):
    for size in sizes:
        side.peer.send(pattern(size + 3, size)[3:]).wait()


def receive_each(peer, sizes):
    """Into unaligned buffers of the exact size, with guard bytes on both sides."""
    for size in sizes:
        memory = np.full(size + 130, GUARD, np.uint8)
        assert peer.recv(memory[65:-65]).wait().size == size
        assert same(memory[65:-65], pattern(size + 3, size)[3:]), size
        assert (memory[:65] == GUARD).all() and (memory[-65:] == GUARD).all(), size


@pytest.mark.heavy
@every_path
@pytest.mark.tls
def test_sizes_around_every_threshold(connected):
    peer, other = connected()
    other.start(send_each, AROUND_THRESHOLDS)
    receive_each(peer, AROUND_THRESHOLDS)
    other.hear()


@every_path
def test_sizes_around_every_threshold_of_the_smallest_budget(connected, new_node):
    peer, other = connected(to=new_node(unexpected_limit="64KiB"))
    sizes = [size for size in AROUND_THRESHOLDS if size <= 256 * KiB]
    other.start(send_each, sizes)
    receive_each(peer, sizes)
    other.hear()


def placed(data, distance):
    """A copy that begins so far into a page, and all the memory around it."""
    memory = np.full(len(data) + 2 * 4096, GUARD, np.uint8)
    start = 1 + (distance - memory.ctypes.data - 1) % 4096
    memory[start : start + len(data)] = data
    return memory[start : start + len(data)], memory, start


@only("shm")
@pytest.mark.parametrize("distance", [0, 1, 16, 31, 32, 4095])
def test_large_copies_are_exact_at_the_distances_that_take_a_bounce_buffer(connected, distance):
    sizes = [97 * KiB, 112 * KiB, 112 * KiB + 1, 225 * KiB, 5 * MiB + 3]

    def send_and_expose(side):
        for size in sizes:
            source = placed(pattern(size, size), 16)[0]
            side.node.expose(str(size), source)
            side.peer.send(source).wait()

    peer, other = connected()
    other.start(send_and_expose)
    for size in sizes:
        for fetch in peer.recv, peer.region(str(size), wait=True).wait().read:
            into, memory, start = placed(np.zeros(size, np.uint8), 16 + distance)
            fetch(into).wait()
            assert same(into, pattern(size, size))
            assert (memory[:start] == GUARD).all() and (memory[start + size :] == GUARD).all()
    other.hear()


@only("shm")
def test_messages_through_the_ring_are_exact_with_either_kind_of_store(connected):
    """One in 64 is written with streaming stores, wherever the two processes run."""
    peer, other = connected()
    sizes = range(2 * KiB, 2 * KiB + 65 * 64)
    other.start(send_each, sizes)
    receive_each(peer, sizes)
    other.hear()


@pytest.mark.tls
def test_empty_messages_keep_their_tags(pair):
    a, b = pair
    for tag, nothing in enumerate([b"", np.empty((0, 3)), [b"", b""]]):
        a.send(nothing, tag=tag).wait()
        message = b.recv().wait()
        assert (message.tag, message.size, bytes(message.data)) == (tag, 0, b"")


@only("rdma")
def test_message_that_is_registered_in_two_extents(connected):
    peer, other = connected()
    other.start(send_each, [65 * MiB])
    receive_each(peer, [65 * MiB])
    other.hear()


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("patient")
def test_five_gibibytes(connected):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 14 * GiB:
        pytest.skip("needs 14 GiB of memory")
    words, step = 5 * GiB // 8, MiB // 8
    peer, other = connected()
    other.start(lambda side: side.peer.send(np.arange(1, words + 1, dtype=np.uint64)).wait())
    into = np.empty(words, np.uint64)
    assert peer.recv(into).wait().size == 5 * GiB
    expected = np.arange(1, step + 1, dtype=np.uint64)
    for block in into.reshape(-1, step):
        assert np.array_equal(block, expected), expected[0]
        expected += step
    other.hear()


@only("shm")
@pytest.mark.parametrize(
    ("ours", "theirs", "copied"),
    [("on", "on", True), ("off", "off", False), ("on", "off", False), ("off", "on", False)],
)
def test_large_messages_are_copied_once_unless_a_side_forbids_it(
    connected, new_node, monkeypatch, ours, theirs, copied
):
    monkeypatch.setenv("TOWLINE_SINGLE_COPY", ours)
    peer, other = connected(to=new_node(), env={"TOWLINE_SINGLE_COPY": theirs})
    other.start(send_each, [8 * MiB])
    receive_each(peer, [8 * MiB])
    other.hear()
    both = [peer.stats(), other.run(lambda side: side.peer.stats())]
    assert sum(stats["single_copy_bytes"] for stats in both) == (8 * MiB if copied else 0)


@only("ring")
@pytest.mark.parametrize("offset", [0, 5])
def test_message_larger_than_the_cache_fills_just_its_place(connected, offset):
    size = 32 * MiB + 7
    peer, other = connected()
    other.start(lambda side: side.peer.send(pattern(size)).wait())
    into = np.zeros(size + 64, np.uint8)
    peer.recv(into[offset:]).wait()
    assert np.array_equal(into[offset : offset + size], pattern(size))
    assert not into[:offset].any() and not into[offset + size :].any()
    other.hear()
