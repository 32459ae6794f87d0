"""Transfers between a GPU and memory from node.allocate(), which is registered and not staged."""

import ctypes
import gc
import os

import numpy as np
import pytest
from gpu_kit import Memory, Stream, count, fetch, holds, on_gpu, place, stand_in, zeros

import towline
from harness import KiB, MiB, eventually, only, pattern
from harness.system import loaded
from towline._bench.cuda import call

pytestmark = [only("ipc"), pytest.mark.usefixtures("link")]

SIZE = 3 * MiB
each_direction = pytest.mark.parametrize("upload", [True, False], ids=["to GPU", "from GPU"])


def allocated(side, array, parts=1):
    pieces = [
        np.frombuffer(side.node.allocate(len(array) // parts), np.uint8) for _ in range(parts)
    ]
    for piece, part in zip(pieces, np.split(array, parts), strict=True):
        piece[:] = part
    return pieces


def rows_of(order, length):
    return np.column_stack([np.arange(len(order)), order, np.ones_like(order)]) * length


def read(side, length=SIZE):
    order = np.random.default_rng(length).permutation(SIZE // length)
    side.kv.read(side.into, blocks=rows_of(order, length)).wait()
    return pattern(SIZE).reshape(-1, length)[order]


def stat(side, name):
    return side.node.stats()[name]


@pytest.fixture
def opened(neighbours):
    """The reader has a GPU open, and a GPU region's stream has passed its expose."""

    def opened(upload, parts=1, env=None):
        def expose(side):
            pool = allocated(side, pattern(SIZE), parts) if upload else on_gpu(pattern(SIZE))
            side.region = side.node.expose("kv", pool)

        def look_up(side):
            side.kv = side.peer.region("kv").wait()
            side.into = on_gpu(zeros(SIZE)) if upload else allocated(side, zeros(SIZE), parts)
            if not upload:
                eventually(
                    lambda: side.kv.read(Memory(1)).wait() or stat(side, "one_sided_bytes"), 30
                )

        owner, reader = neighbours(None, env)
        owner.run(expose)
        reader.run(look_up)
        return owner, reader

    return opened


@each_direction
@pytest.mark.parametrize("parts", [1, 3])
def test_any_blocks_are_read_while_the_owner_is_frozen(opened, upload, parts):
    def read_each(side):
        before = [stat(side, name) for name in ("one_sided_bytes", "gpu_staged_bytes")]
        for length in SIZE, SIZE // 2, 48 * KiB, 96:
            expected = read(side, length)
            assert holds(side.into, expected), length
        assert stat(side, "one_sided_bytes") - before[0] == 4 * SIZE
        assert stat(side, "gpu_staged_bytes") == before[1]

    owner, reader = opened(upload, parts)
    if upload and reader.run(lambda side: (read(side), stat(side, "gpu_staged_bytes"))[1]):
        assert not reader.run(supports_read_only)
        pytest.skip("this GPU registers no read-only host memory")
    owner.freeze()
    reader.run(read_each)


def supports_read_only(_):
    if "TOWLINE_CUDA_LIBRARY" in os.environ:
        return True
    read_only_host_register_supported, value = 113, ctypes.c_int()
    call("cuDeviceGetAttribute", ctypes.byref(value), read_only_host_register_supported, 0)
    return value.value


@stand_in
@each_direction
def test_memory_is_registered_once_and_each_read_is_one_copy(opened, upload):
    def cost(side, length):
        names = "calls", "launches", "copied_bytes", "pageable_bytes", "registrations"
        before = np.array([count(name) for name in names])
        read(side, length)
        return list([count(name) for name in names] - before)

    owner, reader = opened(upload)
    assert reader.run(cost, SIZE)[1:] == [0, SIZE, 0, 1]
    whole, few, many = (reader.run(cost, length) for length in (SIZE, 48 * KiB, 96))
    assert whole[1:] == [0, SIZE, 0, 0]
    assert few == many == [whole[0], 1, SIZE, 0, 0]
    assert owner.run(lambda _: loaded("libcuda")) != upload


@stand_in
@each_direction
def test_refused_memory_is_staged_and_not_offered_again(opened, upload):
    def read_twice(side):
        for _ in range(2):
            side.kv.read(side.into, blocks=[(0, 0, KiB)]).wait()
        assert count("registrations") == 1
        for length in SIZE, 48 * KiB:
            expected = read(side, length)
            assert holds(side.into, expected)

    owner, reader = opened(upload, env={"STAND_IN_LACKS": "shared-memory"})
    reader.run(read_twice)
    with_gpu = reader if upload else owner
    with_gpu.run(lambda side: eventually(lambda: stat(side, "gpu_staged_bytes") >= 2 * SIZE, 30))


@stand_in
def test_memory_that_the_program_has_registered_is_staged_and_left_so(opened):
    def read_registered(side):
        page = ctypes.c_void_p(side.into[0].ctypes.data + MiB)
        call("cuMemHostRegister_v2", page, ctypes.c_size_t(4 * KiB), 0)
        expected = read(side)
        assert holds(side.into, expected)
        call("cuMemHostUnregister", page)

    opened(upload=False)[1].run(read_registered)


def mapped_allocations():
    with open("/proc/self/maps") as maps:
        return sum("towline-allocate" in line for line in maps)


@stand_in
@each_direction
def test_memory_is_unregistered_and_then_unmapped_without_holding_up_the_node(opened, upload):
    """The stand-in aborts if those two come in the other order."""

    def let_go(side):
        read(side)
        pinned = count("pinned_bytes")
        with Stream():  # To unregister waits for it.
            if not upload:
                del side.into
                gc.collect()
            side.parent.tell()
            side.peer.recv().wait()
            assert mapped_allocations() == 1
        eventually(lambda: mapped_allocations() == 0, 30)
        assert pinned - count("pinned_bytes") >= SIZE

    owner, reader = opened(upload)
    reader.run(let_go)
    owner.run(lambda side: side.region.close().wait() or side.peer.send(b"").wait())
    reader.hear()


@stand_in
def test_read_into_allocated_memory_does_not_start_cuda(neighbours):
    def read_to_host(side):
        side.kv, side.into = side.peer.region("kv").wait(), allocated(side, zeros(SIZE))
        expected = read(side)
        assert holds(side.into, expected)
        return loaded("libcuda")

    owner, reader = neighbours()
    owner.run(lambda side: side.node.expose("kv", on_gpu(pattern(SIZE))) and None)
    assert not reader.run(read_to_host)


@stand_in
def test_two_gpus_read_one_registration(opened):
    def read_on_each(side):
        for side.into in on_gpu(zeros(SIZE)), on_gpu(zeros(SIZE), 1), place("pieces", zeros(SIZE)):
            expected = read(side, 48 * KiB)
            assert holds(side.into, expected)
        return count("registrations"), stat(side, "gpu_staged_bytes")

    assert opened(upload=True)[1].run(read_on_each) == (1, 0)


@pytest.mark.parametrize("parts", [1, 3])
def test_messages_and_writes_reach_the_gpu_unstaged(neighbours, parts):
    def give(side):
        source = allocated(side, pattern(SIZE), parts)
        for _ in range(2):
            side.peer.send(source).wait()
        rows = rows_of(np.arange(SIZE // (16 * KiB))[::-1], 16 * KiB)
        side.peer.region("kv", wait=True).wait().write(source, blocks=rows, notify=b"").wait()
        return loaded("libcuda")

    def take(side):
        for into in Memory(SIZE), place("pieces", zeros(SIZE)):
            side.peer.recv(into).wait()
            assert holds(into, pattern(SIZE))
        side.node.expose("kv", pool := Memory(SIZE), writable=True)
        side.peer.recv().wait()
        assert holds(pool, pattern(SIZE).reshape(-1, 16 * KiB)[::-1].copy())
        return stat(side, "gpu_staged_bytes"), supports_read_only(side)

    sender, receiver = neighbours()
    sender.start(give)
    staged, supported = receiver.run(take)
    assert staged == (0 if supported else 3 * SIZE)
    assert not sender.hear()


@stand_in
@pytest.mark.parametrize("lacking", ["nothing", "shared-memory"])
def test_message_is_copied_once_or_staged_and_its_memory_is_let_go(neighbours, lacking):
    def take(side):
        side.peer.recv(into := Memory(SIZE)).wait()
        costs = [count(name) for name in ("copied_bytes", "pageable_bytes")]
        assert costs == [SIZE, 0] and count("registrations") and holds(into, pattern(SIZE))
        eventually(lambda: mapped_allocations() == 0, 30)
        return stat(side, "gpu_staged_bytes")

    sender, receiver = neighbours(None, {"STAND_IN_LACKS": lacking})
    sender.start(lambda side: side.peer.send(allocated(side, pattern(SIZE))).wait())
    assert receiver.run(take) == (0 if lacking == "nothing" else SIZE)
    sender.hear()


def test_no_read_of_a_closed_region_succeeds(neighbours):
    def expose(side):
        side.pool = allocated(side, pattern(SIZE))
        side.region = side.node.expose("kv", side.pool)

    def close_and_spoil(side):
        side.region.close().wait()
        side.pool[0][:] = 0

    def read_until_closed(side):
        kv, into = side.peer.region("kv").wait(), Memory(SIZE)
        kv.read(into).wait()
        side.parent.tell()
        with pytest.raises(towline.NotFound):
            while True:
                kv.read(into).wait()
                assert np.array_equal(fetch(into), pattern(SIZE))

    owner, reader = neighbours()
    owner.run(expose)
    reader.run(read_until_closed)
    owner.run(close_and_spoil)
    reader.hear()
