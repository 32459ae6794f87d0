"""What stays alive when the program drops its references, and what does not."""

import asyncio
import contextlib
import gc
import mmap
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import (
    LARGE,
    MiB,
    eventually,
    every_path,
    only,
    outcome,
    pattern,
    same,
    within,
)

pytestmark = pytest.mark.usefixtures("patient")

HUGE = 16 * MiB


@every_path
def test_dropped_send_keeps_its_buffer_until_it_ends(pair):
    data = pattern(HUGE).copy()
    watch = weakref.ref(data)
    pair[0].send(data)
    del data
    gc.collect()
    assert watch() is not None
    assert same(pair[1].recv().wait().data, pattern(HUGE))
    eventually(lambda: watch() is None)


@every_path
def test_dropped_receive_keeps_its_buffers_until_it_ends(pair):
    kept, dropped = np.empty(LARGE, np.uint8), np.empty(HUGE - LARGE, np.uint8)
    watch, pieces = weakref.ref(dropped), [dropped, kept]
    pair[0].recv(pieces)
    pieces.clear()
    del dropped
    gc.collect()
    assert watch() is not None
    pair[1].send(pattern(HUGE)).wait()
    eventually(lambda: watch() is None)
    assert same(kept, pattern(HUGE)[-LARGE:])


@only("shm")
def test_buffer_is_lent_while_the_op_is_pending_and_no_longer(pair):
    into = bytearray(4)
    op = pair[0].recv(into)
    with pytest.raises(BufferError):
        into.clear()
    pair[1].send(b"data")
    op.wait()
    into += b" and more"
    assert op.result().data == b"data and more"


def test_dropped_peer_and_listener_last_as_long_as_their_node(node, new_node):
    address = node.listen().address
    client = new_node()
    client.connect(address).wait().send(pattern(LARGE))
    node.accept().wait()
    gc.collect()
    message = node.recv().wait()
    assert same(message.data, pattern(LARGE))
    assert message.peer is node.peers[0]
    assert message.peer.listener.address == address


@pytest.mark.parametrize("holder", ["peer", "listener", "op", "message"])
def test_node_lives_as_long_as_something_of_it_is_held(node, holder):
    client = towline.Node()
    watch, listener = weakref.ref(client), client.listen()
    to_client = node.connect(listener.address).wait()
    peer = client.accept().wait()
    to_client.send(b"x")
    held = {"peer": peer, "listener": listener, "message": peer.recv().wait()}.get(holder)
    held = held or peer.closed()
    del client, listener, peer
    gc.collect()
    to_client.send(b"y")
    assert bytes(watch().recv().wait().data) == b"y"
    watch().peers[0].send(b"last").wait()
    with within(10):
        del held
    assert watch() is None
    assert bytes(to_client.recv().wait().data) == b"last"
    assert outcome(to_client.recv()) is towline.PeerClosed


def test_allocated_data_outlives_its_message_and_its_node(node):
    peer = towline.Node().connect(node.listen().address).wait()
    node.accept().wait().send(pattern(LARGE))
    data = np.frombuffer(peer.recv().wait().data, np.uint8)
    del peer
    eventually(lambda: not node.peers)
    assert same(data, pattern(LARGE))


@every_path
@pytest.mark.parametrize("role", ["sender", "receiver"])
@pytest.mark.tls
def test_node_dropped_in_mid_transfer_gives_all_the_bytes_or_an_error(node, role):
    address, data = node.listen().address, pattern(HUGE)
    for polls in (0, 1, 10, 1000):
        doomed = towline.Node().connect(address).wait()
        survivor = node.accept().wait()
        into, copy = np.zeros(HUGE, np.uint8), data.copy()
        watch = weakref.ref(copy)
        if role == "sender":
            op = survivor.recv(into)
            doomed.send(copy)
        else:
            doomed.recv(into)
            op = survivor.send(copy)
        del copy
        for _ in range(polls):
            survivor.probe()
        start = time.monotonic()
        del doomed
        took, error = time.monotonic() - start, outcome(op)
        if error is towline.PeerLost:
            assert took > 0.7  # The survivor has stalled for longer than a dropped node waits.
        else:
            assert error in (None, towline.PeerClosed)
            assert not into.any() if error else same(into, data)
        eventually(lambda watch=watch: watch() is None)


