"""UCX's CUDA IPC. Both ends are children, so that they load the wheel's UCX, which has CUDA."""

import ctypes
import glob
import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    gpu_bytes,
    holds,
    on_gpu,
    place,
    stand_in,
    zeros,
)

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern, ucx
from harness.system import loaded

pytestmark = [only("ipc"), pytest.mark.usefixtures("link")]

SIZE = 4 * MiB


@pytest.fixture
def neighbours(remote):
    def neighbours(lender=None, borrower=None):
        wheel = {"TOWLINE_UCX_LIBRARY": ucx.wheel_library()}
        first = remote(env=wheel | (lender or {}))
        address = first.run(lambda side: side.node.listen().address)
        second = remote(address, env=wheel | (borrower or {}))
        first.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
        return first, second

    return neighbours


def layered(array):
    """In blocks that take turns among three allocations."""
    blocks = array.reshape(-1, KiB)
    layers = [on_gpu(blocks[n::3]) for n in range(3)]
    return [layers[n % 3][n // 3 * KiB : (n // 3 + 1) * KiB] for n in range(len(blocks))]


def apart(array):
    """In many small allocations."""
    return [on_gpu(part) for part in np.split(array, 16)]


SHAPES = {
    "flat": on_gpu,
    "pieces": lambda array: place("pieces", array),
    "layered": layered,
    "apart": apart,
    "other GPU": lambda array: on_gpu(array, device=1),
}


def move(lender, borrower, source="flat", into="flat", seed=0):
    def send(side):
        side.peer.send(SHAPES[source](pattern(SIZE, seed))).wait()

    def receive(side):
        side.peer.recv(buffer := SHAPES[into](zeros(SIZE))).wait()
        assert holds(buffer, pattern(SIZE, seed))

    lender.start(send)
    borrower.run(receive)
    lender.hear()


def copies(*sides):
    """How often each byte of a message was copied, besides into and out of the test's buffers."""
    return sum(side.run(lambda _: count("copied_bytes")) for side in sides) / SIZE


def test_any_shape_arrives_by_ipc(neighbours):
    hooks = {"UCX_MEM_EVENTS": "yes"}  # As on a host with RDMA.
    lender, borrower = neighbours(hooks, hooks)
    shapes = [(a, b) for a in ("flat", "pieces", "layered") for b in ("flat", "pieces")]
    for seed, (source, into) in enumerate([*shapes, ("apart", "flat")]):
        move(lender, borrower, source, into, seed)
    for side in lender, borrower:
        assert side.run(lambda side: side.node.stats()["gpu_ipc_bytes"]) == 7 * SIZE


@pytest.mark.parametrize("asked", [None, "yes"])
def test_ucx_rewrites_libc_only_for_rdma_or_on_request(neighbours, asked):
    """Its memory hooks can crash other threads as they are installed."""

    def look(_):
        libc = ctypes.CDLL("libc.so.6")
        libc.getenv.restype = ctypes.c_char_p
        return ctypes.string_at(libc.munmap, 16), libc.getenv(b"UCX_MEM_EVENTS")

    sides = neighbours({"UCX_MEM_EVENTS": asked})
    before, _ = sides[0].run(look)
    move(*sides)
    after, variable = sides[0].run(look)
    assert sides[0].run(lambda _: loaded("libucp"))
    assert (after != before) == bool(asked or glob.glob("/sys/class/infiniband/*/ports/*"))
    assert variable == (asked and asked.encode())


@stand_in
@pytest.mark.parametrize("end", [0, 1], ids=["exporter", "importer"])
def test_buffers_move_with_two_copies_if_a_side_has_no_ucx(neighbours, end):
    envs = [{}, {}]
    envs[end]["TOWLINE_UCX_LIBRARY"] = "/nowhere/libucp.so.0"
    sides = neighbours(*envs)
    move(*sides)
    assert copies(*sides) == 2 + 3
    assert sides[0].run(lambda side: side.node.stats()["gpu_ipc_bytes"]) == SIZE


@stand_in
def test_bytes_are_copied_once_unless_they_lie_in_many_allocations(neighbours):
    sides = neighbours()
    for source, into, expected in [
        ("flat", "flat", 1),
        ("layered", "flat", 1),
        ("flat", "other GPU", 1),
        ("apart", "flat", 2),
    ]:
        before = copies(*sides)
        move(*sides, source, into)
        assert copies(*sides) - before == expected + 3, (source, into)


@stand_in
def test_scattered_read_costs_few_driver_calls(neighbours):
    def expose(side):
        side.node.expose("kv", layered(pattern(SIZE)))

    def read(side):
        kv, into = side.peer.region("kv").wait(), Memory(SIZE)
        order = np.random.default_rng(0).permutation(SIZE // KiB)
        blocks = np.stack([np.arange(SIZE // KiB), order, np.ones_like(order)], axis=1) * KiB
        kv.read(into).wait()
        before = count("calls")
        kv.read(into, blocks=blocks).wait()
        calls = count("calls") - before
        assert holds(into, pattern(SIZE).reshape(-1, KiB)[order])
        return calls

    owner, reader = neighbours()
    owner.run(expose)
    assert reader.run(read) < 50


@stand_in
@pytest.mark.parametrize("end", [0, 1], ids=["lender", "borrower"])
@pytest.mark.parametrize("hindrance", ["no CUDA", "another user"])
def test_what_ucx_cannot_safely_map_goes_by_the_share(neighbours, end, hindrance):
    envs = [{}, {}]
    if hindrance == "no CUDA":
        envs[end]["UCX_MODULES"] = "^cuda"
    sides = neighbours(*envs)
    if hindrance == "another user":
        sides[end].run(lambda _: ctypes.CDLL(ucx.wheel_library()) and None)
    move(*sides)
    assert copies(*sides) == 2 + 3
    assert sides[0].run(lambda side: side.node.stats()["gpu_ipc_bytes"]) == SIZE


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
        before = copies(lender, borrower)
        lender.start(send, seed)
        borrower.run(receive, seed)
        addresses.add(lender.hear())
        return copies(lender, borrower) - before - 2

    lender, borrower = neighbours({"STAND_IN_LACKS": "fresh-addresses"})
    addresses, seeds = set(), itertools.count(2)
    assert (moves(0), moves(1), len(addresses)) == (1, 2, 1)
    eventually(lambda: moves(next(seeds)) == 1)


@stand_in
def test_memory_is_unmapped_when_the_lender_idles_or_dies(neighbours):
    def unmapped(_):
        eventually(lambda: count("imports") == 0)

    def outlive(side):
        with Stream():  # To unmap waits for it, and the node must not.
            assert outcome(side.peer.recv()) is towline.PeerLost
            side.peer.closed().wait()

    lender, borrower = neighbours()
    move(lender, borrower)
    borrower.run(unmapped)
    move(lender, borrower, seed=1)
    assert copies(lender, borrower) == 2 * (1 + 3)
    borrower.start(outlive)
    lender.kill()
    borrower.hear()
    borrower.run(unmapped)


def test_borrower_that_was_given_up_on_reports_no_message(neighbours):
    def offer(side):
        side.memory, side.stream = on_gpu(pattern(SIZE)), Stream().__enter__()
        side.op = side.peer.send(Interface(side.memory, side.stream))

    def give_up(side):
        side.stream.__exit__()
        assert outcome(side.peer.closed(timeout=0.2))  # Meanwhile it tells of the chunk.
        side.peer.close(abort=True).wait()
        side.memory.store(zeros(SIZE))
        return outcome(side.op)

    lender, borrower = neighbours()
    move(lender, borrower)
    borrower.run(lambda side: setattr(side, "op", side.peer.recv(Memory(SIZE), tag=0)))
    lender.run(offer)
    for one, other in [(lender, borrower), (borrower, lender)] * 3:
        one.run(lambda side: side.peer.send(b"", tag=9).wait())
        other.run(lambda side: side.peer.recv(tag=9).wait().size)
    borrower.freeze()
    assert lender.run(give_up) is towline.Closed
    borrower.thaw()
    assert borrower.run(lambda side: outcome(side.op)) is towline.PeerLost


@pytest.mark.parametrize("frozen", [False, True])
def test_no_read_of_a_closed_region_succeeds(neighbours, frozen):
    def close_and_spoil(side):
        side.region.close().wait()
        side.memory.store(zeros(SIZE))

    def expose(side):
        side.memory = on_gpu(pattern(SIZE))
        side.region = side.node.expose("kv", side.memory)

    def await_a_read(side):
        before = gpu_bytes(side.node)
        eventually(lambda: gpu_bytes(side.node) > before)

    def read_until_closed(side):
        while not (failure := outcome(side.kv.read(into := Memory(SIZE)))):
            assert holds(into, pattern(SIZE))
        return failure

    owner, reader = neighbours()
    for _ in range(3):
        owner.run(expose)
        reader.run(lambda side: setattr(side, "kv", side.peer.region("kv").wait()))
        reader.start(read_until_closed)
        owner.run(await_a_read)
        if frozen:
            reader.freeze()
        owner.run(close_and_spoil)
        if frozen:
            reader.thaw()
        assert reader.hear() is towline.NotFound
