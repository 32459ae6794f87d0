"""Collectives give what NumPy gives."""

import ctypes
import importlib.util
import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from collective_cases import check_every_layout, check_everything, digest_of_rounded_sums

import towline
from harness import MiB, only

pytestmark = pytest.mark.timeout(360)  # These compute for a long time on a busy machine.


def join(children):
    return [child.join() for child in children]


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(size, marks=pytest.mark.tls if size == 3 else pytest.mark.heavy)
        for size in range(1, 9)
    ],
)
def test_every_collective_type_and_operator_agrees_with_numpy(link, ranks, size):
    assert min(join(ranks(size, check_everything, int(link != "shm")))) > 300


@only("shm")
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_layout_of_the_buffers_agrees_with_numpy(link, ranks, size):
    join(ranks(size, check_every_layout))


@pytest.mark.parametrize("places", ["abab", "abbab", "bab"])
def test_ranks_on_two_hosts_agree_with_numpy(network, ranks, places):
    hosts = dict(zip("ab", network.two_hosts(), strict=True))
    children = ranks(len(places), check_everything, 1, hosts=[hosts[place] for place in places])
    assert min(join(children)) > 300


@pytest.mark.heavy
def test_every_rank_and_every_run_get_the_same_bits(link, ranks):
    digests = [digest for _ in range(2) for digest in join(ranks(5, digest_of_rounded_sums))]
    assert len(set(digests)) == 1


@pytest.mark.heavy
def test_64_ranks_reduce_correctly(link, patient, ranks):
    def reduce(_, group):
        for count in [3, 70_000] if link == "shm" else [3, 10_000]:
            data = np.arange(count, dtype=np.int32) * (group.rank + 1)
            group.allreduce(data).wait()
            assert (data == np.arange(count) * (64 * 65 // 2)).all()
        with group.split(group.rank % 3).wait() as third:
            members = np.empty(third.size, np.int64)
            third.allgather(np.array([group.rank]), members).wait()
        return members.tolist()

    assert join(ranks(64, reduce, timeout=300)) == [
        list(range(rank % 3, 64, 3)) for rank in range(64)
    ]


@only("shm")
def test_large_results_are_exact_at_any_alignment(link, ranks):
    def reduce(_, group):
        count = 16 * MiB + 1
        ramp = np.resize(np.arange(41, dtype=np.uint8), 3 * count)
        data, room = ramp * np.uint8(group.rank + 1), np.empty(3 * count + 8, np.uint8)
        for call, size, start, sums in [
            (group.allreduce, 3 * count, 1, ramp),
            (group.reduce_scatter, count, 7, ramp[group.rank * count :][:count]),
        ]:
            room[:] = 255
            call(data, room[start : start + size]).wait()
            assert np.array_equal(room[start : start + size], sums * 6)
            assert room[start - 1] == room[start + size] == 255

    join(ranks(3, reduce))


@only("shm")
def test_more_than_2_to_the_31_elements(link, ranks):
    def reduce(_, group):
        # One mapping, over and over: only its last piece is memory of its own.
        count, piece = 2**31 + 3, 4 * MiB
        data = np.frombuffer(mirrored(count, piece), np.uint8)[:count]
        data[:piece], data[-3:] = 1 << group.rank, [group.rank, 7, 9]
        out = np.frombuffer(mirrored(count, piece), np.uint8)[:count]
        for tag in range(2):
            out[:piece] = out[-3:] = 0
            group.allreduce(data, out, tag=tag).wait()
            assert (out[:piece] == 3).all()
            assert out[-3:].tolist() == [1, 14, 18]

    join(ranks(2, reduce, timeout=300))


def mirrored(size, piece):
    whole = mmap.mmap(-1, size + piece)
    start, memory = np.frombuffer(whole, np.uint8).ctypes.data, towline._core._memfd_create("piece")
    os.ftruncate(memory, piece)
    fixed, word = 0x10, ctypes.c_size_t
    for at in range(start, start + size - piece + 1, piece):
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        ctypes.CDLL(None).mmap(word(at), word(piece), access, flags | fixed, memory, word(0))
    return whole


@only("shm")
def test_tensors_agree_with_torch_in_16_bits(link, spawn, store_url):
    def compare(_):
        import torch

        store = towline.open_store(store_url)
        with ThreadPoolExecutor(2) as threads:
            groups = list(threads.map(lambda rank: towline.Group(store, rank, 2), range(2)))
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
        shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(1))]
        ops = {"sum": torch.add, "product": torch.mul, "min": torch.minimum, "max": torch.maximum}
        for dtype, (op, function) in itertools.product([torch.half, torch.bfloat16], ops.items()):
            data = [every.view(dtype).clone(), shuffled.view(dtype).clone()]
            expected = function(*data)
            towline.gather([g.allreduce(data[g.rank], op=op) for g in groups]).wait()
            for result in data:
                assert ((result == expected) | (result.isnan() & expected.isnan())).all()

    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    spawn(compare).join()
