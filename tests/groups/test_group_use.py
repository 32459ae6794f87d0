"""Groups in everyday use. Most ranks here are threads, which is cheap and shares nothing more."""

import array
import asyncio
import gc

import numpy as np
import pytest
from threaded import each, form, sums

import towline
from harness import LARGE, descriptors, eventually, only, outcome, pattern, same


@pytest.fixture
def trio(link):
    groups = form(3, timeout=60)
    yield groups
    each(groups, lambda group: group.close())


def test_collectives_advance_while_nobody_waits(trio):
    data = np.ones((3, 500_000), np.float32)
    ops = [group.allreduce(data[group.rank]) for group in trio]
    eventually(lambda: all(op.done() for op in ops))
    assert (data == 3).all()


def test_many_in_flight_keep_their_order(trio):
    data = np.ones((3, 20_000), np.int64)
    ops = []
    for group in trio:
        own = data[group.rank]
        for turn in range(10):
            ops += [group.allreduce(own), group.broadcast(own[:5], root=turn % 3), group.barrier()]
    towline.gather(ops).wait()
    assert (data == 3**10).all()


def test_different_tags_may_start_in_any_order(trio):
    tags = [0, 1, 2, 2**64 - 1]
    data = np.ones((3, 4, 100_000), np.int32) * np.arange(4, dtype=np.int32)[:, None]
    ops = []
    for group in trio:
        for place in np.random.default_rng(group.rank).permutation(4):
            ops.append(group.allreduce(data[group.rank, place], tag=tags[place]))
    towline.gather(ops).wait()
    assert (data == np.arange(4)[:, None] * 3).all()


def test_ops_can_be_awaited(trio):
    async def be_rank(group):
        data = np.ones(3)
        await group.allreduce(data)
        async with await group.split(0) as child:
            await child.allreduce(data)
        return data.tolist()

    async def main():
        return await asyncio.gather(*map(be_rank, trio))

    assert asyncio.run(main()) == [[9, 9, 9]] * 3


@pytest.mark.parametrize("size", [0, 100, LARGE])
def test_recv_matches_rank_and_tag_and_gives_the_sender(trio, size):
    a, b, c = trio
    sends = [
        sender.send(pattern(size, 10 * sender.rank + tag), 1, tag=tag)
        for sender in (a, c)
        for tag in (0, 7)
    ]
    into = bytearray(size)
    for rank, tag, sender in [(2, 7, 2), (None, 7, 0), (0, 0, 0), (None, 0, 2)]:
        assert b.recv(into, rank, tag=tag).wait() == sender
        assert same(into, pattern(size, 10 * sender + tag))
    towline.gather(sends).wait()


def test_messages_keep_their_order_while_their_connection_opens(trio):
    a, b, _ = trio
    boxes = np.zeros((2, 50, 1), np.int64)
    ops = []
    for number in range(50):
        for group in (a, b):
            other = 1 - group.rank
            ops.append(group.send(np.array([number]), other))
            ops.append(group.recv(boxes[group.rank, number], None if number % 2 else other))
    towline.gather(ops).wait()
    assert (boxes[..., 0] == np.arange(50)).all()


def test_failed_recv_loses_no_message_and_breaks_nothing(trio):
    a, b, _ = trio
    with pytest.raises(towline.Timeout, match=r"recv \(tag 0\).*Check that rank 0 does"):
        b.recv(bytearray(5), 0, timeout=0.01).wait()
    a.send(b"hello", 1).wait()
    with pytest.raises(towline.Truncated, match="from rank 0") as caught:
        b.recv(bytearray(2)).wait()
    assert caught.value.size == 5

    async def cancel_too_late():
        op = b.recv(bytearray(5))
        task = asyncio.ensure_future(asyncio.wait_for(op, 10))
        eventually(op.done)
        op.cancel("as a task does")
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_too_late())
    into = [bytearray(2), bytearray(3)]
    assert b.recv(into).wait() == 0
    assert b"".join(into) == b"hello"
    assert sums(trio) == [3] * 3


def test_messages_of_a_rank_that_has_left_can_still_be_received(trio):
    a, b, c = trio
    a.send(b"x", 1).wait()
    a.close().wait()
    assert b.recv(bytearray(1), 0).wait() == 0
    with pytest.raises(towline.PeerClosed, match="rank 0 has left"):
        b.recv(bytearray(1), 0).wait()
    anyone = b.recv(bytearray(1))
    c.send(b"y", 1).wait()
    assert anyone.wait() == 2
    c.close().wait()
    assert outcome(b.recv(bytearray(1))) is towline.PeerClosed


