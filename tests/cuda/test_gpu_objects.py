"""GPU arrays in objects and in actors' calls. `Memory` travels the way that tensors do."""

import asyncio
import contextlib
import ctypes
import pickle
import secrets
import sys
import types

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    filled_late,
    holds,
    main_paths,
    on_gpu,
    set_free_memory,
    stand_in,
    virtual,
    zeros,
)

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern
from towline import actors
from towline._gpu_arrays import Block

SIZES = 2 * MiB + 3, 64 * KiB, 4 * KiB + 1, MiB


def arrays(make=on_gpu):
    return [make(pattern(size, size)) for size in SIZES]


def are_arrays(received):
    pairs = zip(received, SIZES, strict=True)
    return all(type(each) is Memory and holds(each, pattern(size, size)) for each, size in pairs)


def gpu_bytes(node):
    return [node.stats()[f"gpu_{path}_bytes"] for path in ("ipc", "staged")]


def carried(pair, obj):
    return towline.gather([pair[0].send_object(obj), pair[1].recv_object()]).wait()[1]


@main_paths
def test_object_keeps_all_that_it_holds(connected):
    def echo(side):
        side.peer.send_object(side.peer.recv_object().wait()).wait()

    peer, other = connected()
    large, host = arrays(), pattern(3 * MiB)
    other.start(echo)
    peer.send_object([large[0], host, large, on_gpu(pattern(10)), Memory(0), host[:5000]]).wait()
    first, host_again, large, small, empty, last = peer.recv_object().wait()
    other.hear()
    assert first is large[0] and are_arrays(large) and holds(small, pattern(10)) and not len(empty)
    assert holds(host_again, host) and holds(last, host[:5000])


@only("ipc")
@stand_in
@pytest.mark.parametrize("make", [on_gpu, virtual])
def test_no_byte_of_an_array_crosses_to_the_host(link, neighbours, make):
    def send(side):
        obj = {"gpu": arrays(make), "host": pattern(3 * MiB)}
        before = count("host_bytes")
        side.peer.send_object(obj).wait()
        return count("host_bytes") - before

    def receive(side):
        obj, _ = side.node.recv_object().wait()
        crossed = count("host_bytes")
        assert are_arrays(obj["gpu"]) and holds(obj["host"], pattern(3 * MiB))
        return crossed, gpu_bytes(side.node)

    sender, receiver = neighbours()
    sender.start(send)
    assert receiver.run(receive) == (0, [sum(SIZES), 0])
    assert sender.hear() == 0


@only("ipc")
@stand_in
def test_receiver_reuses_its_memory_and_frees_it_with_the_object_made(link, neighbours):
    def receive(side):
        kept, taken = [], []
        for _ in range(3):
            kept.append(side.peer.recv_object())
            kept[-1].wait()
            taken.append(count("allocated_bytes"))
        return np.diff(taken).tolist()

    sender, receiver = neighbours()
    sender.start(lambda side: [side.peer.send_object(Memory(MiB)).wait() for _ in range(3)])
    assert receiver.run(receive) == [MiB, MiB]
    sender.hear()


@only("ipc")
@stand_in
def test_gpu_with_room_for_the_arrays_only_gets_them_through_the_host(link, neighbours):
    def receive(side):
        set_free_memory(sum(SIZES))
        return are_arrays(side.peer.recv_object().wait()), gpu_bytes(side.node)

    sender, receiver = neighbours()
    sender.start(lambda side: side.peer.send_object(arrays()).wait())
    assert receiver.run(receive) == (True, [0, 0])
    sender.hear()


@only("ipc")
@stand_in
@pytest.mark.parametrize("first", [0, 1])
def test_objects_that_fit_are_made_though_their_messages_fill_the_gpu(link, neighbours, first):
    sizes = 4 * MiB, 2 * MiB

    def receive(side):
        set_free_memory(8 * MiB)
        ops = []
        for _ in sizes:
            ops.append(side.peer.recv_object())
            eventually(ops[-1].done, 30)
        assert gpu_bytes(side.node) == [sum(sizes), 0]
        ops[first].wait()
        return [holds(op.wait(), pattern(size)) for op, size in zip(ops, sizes, strict=True)]

    sender, receiver = neighbours()
    sender.start(lambda side: [side.peer.send_object(on_gpu(pattern(n))).wait() for n in sizes])
    assert receiver.run(receive) == [True, True]
    sender.hear()


@contextlib.contextmanager
def no_new_threads():
    """Gives them a stack that no address space holds, which also stops those of root."""
    libc = ctypes.CDLL(None)
    usual, huge = (ctypes.c_uint64 * 16)(), (ctypes.c_uint64 * 16)()
    assert libc.pthread_getattr_default_np(usual) == libc.pthread_getattr_default_np(huge) == 0
    assert libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(1 << 60)) == 0
    assert libc.pthread_setattr_default_np(huge) == 0
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)


