"""Regions in GPU memory, and GPU memory as the local side of an access."""

import collections
import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    each_protocol,
    fetch,
    filled_late,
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

every_path = pytest.mark.parametrize("link", ["ipc", "shm", "ring", "tcp"], indirect=True)


def expose(side, name, where, size):
    side.pool = place(where, pattern(size))
    side.region = side.node.expose(name, side.pool, writable=True)


def shuffled(blocks, length):
    order = np.random.default_rng(blocks).permutation(blocks)
    return np.column_stack([np.arange(blocks) * length, order * length, np.full(blocks, length)])


@stand_in
@main_paths
@pytest.mark.parametrize("here", ["host", "gpu"])
def test_one_access_spans_regions_on_the_host_and_on_two_gpus(connected, here):
    peer, other = connected()
    size, devices = 100 * KiB, [0, 0, None, None, 1, 0, 1, 1]

    def expose_each(side):
        parts = np.split(pattern(8 * size), 8)
        side.pools = [p if d is None else on_gpu(p, d) for p, d in zip(parts, devices, strict=True)]
        for number, pool in enumerate(side.pools):
            side.node.expose(str(number), pool, writable=True)

    other.run(expose_each)
    whole = towline.RemoteRegion.concat(peer.region(str(number)).wait() for number in range(8))
    assert whole.device == "cuda"
    into = place(here, zeros(8 * size))
    whole.read(into).wait()
    assert holds(into, pattern(8 * size))
    whole.write(place(here, pattern(8 * size, 1))).wait()
    assert holds(other.run(lambda side: fetch(side.pools)), pattern(8 * size, 1))


@pytest.mark.parametrize("link", ["ipc", "shm", "ring", "tcp", "rdma"], indirect=True)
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
def test_scattered_blocks_cost_few_driver_calls_on_either_side(link, remote):
    blocks, length = 4096, 4 * KiB

    def prepare(side):
        side.peer = side.node.accept().wait()
        side.remote, side.memory = side.peer.region("kv").wait(), Memory(blocks * length)
        side.remote.read(side.memory[: 64 * KiB]).wait()

    def access(side, verb):
        rows = shuffled(blocks, length)
        rows[:, 0] = rows[::-1, 1]
        getattr(side.remote, verb)(side.memory, blocks=rows).wait()

    def calls():
        return np.array([each.run(lambda side: count("calls")) for each in (user, owner)])

    user = remote()
    owner = remote(user.run(lambda side: side.node.listen().address))
    owner.run(expose, "kv", "gpu", blocks * length)
    user.run(prepare)
    for verb in "read", "write":
        before = calls()
        user.run(access, verb)
        made = calls() - before
        assert made[0] > 0 and made.max() < 60, made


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


def words(*values):
    return np.array(values, np.uint64).view(np.uint8)


@main_paths
def test_atomics_of_two_peers_on_gpu_memory_exclude_each_other(node, connected):
    def add(side):
        remote = side.peer.region("counters").wait()
        return towline.gather([remote.fetch_add(8, 1) for _ in range(100)]).wait()

    memory, others = on_gpu(words(7, 0, 7)), [connected()[1] for _ in range(2)]
    node.expose("counters", memory, writable=True)
    for other in others:
        other.start(add)
    assert sorted(old for other in others for old in other.hear()) == list(range(200))
    assert holds(memory, words(7, 200, 7))


@only("shm")
def test_atomics_keep_their_rules_in_a_region_of_mixed_memory(node, pair):
    pieces = [on_gpu(words(5)), words(5), on_gpu(zeros(4)), on_gpu(zeros(4))]
    node.expose("counters", pieces, writable=True)
    remote = pair[1].region("counters").wait()
    for offset in 0, 8:
        assert remote.compare_swap(offset, 4, 1).wait() == 5
        assert remote.compare_swap(offset, 5, 9).wait() == 5
        assert remote.fetch_add(offset, -1).wait() == 9
    for offset in 1, 16, 24:
        assert outcome(remote.fetch_add(offset, 1)) is towline.OutOfBounds
    node.expose("fixed", pieces)
    assert outcome(pair[1].region("fixed").wait().fetch_add(0, 1)) is towline.AccessDenied
    assert holds(pieces, words(8, 8, 0))


