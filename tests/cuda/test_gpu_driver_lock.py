"""A node goes on while every driver call waits, as during another thread's first kernel launch."""

import ctypes
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    driver,
    holds,
    main_paths,
    on_gpu,
    stand_in,
    virtual,
    zeros,
)

import towline
from harness import MiB, eventually, only, outcome, pattern

pytestmark = [stand_in, pytest.mark.usefixtures("link")]

SIZE = 2 * MiB
PING = 99


def set_flag(_, name, value=1):
    gc.disable()  # To free GPU memory would wait for the lock.
    ctypes.c_long.in_dll(driver(), f"stand_in_{name}").value = value


def await_caller(_):
    eventually(lambda: count("waiting"), 30)


def unlock(side):
    set_flag(side, "locked", 0)


def check_that_it_answers(held, other):
    """Its background thread serves a region, its timers fire, and messages pass both ways."""

    def ask(side):
        side.peer.region("host").wait().write(b"x").wait(30)
        side.peer.send(b"ping", tag=PING).wait(30)

    def answer(side):
        assert outcome(side.peer.recv(tag=PING + 1, timeout=0.001)) is towline.Timeout
        side.peer.send(side.peer.recv(tag=PING).wait(30).data, tag=PING).wait(30)
        assert count("locked") and count("waiting") and side.peer.alive

    other.run(ask)
    held.run(answer)
    assert other.run(lambda side: bytes(side.peer.recv(tag=PING).wait(30).data)) == b"ping"


@pytest.fixture
def sides(neighbours):
    held, other = neighbours()
    held.run(lambda side: side.node.expose("host", zeros(1), writable=True) and None)
    return held, other


@main_paths
def test_node_answers_while_its_transfers_wait_for_the_driver(sides):
    def prepare(side):
        side.into = [on_gpu(zeros(size)) for size in (8, SIZE, SIZE)]
        side.pool = on_gpu(zeros(SIZE))
        side.node.expose("kv", side.pool, writable=True)
        side.ops = [side.peer.recv(into, tag=tag) for tag, into in enumerate(side.into)]
        side.ops += [side.peer.send(on_gpu(pattern(SIZE)), tag=3)]
        side.ops += [side.peer.send(virtual(pattern(SIZE), MiB), tag=4)]

    def start(side):
        sources = pattern(8), on_gpu(pattern(SIZE)), virtual(pattern(SIZE), MiB)
        side.into = [Memory(SIZE), Memory(SIZE), zeros(MiB)]
        kv = side.peer.region("kv").wait(30)
        side.ops = [side.peer.send(source, tag=tag) for tag, source in enumerate(sources)]
        side.ops += [side.peer.recv(side.into[n], tag=3 + n) for n in range(2)]
        side.ops += [kv.read(side.into[2], offset=MiB), kv.write(pattern(8)), kv.fetch_add(8, 5)]

    def finish(side):
        towline.gather(side.ops).wait()
        assert all(holds(into, pattern(len(into))) for into in side.into if type(into) is Memory)

    held, other = sides
    held.run(prepare)
    held.run(set_flag, "locked")
    other.run(start)
    held.run(await_caller)
    for _ in range(3):
        check_that_it_answers(held, other)
    held.run(unlock)
    other.run(finish)
    held.run(finish)
    expected = np.append(pattern(8), np.array([5], np.uint64).view(np.uint8))
    assert held.run(lambda side: holds(side.pool[:16], expected))
    assert held.run(lambda _: count("calls_by_nodes")) == 0


