"""A result, or an argument of a tell, is what it was when it was handed over."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from cast import Puppet

from harness import MiB
from towline import _core, _objects, actors

SIZE = 2 * MiB


class Spoiler(Puppet):
    """Changes what it has returned at the first chance."""

    def _spoil_soon(self, array):
        asyncio.get_running_loop().call_soon(array.fill, 9)

    def get(self, wrap):
        memory = bytearray([1]) * SIZE
        array = np.ones(SIZE, np.uint8)
        self._spoil_soon(array)
        self._spoil_soon(np.frombuffer(memory, np.uint8))
        return wrap(array, memory)

    @actors.concurrent
    async def get_now(self, wrap):
        return self.get(wrap)

    def items(self, wrap):
        yield self.get(wrap)


async def test_a_result_is_what_it_was_when_the_method_returned(link):
    wraps = [
        lambda array, _: array,
        lambda array, _: array[1:],
        lambda array, _: array.reshape(2, -1).T,
        lambda array, _: actors.Snapshot(array),
        lambda _, memory: memory,
        lambda _, memory: np.frombuffer(memory, np.uint8),
    ]
    async with await actors.start_pool(token=link) as pool:
        ref = await pool.spawn(Spoiler)
        for wrap in wraps:
            streamed = [item async for item in ref.items.stream(wrap)]
            for got in await ref.get(wrap), await ref.get_now(wrap), *streamed:
                assert np.size(got) >= SIZE - 1 and (np.asarray(got) == 1).all()

        ref.hold.tell()
        array = np.ones(SIZE, np.uint8)
        ref.do_now.tell(lambda self, got: self.log.append(int(got.max())), array)
        array.fill(9)
        assert await ref.do_now(lambda self: self.gate.set() or self.log) == ["held", 1]


def test_the_memory_of_a_copy_is_not_reused_while_an_op_has_it(pair):
    def send(value):
        parts = _core._encode(np.full(SIZE - value, value, np.uint8))
        _objects.unshare(parts)
        return pair[0].send(parts)

    for values in range(1, 12), range(12, 0, -1):
        sends = [send(value) for value in values]
        for value, sending in zip(values, sends, strict=True):
            got = _core._decode(pair[1].recv().wait().data)
            assert got.shape == (SIZE - value,) and (got == value).all()
            sending.wait()


def test_an_array_that_is_a_copy_already_is_not_copied_again():
    def copied(make):
        parts = _core._encode(make())
        tracemalloc.start()
        try:
            _objects.unshare(parts)
            return tracemalloc.get_traced_memory()[1] >= SIZE
        finally:
            tracemalloc.stop()

    kept = np.ones(SIZE)
    assert copied(lambda: kept) and copied(lambda: kept[1:])
    assert not copied(lambda: kept[::2])
    assert not copied(lambda: actors.Snapshot(kept))


def test_tensors_are_copied_whatever_holds_their_memory():
    torch = pytest.importorskip("torch")

    def copied(make):
        parts = _core._encode(make())
        before = parts[-1].data_ptr()
        _objects.unshare(parts)
        return parts[-1].data_ptr() != before

    kept, storage, array = torch.ones(SIZE), torch.ones(SIZE).untyped_storage(), np.ones(SIZE)
    assert copied(lambda: kept) and copied(kept.detach) and copied(lambda: kept[1:])
    assert copied(lambda: torch.empty(0).set_(storage))
    assert copied(lambda: torch.from_numpy(array))