def test_split_orders_by_key_and_outlives_its_parent(link):
    groups = form(6)
    colors, keys = [5, 0, 5, None, 5, 0], [2, 0, -1, 0, 2, 0]
    children = each(groups, lambda group: group.split(colors[group.rank], keys[group.rank]))
    each(groups, lambda group: group.close())
    assert [child and (child.rank, child.size) for child in children] == [
        (1, 3), (0, 2), (0, 3), None, (2, 3), (1, 2)
    ]  # fmt: skip
    fives = [children[rank] for rank in (2, 0, 4)]
    assert sums(fives) == [3] * 3
    assert sums([children[1], children[5]]) == [1] * 2
    pair = each(fives, lambda group: group.split(min(group.rank, 1)))[1:]
    assert sums(pair) == [1] * 2


def test_close_ends_pending_and_later_ops(link, trio):
    a, b, c = trio
    if link == "rdma":  # There, a connect that a close cuts short may pass for a loss.
        for other in b, c:
            towline.gather([a.send(b"x", other.rank), other.recv(bytearray(1), 0)]).wait()
    ops = [a.allreduce(np.ones(500_000)), a.barrier(), a.barrier(tag=1), a.recv(bytearray(1), 1)]
    ops += [a.send(pattern(LARGE), 2), a.split(0), a.recv(bytearray(1))]
    a.close().wait()
    assert all(op.done() for op in ops)
    ops += [a.barrier(), a.split(0), a.shrink(), a.send(b"", 1)]
    assert {outcome(op) for op in ops} == {towline.Closed}
    a.close().wait()
    with pytest.raises(towline.PeerClosed, match="rank 0 has left the group"):
        b.barrier(tag=2).wait()


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)  # RDMA may drop the goodbye.
def test_rank_that_closes_in_mid_connect_has_left_and_is_not_lost(node):
    for polls in range(10):
        a, b = form(2, node=node)
        op = a.recv(bytearray(1), 1)
        for _ in range(polls):
            op.poll()
        a.close().wait()
        assert outcome(b.barrier()) is towline.PeerClosed
        b.close().wait()


def test_groups_leave_a_shared_node_to_its_program(node):
    anything, anyone = node.recv(), node.accept()
    a, b = form(2, node=node)
    sent = a.send(b"ours", 1)
    each([a, b], lambda group: group.allreduce(np.ones(100_000), tag=1))
    sent.wait()
    assert node.peers == []
    assert node.probe() is None
    assert not anything.done()
    assert not anyone.done()
    assert b.recv(bytearray(4)).wait() == 0
    each([a, b], lambda group: group.close())
    node.connect(node.address).wait().send(b"theirs").wait()
    assert bytes(anything.wait().data) == b"theirs"


def test_stats_count_collectives_and_name_the_rank_that_one_waits_for(node):
    a, b = form(2, node=node)
    assert a.node is node
    each([a, b], lambda group: group.allreduce(np.ones(5)))
    first, _ = a.allreduce(np.ones(3), tag=7), a.barrier(tag=7)
    stats = a.stats()
    assert [(op["kind"], op["tag"], op["size"], op["peer"]) for op in stats.pop("pending")] == [
        ("allreduce", 7, 24, "rank 1"),
        ("barrier", 7, 0, None),
    ]
    assert stats == {
        "collectives": 1,
        "collective_bytes": 40,
        "pending_collectives": 2,
        "connections": 1,
        "ranks_gone": 0,
        "broken": 0,
    }
    b.close().wait()
    assert outcome(first) is towline.PeerClosed
    assert [a.stats()[key] for key in ("connections", "ranks_gone", "broken")] == [0, 1, 1]


def test_closing_the_node_closes_its_groups(node):
    a, _ = form(2, node=node)
    op = a.barrier()
    node.close().wait()
    assert outcome(op) is towline.Closed


@pytest.mark.parametrize("polls", [0, 1, 3])
def test_closing_the_node_ends_a_collective_in_the_middle_of_a_large_step(new_node, polls):
    node = new_node()
    [group] = form(1, node=node)
    out = np.zeros(8 << 20)
    op = group.allreduce(np.ones(8 << 20), out)
    for _ in range(polls):
        op.poll()
    node.close(abort=True).wait()
    assert op.done()
    assert outcome(op) is towline.Closed or out.all()


@only("shm")
def test_mismatch_in_a_large_step_in_shared_memory_is_explained(link):
    def gather(group):
        data = np.ones(50_000 + (group.rank == 4))
        return group.gather(data, np.ones(250_000) if group.rank == 0 else None)

    ops = [gather(group) for group in form(5)]
    with pytest.raises(towline.Mismatch, match="rank 4 sends 50001 elements to rank 0"):
        ops[0].wait()