@only("shm")
@pytest.mark.parametrize("meanwhile", ["nothing", "region closes", "peer aborts"])
def test_atomic_waits_for_the_stream_of_its_region(node, pair, meanwhile):
    memory, result = on_gpu(words(0)), on_gpu(words(40))
    node.expose("warm", memory, writable=True)
    warm = pair[1].region("warm").wait()
    with Stream() as stream:
        stream.copy(memory, result)
        region = node.expose("counter", Interface(memory, stream), writable=True)
        added = pair[1].region("counter").wait().fetch_add(0, 2)
        assert warm.fetch_add(0, 0).wait() == 0 and not added.done()
        if meanwhile == "region closes":
            region.close().wait()
            assert outcome(added) is towline.NotFound
        elif meanwhile == "peer aborts":
            pair[0].close(abort=True).wait()
            assert outcome(added)
    if meanwhile == "nothing":
        assert added.wait() == 40
    assert holds(memory, words(42 if meanwhile == "nothing" else 40))


@stand_in
@only("shm")
def test_failure_of_the_gpu_in_an_atomic_loses_the_peer(connected):
    def hear_why(side):
        with pytest.raises(towline.PeerLost, match="out of memory"):
            side.peer.recv().wait()

    peer, other = connected(env={"STAND_IN_LACKS": "pinning"})
    other.run(expose, "counter", "gpu", 8)
    assert outcome(peer.region("counter").wait().fetch_add(0, 1)) is towline.PeerLost
    other.run(hear_why)


@only("shm")
@each_protocol
def test_notification_comes_from_the_gpu_after_its_stream(node, pair, wrap):
    node.expose("kv", zeros(8), writable=True)
    remote, notice = pair[1].region("kv").wait(), on_gpu(zeros(100))
    with filled_late(notice, pattern(100)) as stream:
        remote.write(b"x", notify=wrap(notice, stream), tag=3).wait()
    assert holds(pair[0].recv(tag=3).wait().data, pattern(100))
    with pytest.raises(ValueError, match="notification has at most"):
        remote.write(b"x", notify=wrap(Memory(33 * KiB)))


@main_paths
@pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("host", "gpu"), ("gpu", "host")])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_closed_region_is_left_alone_while_its_user_is_frozen(node, connected, here, there, verb):
    size = 10 * MiB

    def keep_going(side):
        remote, buffer = side.peer.region("kv").wait(), place(there, np.ones(size, np.uint8))
        access = getattr(remote, verb)
        ops = collections.deque(access(buffer) for _ in range(100))
        ops[0].wait()
        side.parent.tell()
        while not (failure := outcome(ops.popleft())):
            ops.append(access(buffer))
        return failure, {outcome(op) for op in ops}

    peer, other = connected()
    pool = place(here, np.ones(size, np.uint8))
    region = node.expose("kv", pool, writable=True)
    other.run(keep_going)
    other.freeze()
    region.close().wait()
    pool.store(zeros(size)) if here == "gpu" else pool.fill(0)
    other.thaw()
    failure, later = other.hear()
    assert failure is towline.NotFound and later <= {None, towline.NotFound}
    assert not fetch(pool).any() and peer.alive


@main_paths
@pytest.mark.parametrize(("here", "there"), [("gpu", "gpu"), ("host", "gpu"), ("gpu", "host")])
def test_cancelled_read_leaves_its_buffer_alone(connected, here, there):
    size = 10 * MiB
    peer, other = connected()
    other.run(expose, "kv", there, size)
    remote, buffer = peer.region("kv").wait(), place(here, zeros(size))
    reads = [remote.read(buffer) for _ in range(100)]
    reads.append(remote.read(buffer, blocks=[(0, 0, size)] * 20_000))  # It outlasts any pause here.
    eventually(lambda: fetch(buffer[:8]).any(), 60)
    other.freeze()
    for read in reads:
        read.cancel()
    assert [outcome(read) for read in reads][-1] is towline.Cancelled
    buffer.store(zeros(size)) if here == "gpu" else buffer.fill(0)
    other.thaw()
    again = place(here, zeros(size))
    remote.read(again).wait()
    assert holds(again, pattern(size)) and not fetch(buffer).any()
