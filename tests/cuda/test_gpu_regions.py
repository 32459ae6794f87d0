"""Regions in GPU memory, and GPU memory as the local side of an access."""

import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    fetch,
    gpu_bytes,
    holds,
    main_paths,
    on_gpu,
    place,
    stand_in,
    warm_up,
    zeros,
)

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern

every_path = pytest.mark.parametrize("link", ["ipc", "shm", "ring", "tcp", "rma"], indirect=True)


def expose(side, name, where, size):
    side.pool = place(where, pattern(size))
    side.region = side.node.expose(name, side.pool, writable=True)


def shuffled(blocks, length):
    order = np.random.default_rng(blocks).permutation(blocks)
    return np.column_stack([np.arange(blocks) * length, order * length, np.full(blocks, length)])


@every_path
def test_blocks_move_between_any_two_kinds_of_memory(connected):
    peer, other = connected()
    kinds = ["host", "gpu", "mixed"]
    cases = [(1, 8), (3, 1000), (1500, 7), (150, 16 * KiB)]
    for n, (here, there) in enumerate(itertools.product(kinds, kinds)):
        for blocks, length in cases:
            size, rows, name = blocks * length, shuffled(blocks, length), f"{n} {blocks}"
            other.run(expose, name, there, size)
            remote, buffer = peer.region(name).wait(), place(here, zeros(size))
            assert remote.device == ("cpu" if there == "host" else "cuda")
            remote.read(buffer, blocks=rows).wait()
            expected = pattern(size).reshape(blocks, length)[rows[:, 1] // length]
            assert holds(buffer, expected), (here, there, blocks)
            remote.write(buffer).wait()
            assert holds(other.run(lambda side: fetch(side.pool)), expected), (here, there, blocks)


@stand_in
@main_paths
def test_scattered_blocks_cost_few_driver_calls_on_either_side(connected):
    peer, other = connected()
    warm_up(peer, other)
    blocks, length = 4096, 4 * KiB
    other.run(expose, "kv", "gpu", blocks * length)
    remote, memory = peer.region("kv").wait(), Memory(blocks * length)
    rows = shuffled(blocks, length)
    rows[:, 0] = rows[::-1, 1]
    for access in remote.read, remote.write:
        ours, theirs = count("calls"), other.run(lambda side: count("calls"))
        access(memory, blocks=rows).wait()
        assert count("calls") - ours < 50
        assert other.run(lambda side: count("calls")) - theirs < 50


@only("ipc")
def test_accesses_wait_for_the_streams_of_both_sides(node, connected):
    def read(side):
        side.into = Memory(1000)
        side.op = side.peer.region("kv").wait().read(side.into)

    peer, other = connected()
    warm_up(peer, other)
    pool, source, result = on_gpu(zeros(1000)), on_gpu(zeros(1000)), on_gpu(pattern(1000, 1))
    other.run(expose, "theirs", "gpu", 1000)
    with Stream() as stream:
        stream.copy(pool, result)
        stream.copy(source, result)
        node.expose("kv", Interface(pool, stream))
        other.run(read)
        written = peer.region("theirs").wait().write(Interface(source, stream), notify=b"done")
        assert outcome(peer.closed(timeout=0.02)) and not written.done()
    assert holds(other.run(lambda side: side.op.wait() or side.into.fetch()), pattern(1000, 1))
    notified = other.run(lambda side: (bytes(side.peer.recv().wait().data), side.pool.fetch()))
    assert notified[0] == b"done" and holds(notified[1], pattern(1000, 1))


@only("shm")
def test_atomics_and_notifications_need_host_memory(node, pair):
    node.expose("kv", Memory(8), writable=True)
    remote = pair[1].region("kv").wait()
    with pytest.raises(towline.Unsupported, match="Keep counters in a region of host memory"):
        remote.fetch_add(0, 1).wait()
    with pytest.raises(ValueError, match="notification is in host memory"):
        remote.write(b"x", notify=Memory(1))


@main_paths
@pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("host", "gpu"), ("gpu", "host")])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_closed_region_is_left_alone_while_its_user_is_frozen(node, connected, here, there, verb):
    size = 10 * MiB

    def keep_going(side):
        remote, buffer = side.peer.region("kv").wait(), place(there, np.ones(size, np.uint8))
        side.ops = [getattr(remote, verb)(buffer) for _ in range(1000)]
        if there == "gpu":
            eventually(lambda: gpu_bytes(side.node))

    peer, other = connected()
    pool = place(here, np.ones(size, np.uint8))
    region = node.expose("kv", pool, writable=True)
    other.run(keep_going)
    if there == "host":
        eventually(lambda: gpu_bytes(node))
    other.freeze()
    region.close().wait()
    pool.store(zeros(size)) if here == "gpu" else pool.fill(0)
    other.thaw()
    assert towline.NotFound in other.run(lambda side: {outcome(op) for op in side.ops})
    assert not fetch(pool).any() and peer.alive


@main_paths
@pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("host", "gpu"), ("gpu", "host")])
def test_cancelled_read_leaves_its_buffer_alone(connected, here, there):
    size = 10 * MiB
    peer, other = connected()
    other.run(expose, "kv", there, size)
    remote, buffer = peer.region("kv").wait(), place(here, zeros(size))
    reads = [remote.read(buffer) for _ in range(1000)]
    eventually(lambda: fetch(buffer[:8]).any())
    other.freeze()
    for read in reads:
        read.cancel()
    assert towline.Cancelled in {outcome(read) for read in reads}
    buffer.store(zeros(size)) if here == "gpu" else buffer.fill(0)
    other.thaw()
    again = place(here, zeros(size))
    remote.read(again).wait()
    assert holds(again, pattern(size)) and not fetch(buffer).any()