def test_groups_that_are_closed_or_dropped_leave_nothing_behind(node):
    def cycle():
        groups = form(3, node=node)
        children = each(groups, lambda group: group.split(0))
        assert sums(children) == [3] * 3
        each(children, lambda group: group.close())

    cycle()
    gc.collect()
    before = descriptors()
    for _ in range(5):
        cycle()
    eventually(lambda: descriptors() <= before)
    eventually(lambda: node.stats()["pending"] == [])


@only("shm")
def test_any_object_with_set_get_and_add_serves_as_a_store_again_and_again(link):
    class Plain(towline.Store):
        def __init__(self):
            self.values = {}

        def set(self, key, value, *, ttl=None):
            assert ttl is None
            self.values[key] = value

        def get(self, key, *, timeout=0):
            if key not in self.values:
                raise towline.NotFound(key)
            return self.values[key]

    store = Plain()
    first, second = form(3, store, name="a/b *\n"), form(2, store, name="a/b *\n")
    assert (sums(first), sums(second)) == ([3] * 3, [1] * 2)


@only("shm")
def test_all_kinds_of_buffers_work(trio):
    numbers = [array.array("d", [1.5]) for _ in trio]
    each(trio, lambda group: group.allreduce(numbers[group.rank], op=" Sum "))
    assert {item[0] for item in numbers} == {4.5}

    texts = [b"root", bytearray(4), memoryview(bytearray(4))]
    each(trio, lambda group: group.broadcast(texts[group.rank]))
    assert set(map(bytes, texts)) == {b"root"}

    whole, outs = np.arange(6) * (1 + 2j), np.zeros((3, 6), complex)
    parts = np.split(whole, [1, 1])
    each(trio, lambda g: g.allgather(parts[g.rank], outs[g.rank], counts=np.array([1, 0, 5])))
    assert (outs == whole).all()


@only("shm")
def test_wrong_arguments_raise_at_the_call_and_break_nothing(trio):
    group, floats = trio[0], np.ones(6, np.float32)
    for kind, words, call in [
        (ValueError, "op must be", lambda: group.allreduce(floats, op="mean")),
        (ValueError, "algorithm must be", lambda: group.allreduce(floats, algorithm="tree")),
        (ValueError, "band works on integers", lambda: group.allreduce(floats, op="band")),
        (ValueError, "bool has no average", lambda: group.allreduce(np.ones(1, bool), op="avg")),
        (TypeError, "complex128", lambda: group.allreduce(np.ones(1, complex))),
        (TypeError, "byte order", lambda: group.allreduce(np.ones(1, ">f4"))),
        (TypeError, "float32 and `out` float64", lambda: group.allreduce(floats, np.ones(6))),
        (ValueError, "6 elements, but `out` has 3", lambda: group.allreduce(floats, floats[:3])),
        (ValueError, "read-only", lambda: group.allreduce(b"abc")),
        (ValueError, "contiguous", lambda: group.allreduce(floats[::2])),
        (TypeError, "not a list", lambda: group.allreduce([floats])),
        (ValueError, "root is 3", lambda: group.broadcast(bytearray(1), root=3)),
        (ValueError, "share equally", lambda: group.allgather(floats[:1], floats[:4])),
        (ValueError, "add up to 3", lambda: group.scatter(floats, floats[:1], counts=[1, 1, 1])),
        (ValueError, "2 entries", lambda: group.scatter(floats, floats[:1], counts=[1, 5])),
        (ValueError, "a count", lambda: group.scatter(floats, floats[:1], counts=[1, -1, 6])),
        (TypeError, "'out' on the root", lambda: group.gather(floats)),
        (ValueError, "another rank", lambda: group.send(b"", 0)),
        (ValueError, "None for any", lambda: group.recv(floats, -1)),
        (ValueError, "color must be", lambda: group.split(-1)),
        (ValueError, "timeout", lambda: group.barrier(timeout=-1)),
        (ValueError, "rank is 2", lambda: form_one(2, 2)),
        (ValueError, "1 to 65536 ranks", lambda: form_one(0, 0)),
        (ValueError, "name has 1 to 256", lambda: form_one(0, 1, name="")),
        (TypeError, "rank must be an integer", lambda: form_one("0", 1)),
        (TypeError, "node must be", lambda: form_one(0, 1, node="here")),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert sums(trio) == [3] * 3


def form_one(rank, size, **options):
    return towline.Group(towline.open_store("memory://"), rank, size, **options)
