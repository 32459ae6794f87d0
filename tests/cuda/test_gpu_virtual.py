"""A neighbour maps a virtual mapping, such as torch's expandable_segments, block by block."""

import contextlib
import itertools
import os

import numpy as np
import pytest
from gpu_kit import Memory, Stream, count, holds, on_gpu, stand_in, virtual, zeros

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern

pytestmark = [only("ipc"), stand_in, pytest.mark.usefixtures("link")]

BLOCK = 2 * MiB
SIZE = 3 * BLOCK


def allocate(side, seed=0):
    side.memory = None
    side.memory = virtual(pattern(SIZE, seed), BLOCK)
    return side.memory.address


def copies(exporter, importer, seed=0, cuts=(0, SIZE), device=0):
    """Sends the exporter's memory, in pieces between those cuts. Gives how often it was copied."""

    def send(side):
        before = count("copied_bytes")
        side.peer.send([side.memory[a:b] for a, b in itertools.pairwise(cuts)]).wait()
        return count("copied_bytes") - before

    def receive(side):
        into, before = Memory(cuts[-1] - cuts[0], device), count("copied_bytes")
        side.peer.recv(into).wait()
        copied = count("copied_bytes") - before
        assert holds(into, pattern(SIZE, seed)[cuts[0] : cuts[-1]])
        return copied

    exporter.start(send)
    return (importer.run(receive) + exporter.hear()) / (cuts[-1] - cuts[0])


def descriptors(_):
    """Those of the stand-in's GPU memory."""
    found = 0
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found += "stand-in-gpu" in os.readlink(f"/proc/self/fd/{number}")
    return found


def has_nothing_left(side):
    eventually(lambda: (count("imports"), count("handles"), descriptors(side)) == (0, 0, 0), 30)


@pytest.mark.parametrize("device", [0, 1])
def test_message_is_copied_once_as_soon_as_its_blocks_are_mapped(neighbours, device):
    exporter, importer = neighbours()
    exporter.run(allocate)
    assert copies(exporter, importer, device=device) == 2
    for cuts in (0, SIZE), (5, BLOCK - 1, BLOCK + 1, 2 * BLOCK, SIZE - 3):
        eventually(lambda cuts=cuts: copies(exporter, importer, 0, cuts, device) == 1, 50)
    assert exporter.run(lambda _: (count("handles"), descriptors(_))) == (0, 2)  # With staging.
    exporter.kill()
    importer.run(has_nothing_left)


def test_new_blocks_at_an_old_address_give_their_own_bytes(neighbours):
    exporter, importer = neighbours({"STAND_IN_LACKS": "fresh-addresses"})
    addresses = set()
    for seed in range(2):
        addresses.add(exporter.run(allocate, seed))
        eventually(lambda seed=seed: copies(exporter, importer, seed) == 1, 50)
    assert len(addresses) == 1


def test_region_is_read_while_its_owner_is_frozen(neighbours):
    def expose(side):
        allocate(side)
        side.region = side.node.expose("kv", side.memory[3:])

    def open_window(side):
        side.kv, stats = side.peer.region("kv").wait(), side.node.stats
        eventually(lambda: side.kv.read(Memory(1)).wait() or stats()["one_sided_bytes"], 50)

    def read(side):
        for length in SIZE - 3, 48 * KiB:
            order = np.random.default_rng(0).permutation((SIZE - 3) // length)
            rows = np.column_stack([np.arange(len(order)), order, np.ones_like(order)]) * length
            side.kv.read(into := Memory(len(order) * length), blocks=rows).wait()
            assert holds(into, pattern(SIZE)[3:][: len(into)].reshape(-1, length)[order])

    owner, reader = neighbours()
    owner.run(expose)
    reader.run(open_window)
    owner.freeze()
    reader.run(read)
    owner.thaw()
    owner.run(lambda side: side.region.close().wait())
    assert reader.run(lambda side: outcome(side.kv.read(Memory(8)))) is towline.NotFound
    reader.run(has_nothing_left)


@pytest.mark.parametrize("lacking", ["fd-out", "fd-in"])
def test_blocks_that_cannot_be_mapped_are_copied_twice(neighbours, lacking):
    def prepare(side):
        side.into = on_gpu(zeros(SIZE))
        side.kv = side.peer.region("kv").wait()

    def read(side):
        for _ in range(10):
            side.kv.read(side.into).wait()
        assert holds(side.into, pattern(SIZE)) and not side.node.stats()["one_sided_bytes"]

    owner, reader = neighbours(*[{"STAND_IN_LACKS": lacking}] * 2)
    owner.run(lambda side: allocate(side) and side.node.expose("kv", side.memory) and None)
    reader.run(prepare)
    reader.run(read)
    reader.run(lambda side: delattr(side, "into"))
    owner.kill()
    reader.run(has_nothing_left)


@pytest.mark.parametrize("end", ["frees its memory", "is killed"])
def test_request_for_a_block_may_outlive_it(neighbours, end):
    def ask(side):
        side.op = side.kv.read(Memory(SIZE))

    def free(side):
        side.region.close().wait()
        side.memory = None

    def expose(side):
        allocate(side)
        side.region = side.node.expose("kv", side.memory)

    def outlive(side):
        with Stream():  # To unmap waits for it, and the node must not.
            side.parent.tell()
            assert outcome(side.op) is towline.PeerLost

    owner, reader = neighbours()
    owner.run(expose)
    reader.run(lambda side: setattr(side, "kv", side.peer.region("kv").wait()))
    owner.freeze()
    reader.run(ask)
    if end == "is killed":
        reader.run(outlive)
        owner.kill()
        reader.hear()
    else:
        owner.start(free)
        owner.thaw()
        owner.hear()
        assert reader.run(lambda side: outcome(side.op)) in (None, towline.NotFound)
        owner.run(allocate, 1)
        eventually(lambda: copies(owner, reader, 1) == 1, 50)
        owner.kill()
    reader.run(lambda side: delattr(side, "op"))
    reader.run(has_nothing_left)
