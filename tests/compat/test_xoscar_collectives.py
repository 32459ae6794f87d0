"""xoscar's collectives for actors, between three sub-pools."""

import asyncio
import os

import numpy as np
import pytest
import xoscar as xo
from ports import free_port
from xoscar import collective
from xoscar.collective.common import CollectiveReduceOp as Op
from xoscar_actors import Counter
from xoscar_kit import create, module_environment, on_loop, shared_pool

environment = module_environment()
pool = shared_pool(3)


@pytest.fixture(scope="module")
@on_loop
async def on_each(pool):
    """`on_each(function, *args)` gives each rank's `await function(rank, *args)`."""

    async def join(self, port):
        os.environ.update(COLLECTIVE_MASTER_IP="127.0.0.1", COLLECTIVE_MASTER_PORT=str(port))
        if self.value == 0:
            await collective.init_process_group(0, 3, address=self.address)
        else:
            os.environ["COLLECTIVE_RANK_ADDRESS"] = self.address
            await collective.init_process_group(self.value, 3, "gloo")

    refs = [await create(pool, rank + 1, Counter, rank) for rank in range(3)]
    port = free_port()
    await asyncio.gather(*(ref.run(join, port) for ref in refs))
    return lambda function, *args: asyncio.gather(
        *(ref.run(lambda self: function(self.value, *args)) for ref in refs)
    )


@on_loop
async def test_each_process_has_a_rank_actor(pool, on_each):
    for rank, address in enumerate(pool.sub_processes):
        ref = await xo.actor_ref(address, "RankActor")
        assert (await ref.rank(), await ref.world(), await ref.backend()) == (rank, 3, "gloo")
    assert collective.RankActor.default_uid() == "RankActor"
    assert collective.core.allreduce is collective.allreduce


@on_loop
async def test_process_without_a_rank_or_a_meeting_place_is_told_so(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "COLLECT" not in k})
    data = np.zeros(1)
    for call in (
        collective.init_process_group(0, 1),
        collective.new_group([0]),
        collective.allreduce(data, data),
    ):
        with pytest.raises(RuntimeError):
            await call
    async with await xo.create_actor_pool("127.0.0.1", 0) as alone:
        with pytest.raises(ValueError):
            await collective.init_process_group(0, 1, address=alone.external_address)


def test_operators_are_those_of_gloo():
    gloo = collective.xoscar_pygloo.ReduceOp.__members__
    assert {op.name: int(op) for op in Op} == {name: int(op) for name, op in gloo.items()}


@pytest.mark.parametrize(
    "op, expected",
    [(Op.SUM, [6, 12]), (Op.PRODUCT, [6, 48]), (Op.MIN, [1, 2]), (Op.MAX, [3, 6])],
    ids=["sum", "product", "min", "max"],
)
@on_loop
async def test_reductions(on_each, op, expected):
    async def combine(rank):
        data = np.array([1, 2], np.float32) * (rank + 1)
        everyone, root_only = np.zeros_like(data), np.zeros_like(data)
        await collective.allreduce(data, everyone, op, 1)
        await collective.reduce(data, root_only, op, 1, 2)
        return everyone.tolist(), root_only.tolist()

    results = await on_each(combine)
    assert [everyone for everyone, _ in results] == [expected] * 3
    assert results[1][1] == expected


@on_loop
async def test_gathers_scatter_and_broadcast_fill_arrays_in_place(on_each):
    async def move(rank):
        mine = np.array([rank, -rank], np.int32)
        everyone, gathered = np.zeros((2, 3), np.int32, order="F"), np.zeros((3, 2), np.int32)
        piece, copy = np.zeros(2, np.int32), np.zeros(2, np.int32)
        await collective.allgather(mine, everyone)
        await collective.gather(mine, gathered, root=2)
        await collective.broadcast(mine if rank == 1 else None, copy, root=1)
        await collective.scatter([mine + 10 * i for i in range(3)], piece, root=1)
        return [array.tolist() for array in (everyone, gathered, piece, copy)]

    everyone, gathered, pieces, copies = zip(*await on_each(move), strict=True)
    assert everyone == ([[0, 1, 2], [0, -1, -2]],) * 3
    assert gathered[2] == [[0, 0], [1, -1], [2, -2]]
    assert pieces == ([1, -1], [11, 9], [21, 19])
    assert copies == ([1, -1],) * 3


@on_loop
async def test_alltoall_and_reduce_scatter(on_each):
    async def exchange(rank):
        data = np.arange(6, dtype=np.int64) + 10 * rank
        blocks, run = np.zeros(6, np.int64), np.zeros(rank + 1, np.int64)
        await collective.alltoall(data, blocks)
        await collective.reduce_scatter(data, run, [1, 2, 3])
        return blocks.tolist(), run.tolist()

    assert await on_each(exchange) == [
        ([0, 1, 10, 11, 20, 21], [30]),
        ([2, 3, 12, 13, 22, 23], [33, 36]),
        ([4, 5, 14, 15, 24, 25], [39, 42, 45]),
    ]


@on_loop
async def test_new_group_renumbers_its_ranks_in_order(on_each):
    async def among_two(rank):
        everyone, name = await collective.new_group([2, 0, 1]), await collective.new_group([2, 0])
        data = np.array([rank], np.int32)
        if name:
            await collective.broadcast(data.copy(), data, root=1, group_name=name)
        return everyone, name, name == await collective.new_group([0, 2]), int(data[0])

    everyone, names, repeatable, values = zip(*await on_each(among_two), strict=True)
    assert everyone == ("default",) * 3 and all(repeatable)
    assert names[1] is None and names[0] == names[2] not in (None, "default")
    assert values == (2, 1, 2)


@pytest.mark.parametrize("ranks", [[0, 0], [3], [-1]])
@on_loop
async def test_new_group_refuses_wrong_ranks(on_each, ranks):
    with pytest.raises(AssertionError):
        await on_each(lambda rank: collective.new_group(ranks))


@pytest.mark.ours
@on_loop
async def test_array_that_cannot_be_filled_in_place_is_refused(on_each):
    with pytest.raises(ValueError, match="contiguous"):
        await on_each(lambda rank: collective.allreduce(np.zeros(2), np.zeros(4)[::2]))


@pytest.mark.ours
@pytest.mark.parametrize("odd", [np.zeros(2, np.int64), np.zeros(1)], ids=["dtype", "size"])
@on_loop
async def test_scatter_neither_converts_nor_cuts_its_items_anew(on_each, odd):
    items = [np.zeros(2), odd, np.zeros(4 - odd.size)]
    with pytest.raises(ValueError, match="one dtype and size"):
        await on_each(lambda rank: collective.scatter(items, np.zeros(2), root=rank))


@pytest.mark.ours
@on_loop
async def test_death_of_a_rank_is_a_runtime_error():
    async def sum_up(self):
        await collective.allreduce(np.ones(1), total := np.zeros(1))
        return total[0]

    env = {"COLLECTIVE_MASTER_IP": "127.0.0.1", "COLLECTIVE_MASTER_PORT": str(free_port())}
    async with await xo.create_actor_pool(
        "127.0.0.1", 2, envs=[env] * 2, auto_recover=False
    ) as two:
        refs = [await create(two, index, Counter) for index in (1, 2)]
        joins = [collective.init_process_group(i, 2, address=r.address) for i, r in enumerate(refs)]
        await asyncio.gather(*joins)
        assert await asyncio.gather(*(ref.run(sum_up) for ref in refs)) == [2, 2]
        await xo.kill_actor(refs[1])
        with pytest.raises(RuntimeError, match="rank 1"):
            await refs[0].run(sum_up)