@only("ipc")
@stand_in
def test_receiver_that_can_start_no_thread_gets_the_arrays_through_the_host(link, neighbours):
    def receive(side):
        side.peer.recv_object().wait()  # The stand-in starts the threads of its streams.
        before = gpu_bytes(side.node)
        with no_new_threads():
            received = side.peer.recv_object().wait()
        return are_arrays(received), gpu_bytes(side.node) == before

    sender, receiver = neighbours()
    sender.start(lambda side: [side.peer.send_object(arrays()).wait() for _ in range(2)])
    assert receiver.run(receive) == (True, True)
    sender.hear()


@only("ipc")
@stand_in
def test_receiver_without_a_gpu_fails_that_object_alone(link, neighbours):
    def send(side):
        towline.gather([side.peer.send_object(each) for each in (arrays(), "next")]).wait()

    def receive(side):
        with pytest.raises(towline.Unsupported, match="no GPU"):
            side.peer.recv_object().wait()
        return side.peer.recv_object().wait()

    sender, receiver = neighbours(None, {"STAND_IN_LACKS": "gpu"})
    sender.start(send)
    assert receiver.run(receive) == "next"
    sender.hear()


@only("ipc")
@stand_in
def test_arrays_of_two_gpus_arrive_on_theirs(pair):
    values = [pattern(MiB, seed) for seed in range(3)]
    received = carried(pair, list(map(on_gpu, values, (1, 0, 1))))
    assert [each.device for each in received] == [1, 0, 1] and all(map(holds, received, values))


def on_first_gpu(size, _gpu):
    return Memory(size)


@only("ipc")
@stand_in
def test_receiver_starts_no_gpu_that_it_does_not_use(link, neighbours):
    def receive(side):
        import ctypes

        from gpu_kit import driver

        Memory(1)
        received, active = side.peer.recv_object().wait(), ctypes.c_int()
        driver().cuDevicePrimaryCtxGetState(1, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
        return count("host_bytes"), active.value, holds(received, pattern(MiB))

    sender, receiver = neighbours()
    sender.start(
        lambda side: side.peer.send_object(Block(on_gpu(pattern(MiB), 1), on_first_gpu, 1)).wait()
    )
    assert receiver.run(receive) == (0, 0, True)
    sender.hear()


@only("ipc")
@stand_in
def test_send_waits_for_its_stream_and_can_be_cancelled_meanwhile(pair):
    memory, source = on_gpu(zeros(MiB)), on_gpu(pattern(MiB))
    with Stream() as stream:
        stream.copy(memory, source)
        block = Block(Interface(memory, stream), Memory, 0)
        cancelled = pair[1].send_object(["cancelled", block])
        eventually(pair[0].probe)
        received = pair[0].recv_object()
        cancelled.cancel()
        assert outcome(cancelled) is towline.Cancelled
        sent = pair[1].send_object(["sent", block])
        assert not received.done()
    sent.wait()
    assert received.wait()[0] == "sent" and holds(received.result()[1], pattern(MiB))


late = types.SimpleNamespace()


def still_in_use(_size, _gpu):
    return Interface(late.memory, late.stream)


@only("ipc")
def test_receiver_fills_its_array_after_the_stream_that_had_it_before(pair):
    received = pair[1].recv_object()
    pair[0].send_object(Block(on_gpu(pattern(MiB)), still_in_use, 0)).wait()
    late.memory = Memory(MiB)
    with filled_late(late.memory, zeros(MiB)) as late.stream:
        received.wait()
    assert holds(late.memory, pattern(MiB))


@only("ipc")
def test_small_array_may_change_once_the_call_has_returned(pair):
    small = on_gpu(pattern(4 * KiB - 1))
    sent = pair[0].send_object([small, arrays()])
    small.store(zeros(len(small)))
    assert holds(pair[1].recv_object().wait()[0], pattern(len(small)))
    sent.wait()


@only("ipc")
def test_cancelled_gather_puts_the_object_back(pair):
    received = pair[1].recv_object()
    both = towline.gather([received, pair[1].recv(tag=5)])
    pair[0].send_object(arrays()).wait()
    eventually(received.done)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(both, 0.01))
    assert are_arrays(pair[1].recv_object(timeout=60).wait())


@only("ipc")
@pytest.mark.parametrize("head", [0, 3, 20, 5000, MiB])
def test_object_can_be_relayed_as_bytes_from_any_memory(pair, head):
    sent = pair[0].send_object([pattern(MiB), arrays()])
    data = np.frombuffer(pair[1].recv().wait().data, np.uint8)
    sent.wait()
    sent = pair[1].send([data[:head], on_gpu(data[head:])])
    host, received = pair[0].recv_object().wait()
    sent.wait()
    assert holds(host, pattern(MiB)) and are_arrays(received)


