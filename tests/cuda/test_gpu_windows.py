"""Reading a neighbour's GPU region into GPU memory, which needs nothing of its owner."""

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    fetch,
    holds,
    layered,
    on_gpu,
    place,
    stand_in,
    zeros,
)

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern
from harness.system import loaded

pytestmark = [only("ipc"), pytest.mark.usefixtures("link")]

SIZE = 3 * MiB
SHAPES = {"flat": on_gpu, "pieces": lambda array: place("pieces", array)}


def expose(side, name="kv", make=on_gpu, size=SIZE, seed=0):
    side.memory = make(pattern(size, seed))
    side.region = side.node.expose(name, side.memory)


def look_up(side, name="kv"):
    side.kv = side.peer.region(name).wait()


def one_sided(side):
    return side.node.stats()["one_sided_bytes"]


def await_window(side):
    """Reads go to the owner until its stream has passed the expose."""
    before = one_sided(side)
    eventually(lambda: side.kv.read(Memory(1)).wait() or one_sided(side) > before, 30)


def rows_of(order, length):
    return np.column_stack([np.arange(len(order)), order, np.ones_like(order)]) * length


@pytest.fixture
def opened(neighbours):
    def opened(*args, **options):
        owner, reader = neighbours()
        owner.run(lambda side: expose(side, *args, **options))
        reader.run(look_up)
        reader.run(await_window)
        return owner, reader

    return opened


