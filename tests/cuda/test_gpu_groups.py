"""Collectives on GPU memory."""

import numpy as np
import pytest
from gpu_kit import Interface, Memory, Stream, holds, on_gpu, zeros

import towline
from harness import MiB, outcome, pattern


def floats(array):
    return Interface(on_gpu(array), shape=array.shape, typestr="<f4")


def of_rank(rank, count):
    return np.arange(count, dtype=np.float32) % 1000 + rank


def take_part(parent, url, rank, count):
    """Rank 1 keeps its results on the host."""

    def room(count):
        return np.zeros(count, np.float32) if rank == 1 else floats(np.zeros(count, np.float32))

    def has(buffer, expected):
        memory = buffer.memory if isinstance(buffer, Interface) else buffer.view(np.uint8)
        assert holds(memory, expected.astype(np.float32))

    each, half = [of_rank(0, count), of_rank(1, count)], count // 2
    total, mine = each[0] + each[1], slice(rank * half, (rank + 1) * half)
    with towline.Group(towline.open_store(url), rank, 2) as group:
        data = floats(each[rank])
        group.allreduce(data, out := room(count)).wait()
        has(out, total)
        group.reduce(data, out := room(count), root=0).wait()
        has(out, total * (rank == 0))
        group.reduce_scatter(data, out := room(half)).wait()
        has(out, total[mine])
        group.allgather(data, out := room(2 * count)).wait()
        has(out, np.concatenate(each))
        group.gather(data, out := room(2 * count), root=0).wait()
        has(out, np.concatenate(each) * (rank == 0))
        group.scatter(data, out := room(half), root=1).wait()
        has(out, each[1][mine])
        group.all_to_all(data, out := room(count)).wait()
        has(out, np.concatenate([one[mine] for one in each]))
        out = room(count)
        towline.gather([group.send(data, 1 - rank), group.recv(out, 1 - rank)]).wait()
        has(out, each[1 - rank])
        has(data, each[rank])
        group.broadcast(out := floats(each[rank]), root=1).wait()
        has(out, each[1])
        group.allreduce(data).wait()
        has(data, total)


@pytest.fixture
def store():
    with towline.serve_store() as served:
        yield served


@pytest.mark.parametrize("count", [2, MiB + 2], ids=["small", "large"])
def test_every_collective_takes_gpu_memory(link, spawn, store, count):
    for rank in [spawn(take_part, store.url, rank, count) for rank in range(2)]:
        rank.join()


def test_collective_waits_for_its_stream_and_can_time_out(store):
    memory, result, out = on_gpu(zeros(100)), on_gpu(pattern(100)), Memory(100)
    with towline.Group(store, 0, 1) as group:
        group.allreduce(memory, out).wait()
        with Stream() as stream:
            stream.copy(memory, result)
            op = group.allreduce(Interface(memory, stream), out)
            group.barrier(tag=1).wait()
            assert not op.done()
        op.wait()
        assert holds(out, pattern(100))
        with Stream() as stream:
            op = group.allreduce(Interface(memory, stream), timeout=0.01)
            assert outcome(op) is towline.Timeout
