"""Messages between the GPU buffers of two processes, by CUDA IPC."""

import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    holds,
    layered,
    on_gpu,
    place,
    stand_in,
    virtual,
    zeros,
)

import towline
from harness import MiB, eventually, only, outcome, pattern
from harness.system import loaded

pytestmark = [only("ipc"), pytest.mark.usefixtures("link")]

SIZE = 4 * MiB


def apart(array):
    """In many small allocations."""
    return [on_gpu(part) for part in np.split(array, 16)]


SHAPES = {
    "virtual": virtual,
    "flat": on_gpu,
    "pieces": lambda array: place("pieces", array),
    "layered": layered,
    "apart": apart,
    "other GPU": lambda array: on_gpu(array, device=1),
}


def move(exporter, importer, source="flat", into="flat", seed=0):
    def send(side):
        side.peer.send(SHAPES[source](pattern(SIZE, seed))).wait()

    def receive(side):
        side.peer.recv(buffer := SHAPES[into](zeros(SIZE))).wait()
        assert holds(buffer, pattern(SIZE, seed))

    exporter.start(send)
    importer.run(receive)
    exporter.hear()


def copies(*sides):
    """How often each byte of a message was copied, besides into and out of the test's buffers."""
    return sum(side.run(lambda _: count("copied_bytes")) for side in sides) / SIZE


def test_any_shape_arrives_by_ipc(neighbours):
    exporter, importer = neighbours()
    shapes = [(a, b) for a in ("flat", "pieces", "layered") for b in ("flat", "pieces")]
    for seed, (source, into) in enumerate([*shapes, ("apart", "flat")]):
        move(exporter, importer, source, into, seed)
    for side in exporter, importer:
        assert side.run(lambda side: side.node.stats()["gpu_ipc_bytes"]) == 7 * SIZE
        assert not side.run(lambda _: loaded("libucp"))


@stand_in
def test_bytes_are_copied_once_unless_they_lie_in_many_allocations_or_have_no_handle(neighbours):
    sides = neighbours()
    for source, into, expected in [
        ("flat", "flat", 1),
        ("layered", "flat", 1),
        ("flat", "other GPU", 1),
        ("apart", "flat", 2),
        ("virtual", "flat", 2),
        ("flat", "virtual", 1),
    ]:
        before = copies(*sides)
        move(*sides, source, into)
        assert copies(*sides) - before == expected + 3, (source, into)


@stand_in
def test_new_memory_at_an_old_address_arrives_and_holds_up_no_node(neighbours):
    def send(side, seed):
        side.peer.send(memory := on_gpu(pattern(SIZE, seed))).wait()
        return memory.address

    def receive(side, seed):
        into = Memory(SIZE)
        with Stream():  # To unmap waits for it, and the node must not.
            side.peer.recv(into).wait()
        assert holds(into, pattern(SIZE, seed))

    def moves(seed):
        before = copies(exporter, importer)
        exporter.start(send, seed)
        importer.run(receive, seed)
        addresses.add(exporter.hear())
        return copies(exporter, importer) - before - 2

    exporter, importer = neighbours({"STAND_IN_LACKS": "fresh-addresses"})
    addresses, seeds = set(), itertools.count(2)
    assert moves(0) == 1
    eventually(lambda: moves(next(seeds)) > 1, 50)  # While the old memory is still mapped.
    eventually(lambda: moves(next(seeds)) == 1, 50)
    assert len(addresses) == 1


@stand_in
def test_memory_is_unmapped_when_the_exporter_idles_or_dies(neighbours):
    def unmapped(_):
        eventually(lambda: count("imports") == 0, 30)

    def outlive(side):
        with Stream():  # To unmap waits for it, and the node must not.
            side.parent.tell()
            assert outcome(side.peer.recv()) is towline.PeerLost
            side.peer.closed().wait()

    exporter, importer = neighbours()
    move(exporter, importer)
    importer.run(unmapped)
    move(exporter, importer, seed=1)
    assert copies(exporter, importer) == 2 * (1 + 3)
    importer.run(outlive)
    exporter.kill()
    importer.hear()
    importer.run(unmapped)


def test_importer_that_was_given_up_on_reports_no_message(neighbours):
    def offer(side):
        side.memory, side.stream = on_gpu(pattern(SIZE)), Stream().__enter__()
        side.op = side.peer.send(Interface(side.memory, side.stream))

    def give_up(side):
        side.stream.__exit__()
        assert outcome(side.peer.closed(timeout=0.2))  # Meanwhile it tells of the chunk.
        side.peer.close(abort=True).wait()
        side.memory.store(zeros(SIZE))
        return outcome(side.op)

    exporter, importer = neighbours()
    move(exporter, importer)
    importer.run(lambda side: setattr(side, "op", side.peer.recv(Memory(SIZE), tag=0)))
    exporter.run(offer)
    for one, other in [(exporter, importer), (importer, exporter)] * 3:
        one.run(lambda side: side.peer.send(b"", tag=9).wait())
        other.run(lambda side: side.peer.recv(tag=9).wait().size)
    importer.freeze()
    assert exporter.run(give_up) is towline.Closed
    importer.thaw()
    assert importer.run(lambda side: outcome(side.op)) is towline.PeerLost