@pytest.mark.parametrize("there", ["flat", "pieces", "layered"])
def test_any_blocks_are_read_while_the_owner_is_frozen(opened, there):
    size = 768 * KiB

    def read(side):
        before = one_sided(side)
        for here in SHAPES.values():
            for length in size, size // 3, 48 * KiB, 3 * KiB, 6:
                order = np.random.default_rng(length).permutation(size // length)
                into = here(zeros(size))
                side.kv.read(into, blocks=rows_of(order, length)).wait()
                assert holds(into, pattern(size).reshape(-1, length)[order]), length
        return one_sided(side) - before

    owner, reader = opened(make=SHAPES.get(there, layered), size=size)
    owner.freeze()
    assert reader.run(read) == 10 * size


@stand_in
def test_batch_takes_one_kernel_and_no_call_of_the_owners(opened):
    size, length = 256 * MiB, 16 * KiB

    def read(side, blocks):
        order = np.random.default_rng(0).permutation(blocks)
        into = Memory(blocks * length)
        before = [count(name) for name in ("calls", "launches", "copied_bytes")]
        side.kv.read(into, blocks=rows_of(order, length)).wait()
        return [
            count(name) - was
            for name, was in zip(("calls", "launches", "copied_bytes"), before, strict=True)
        ]

    owner, reader = opened(make=lambda _: Memory(size), size=0)
    owners_calls = owner.run(lambda _: count("calls"))
    few, many = reader.run(read, 64), reader.run(read, size // length)
    assert (many[0], many[1], many[2]) == (few[0], 1, size)
    assert owner.run(lambda _: count("calls")) == owners_calls


def test_many_reads_in_flight_share_a_few_copiers(opened):
    def read(side):
        into = on_gpu(zeros(SIZE))
        length = SIZE // 192
        parts = [(into[at : at + length], at) for at in range(0, SIZE, length)]
        ops = [side.kv.read(part, offset=at) for part, at in parts]
        ops[100].cancel()
        assert {outcome(op) for op in ops} <= {None, towline.Cancelled}
        side.kv.read(parts[100][0], offset=parts[100][1]).wait()
        assert holds(into, pattern(SIZE))

    opened()[1].run(read)


def test_concatenation_is_read_while_the_owner_is_frozen(neighbours):
    def expose_each(side):
        for number, part in enumerate(np.split(pattern(SIZE), 24)):
            side.node.expose(str(number), on_gpu(part))

    def open_each(side):
        for number in range(24):
            look_up(side, str(number))
            await_window(side)
        side.kv = towline.RemoteRegion.concat(side.peer.region(str(n)).wait() for n in range(24))

    def read(side):
        order, into = np.random.default_rng(1).permutation(SIZE // KiB), on_gpu(zeros(SIZE))
        side.kv.read(into, blocks=rows_of(order, KiB)).wait()
        assert holds(into, pattern(SIZE).reshape(-1, KiB)[order])

    owner, reader = neighbours()
    owner.run(expose_each)
    reader.run(open_each)
    owner.freeze()
    reader.run(read)


def test_read_waits_for_the_stream_of_its_buffer_and_can_be_cancelled_meanwhile(opened):
    def read(side):
        into, other, earlier = (on_gpu(zeros(SIZE)) for _ in range(3))
        with Stream() as stream:
            stream.copy(into, earlier)
            op, cancelled = (side.kv.read(Interface(each, stream)) for each in (into, other))
            cancelled.cancel()
            assert outcome(cancelled) is towline.Cancelled and not op.done()
        op.wait()
        assert holds(into, pattern(SIZE)) and not fetch(other).any()

    opened()[1].run(read)


def test_read_waits_for_the_stream_of_the_region_and_later_ones_are_one_sided(neighbours):
    def expose_late(side):
        side.memory, result = on_gpu(zeros(SIZE)), on_gpu(pattern(SIZE))
        side.stream = Stream().__enter__()
        side.stream.copy(side.memory, result)
        side.node.expose("kv", Interface(side.memory, side.stream))

    def start(side):
        look_up(side)
        side.op = side.kv.read(into := on_gpu(zeros(SIZE)))
        side.into = into
        with pytest.raises(TimeoutError):
            side.op.wait(0.05)

    owner, reader = neighbours()
    owner.run(expose_late)
    reader.run(start)
    owner.run(lambda side: side.stream.__exit__())
    assert reader.run(lambda side: side.op.wait() or holds(side.into, pattern(SIZE)))
    reader.run(await_window)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_read_of_a_closed_region_succeeds(neighbours, frozen):
    def close_and_spoil(side):
        side.region.close().wait()
        side.memory.store(zeros(SIZE))

    def read_until_closed(side):
        into = Memory(SIZE)
        side.peer.send(b"reading").wait()
        while not (failure := outcome(side.kv.read(into))):
            assert holds(into, pattern(SIZE))
        return failure

    owner, reader = neighbours()
    for _ in range(3):
        owner.run(expose)
        reader.run(look_up)
        reader.run(await_window)
        reader.start(read_until_closed)
        owner.run(lambda side: side.peer.recv().wait().size)
        if frozen:
            reader.freeze()
        owner.run(close_and_spoil)
        if frozen:
            reader.thaw()
        assert reader.hear() is towline.NotFound


@stand_in
@pytest.mark.parametrize("end", ["closes the region", "aborts", "is killed"])
def test_memory_is_unmapped_once_the_owner(opened, end):
    owner, reader = opened()
    assert reader.run(lambda _: count("imports")) > 0
    if end == "is killed":
        owner.kill()
    elif end == "aborts":
        owner.run(lambda side: side.peer.close(abort=True).wait())
    else:
        owner.run(lambda side: side.region.close().wait())
    reader.run(lambda _: eventually(lambda: count("imports") == 0, 30))
    failure = reader.run(lambda side: outcome(side.kv.read(Memory(8))))
    assert failure is (towline.NotFound if end == "closes the region" else towline.PeerLost)


@stand_in
def test_new_region_at_an_old_address_gives_its_own_bytes(neighbours):
    def replace(side, seed):
        side.region.close().wait()
        address, side.memory = side.memory.address, None
        expose(side, seed=seed)
        assert side.memory.address == address

    def read(side, seed):
        side.kv.read(into := Memory(SIZE)).wait()
        assert holds(into, pattern(SIZE, seed))

    owner, reader = neighbours({"STAND_IN_LACKS": "fresh-addresses"})
    owner.run(expose)
    for seed in range(3):
        if seed:
            owner.run(replace, seed)
        reader.run(look_up)
        reader.run(read, seed)
        reader.run(await_window)
        reader.run(read, seed)


@stand_in
@pytest.mark.parametrize("lacking", ["import", "compiler"])
def test_reader_that_cannot_use_the_window_asks_the_owner(neighbours, lacking):
    def read(side):
        look_up(side)
        for _ in range(3):
            side.kv.read(into := Memory(SIZE)).wait()
            assert holds(into, pattern(SIZE))
        return one_sided(side)

    owner, reader = neighbours(None, {"STAND_IN_LACKS": lacking})
    owner.run(expose)
    assert reader.run(read) == 0


@stand_in
def test_lookup_and_read_into_host_memory_do_not_start_cuda(neighbours):
    def read(side):
        look_up(side)
        side.kv.read(into := zeros(SIZE)).wait()
        assert holds(into, pattern(SIZE))
        return loaded("libcuda")

    owner, reader = neighbours()
    owner.run(expose)
    assert not reader.run(read)


def test_peer_that_is_not_trusted_gets_no_window(remote):
    def read(side):
        look_up(side)
        for _ in range(3):
            side.kv.read(into := Memory(SIZE)).wait()
            assert holds(into, pattern(SIZE))
        return side.node.stats()["gpu_ipc_bytes"]

    owner = remote(token="ours", allow_anyone=True)
    owner.run(expose)
    address = owner.run(lambda side: side.node.listen().address)
    assert remote(address, token="theirs", allow_anyone=True).run(read) == 0