@only("ipc")
@pytest.mark.parametrize(("head", "moved"), [(0, MiB), (100, MiB), (101, 0)])
def test_list_with_its_host_pieces_first_is_not_staged(node, connected, head, moved):
    peer, other = connected()
    values = pattern(100 + MiB)
    into = [zeros(head), Memory(len(values) - head)]
    other.start(lambda side: side.peer.send([values[:100], on_gpu(values[100:])]).wait())
    peer.recv(into).wait()
    other.hear()
    assert holds(into, values) and gpu_bytes(node)[0] == moved


def test_other_picklers_take_an_array_through_the_host():
    assert are_arrays(pickle.loads(pickle.dumps(arrays())))


class Keeper(actors.Actor):
    def __init__(self, kept=None):
        self.kept = [kept]

    def keep(self, value):
        self.kept.append(value)

    def give(self):
        return self.kept

    def give_and_spoil(self):
        asyncio.get_running_loop().call_soon(self.kept[0].store, zeros(len(self.kept[0])))
        return self.kept[0]

    def crossed(self):
        return count("host_bytes")

    def fill_up(self):
        set_free_memory(0)


def with_keeper(use, *arguments):
    async def main():
        # A node that makes calls is kept for its token, with the transports that it began with.
        async with await actors.start_pool(processes=1, token=secrets.token_hex()) as pool:
            await use(await pool.spawn(Keeper, arguments))

    asyncio.run(main())


@only("ipc")
@stand_in
def test_arguments_and_results_of_actors_stay_on_gpus_and_in_order(link):
    async def use(keeper):
        sent, before = arrays(), count("host_bytes")
        keeper.keep.tell(sent)
        await asyncio.gather(keeper.keep(sent), keeper.keep(1), keeper.keep(actors.Snapshot(sent)))
        _, told, called, plain, copied = await keeper.give()
        assert (await keeper.crossed(), count("host_bytes")) == (0, before)
        assert plain == 1 and all(map(are_arrays, (told, called, copied)))

    with_keeper(use)


@only("ipc")
def test_tells_snapshots_and_results_are_copies(link):
    async def use(keeper):
        memory = on_gpu(pattern(MiB, 1))
        snapshot = actors.Snapshot(memory)
        keeper.keep.tell(memory)
        memory.store(zeros(MiB))
        await keeper.keep(snapshot)
        assert holds(await keeper.give_and_spoil(), pattern(MiB))
        assert all(holds(each, pattern(MiB, 1)) for each in (await keeper.give())[1:])

    with_keeper(use, on_gpu(pattern(MiB)))


@only("ipc")
@stand_in
def test_result_is_copied_to_the_host_if_its_gpu_is_full(link):
    async def use(keeper):
        await keeper.fill_up()
        assert holds(await keeper.give_and_spoil(), pattern(MiB))

    with_keeper(use, on_gpu(pattern(MiB)))


@stand_in
def test_buffers_kept_for_reuse_are_freed_when_the_gpu_is_full(spawn):
    def fill_up(parent):
        towline._core._allocate_on_gpu(0, MiB, 0)
        kept = count("allocated_bytes")
        assert kept >= MiB
        set_free_memory(MiB)
        with pytest.raises(MemoryError, match="bytes free"):
            towline._core._allocate_on_gpu(0, 2 * MiB, 0)
        eventually(lambda: count("allocated_bytes") == kept - MiB, 30)
        towline._core._allocate_on_gpu(0, 2 * MiB, 0)

    spawn(fill_up).join()


@only("ipc")
def test_plain_call_from_a_gpu_arrives_in_host_memory(node, pair):
    node.serve("echo", lambda message: on_gpu(np.frombuffer(message.data, np.uint8)))
    assert holds(pair[1].call("echo", on_gpu(pattern(MiB))).wait(), pattern(MiB))


class ndarray(Interface):
    """As much of a contiguous CuPy array as towline uses."""

    def __init__(self, shape, dtype, memptr):
        super().__init__(memptr)
        self.shape, self.dtype, self.data = shape, np.dtype(dtype), memptr
        self.size, self.device = int(np.prod(shape)), contextlib.nullcontext()
        self.device.id = memptr.device

    def reshape(self, _shape):
        return self

    view = reshape


@only("ipc")
@stand_in
def test_cupy_arrays_take_that_way(pair, monkeypatch):
    cupy = types.SimpleNamespace(
        ndarray=ndarray,
        empty=lambda size, dtype: ndarray((size,), dtype, Memory(size)),
        ascontiguousarray=lambda array: array,
        cuda=types.SimpleNamespace(runtime=types.SimpleNamespace(is_hip=False)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    array, before = ndarray((512, 512), "f4", on_gpu(pattern(MiB), 1)), count("host_bytes")
    received = carried(pair, array)
    assert count("host_bytes") == before and holds(received.data, pattern(MiB))
    assert (received.shape, received.dtype, received.device.id) == ((512, 512), np.float32, 0)