@only("ipc")
@pytest.mark.parametrize("kind", ["send", "call", "read", "collective", "region"])
def test_op_that_is_stopped_keeps_its_event_until_the_driver_answers(sides, kind):
    """The stand-in aborts if it is asked about an event that was freed."""

    def start(side):
        side.stream = Stream().__enter__()
        buffer = Interface(Memory(8), side.stream)
        if kind == "send":
            side.op = side.peer.send(buffer)
        elif kind == "call":
            side.op = side.peer.call("any", buffer)
        elif kind == "read":
            side.op = side.kv.read(buffer)
        elif kind == "collective":
            side.group = towline.Group(towline.open_store("memory://"), 0, 1)
            side.op = side.group.broadcast(buffer, root=0)
        else:
            side.region = side.node.expose("late", buffer)

    def open_window(side):
        side.kv = side.peer.region("kv").wait()
        eventually(lambda: side.kv.read(Memory(8)).wait() or side.node.stats()["one_sided_bytes"])

    def stop(side):
        if kind == "region":
            side.op = side.region.close()
        else:
            side.op.cancel()

    def finish(side):
        assert not side.op.done()
        unlock(side)
        assert outcome(side.op) is (None if kind == "region" else towline.Cancelled)
        side.stream.__exit__()
        if kind == "collective":
            side.group.close(abort=True).wait()

    held, other = sides
    if kind == "read":
        other.run(lambda side: side.node.expose("kv", Memory(8)) and None)
        held.run(open_window)
    held.run(start)
    if kind == "region":
        other.run(lambda side: side.peer.region("late").wait() and None)
    held.run(set_flag, "locked")
    held.run(await_caller)
    held.run(stop)
    check_that_it_answers(held, other)
    held.run(finish)


@main_paths
@pytest.mark.parametrize("ending", ["region closes", "peer dies"])
def test_memory_is_not_given_back_while_a_copy_to_it_cannot_be_confirmed(sides, remote, ending):
    def expose(side):
        side.region = side.node.expose("kv", Memory(SIZE), writable=True)
        set_flag(side, "lock_at_next_copy")
        return side.node.listen().address

    def write(side):
        side.op = side.peer.region("kv").wait().write(on_gpu(pattern(SIZE)))

    def finish(side):
        assert not side.closing.done()
        unlock(side)
        side.closing.wait()

    held, other = sides
    writer = remote(held.run(expose), peer_timeout=100)
    writer.run(write)
    held.run(await_caller)
    if ending == "peer dies":
        writer.kill()
        held.run(lambda side: eventually(lambda: side.node.stats()["peers_lost"], 30))
    held.run(lambda side: setattr(side, "closing", side.region.close()))
    check_that_it_answers(held, other)
    held.run(finish)


@only("shm")
def test_node_closes_once_the_driver_has_let_go_of_a_receive(sides):
    def finish(side):
        closing = side.node.close(abort=True)
        side.peer.closed().wait(30)
        assert not closing.done() and not side.op.done()
        unlock(side)
        closing.wait()
        assert side.op.done()

    held, other = sides
    held.run(lambda side: setattr(side, "op", side.peer.recv(Memory(8))))
    held.run(set_flag, "locked")
    other.run(lambda side: side.peer.send(pattern(8)).wait())
    held.run(await_caller)
    held.run(finish)


@only("ipc")
def test_expose_holds_its_buffer_though_the_node_closes_meanwhile(remote):
    def expose_and_close(side):
        memory = Memory(SIZE)
        pieces = [Interface(memory)]
        piece = weakref.ref(pieces[0])
        set_flag(side, "lock_at_next_export")
        with ThreadPoolExecutor() as threads:
            exposing = threads.submit(side.node.expose, "kv", pieces)
            try:
                await_caller(side)
                pieces.clear()
                side.node.close().wait(30)
                held = piece() is not None
            finally:
                unlock(side)
        return held, type(exposing.exception()), piece() is None

    assert remote().run(expose_and_close) == (True, towline.Closed, True)


@only("ipc")
def test_polling_for_an_object_starts_few_allocations(sides):
    """Each receive that gives the message back doubles the next one's grace of 0.1 s."""

    def poll(side):
        towline._core._allocate_on_gpu(0, 1, 0)  # Only one thread at a time opens a GPU.
        set_flag(side, "locked")
        eventually(side.peer.probe, 30)
        until = time.monotonic() + 1.4
        while time.monotonic() < until or not count("waiting"):
            assert outcome(side.peer.recv_object(timeout=0.001)) is towline.Timeout
        allocations = count("waiting")
        unlock(side)
        assert holds(side.peer.recv_object().wait(), pattern(SIZE))
        return allocations

    held, other = sides
    other.start(lambda side: side.peer.send_object(on_gpu(pattern(SIZE))).wait())
    assert held.run(poll) <= 5
    other.hear()