def test_dropped_node_does_not_wait_long_for_a_frozen_peer_that_lacks_nothing(link, remote):
    other = remote()
    peer = towline.Node().connect(other.run(lambda side: side.node.listen().address)).wait()
    peer.send(b"small")
    peer.flush().wait()
    other.freeze()
    peer.send(pattern(HUGE))
    with within(10):
        del peer


class Holder(bytearray):
    pass


def collect_cycles(parent):
    complaints = []
    sys.unraisablehook = complaints.append
    node = towline.Node()
    peer = node.connect(node.address).wait()
    for wrap in (lambda data: data, memoryview, lambda data: [memoryview(data)]):
        for start in (peer.send, peer.recv):
            data = Holder(8)
            watch, data.op = weakref.ref(data), start(wrap(data))
            del data
            if start == peer.recv:
                gc.collect()
                assert watch() is not None
                (back := node.peers[node.peers[0] is peer]).send(b"x")
                back.flush().wait()
            gc.collect()
            assert watch() is None
    assert not complaints


@only("shm")
def test_cycle_through_a_buffer_is_collected_once_its_op_has_ended(link, spawn):
    spawn(collect_cycles).join()


async def exercise(a, b, objects):
    """About 25 ops, which end in every way."""
    data, into, pieces, tag, seconds, callback = objects
    a.send(data, tag=tag, timeout=seconds).wait()
    b.recv(into, tag=tag, mask=tag).wait()
    await a.send(pieces)
    b.probe()
    assert len((await b.recv()).data) == 16
    a.send(data)
    await towline.gather([a.send(into), b.recv(pieces), b.recv(into)])
    await asyncio.gather(b.recv(), a.send(data))

    a.send(data).on_done(callback)
    for failing in (b.recv([]), towline.gather([b.recv(into, tag=tag)], timeout=0)):
        with contextlib.suppress(towline.Truncated, towline.Timeout):
            await failing
    put_back = b.recv(into)
    put_back.add_done_callback(callback)
    put_back.cancel(tag)
    await b.recv(pieces)

    b.recv(into).cancel()
    b.recv(pieces, timeout=0, tag=tag)
    task = asyncio.create_task(asyncio.wait_for(b.recv(into), seconds))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    with contextlib.suppress(TypeError):
        a.send([data, into, tag])
    await a.flush()
    await b.flush()
    await towline.gather([])


def private():
    """Resident bytes without shared ones, since a ring's pages count only once they are used."""
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (pages - shared) * mmap.PAGESIZE


async def count_references(rounds):
    node = towline.Node()
    a, b = await node.connect(node.listen().address), await node.accept()
    data, into = np.arange(2), bytearray(16)
    objects = [data, into, [bytearray(8), np.empty(1)], 1 << 40, 1e3, lambda op: None]
    watched = [node, a, b, *objects, *objects[2], towline.Truncated, towline.Timeout]

    async def measure(rounds):
        for _ in range(rounds):
            await exercise(a, b, objects)
        eventually(lambda: not node.stats()["pending"])
        for _ in range(2):  # The first call may overtake what the callback thread is freeing.
            idle = threading.Event()
            a.flush().on_done(lambda op, idle=idle: idle.set())
            idle.wait()
        await asyncio.sleep(0)
        gc.collect()
        sys._clear_type_cache()
        return [sys.getrefcount(item) for item in watched], sys.getallocatedblocks(), private()

    return await measure(200), await measure(rounds)


@pytest.mark.timeout(300)
def test_a_hundred_thousand_ops_leak_nothing(link, spawn):
    rounds = 4000 if link == "shm" else 1000
    before, after = spawn(lambda parent: asyncio.run(count_references(rounds))).join()
    # The op of the last callback, which holds the node, may not have been freed yet.
    assert abs(after[0][0] - before[0][0]) <= 1
    assert after[0][1:] == before[0][1:]
    assert after[1] - before[1] < 500
    assert after[2] - before[2] < 1 * MiB
