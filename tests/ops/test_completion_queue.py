"""towline.CompletionQueue."""

import select
import weakref

import pytest

import towline


def test_queue_gives_each_ended_op_once_in_the_order_of_their_ends(link):
    with towline.Node() as a, towline.Node() as b:
        to_a, queue = b.connect(a.address).wait(), towline.CompletionQueue()
        receives = [a.recv(tag=tag) for tag in range(3)]
        for op in receives * 2:
            queue.add(op)
        assert queue.take() == select.select([queue], [], [], 0)[0] == []
        for tag in 2, 0:
            to_a.send(b"x", tag=tag).wait()
        taken = []
        while len(taken) < 2:
            assert select.select([queue], [], [], 20)[0]
            taken += queue.take()
        assert taken == [receives[2], receives[0]]
        receives[1].cancel()
        queue.add(receives[0])
        assert queue.take() == [receives[1], receives[0]]
        assert queue.take() == []


def test_queue_keeps_an_op_until_it_is_taken_or_the_queue_is_dropped():
    with towline.Node() as node:
        queue, first, second = towline.CompletionQueue(), node.recv(), node.recv()
        queue.add(first), queue.add(second)
        first.cancel()
        first, second = weakref.ref(first), weakref.ref(second)
        assert queue.take() == [first()]
        assert (first(), second().done()) == (None, False)
        second().cancel()
        with pytest.raises(TypeError, match="takes an op"):
            queue.add(node)
        del queue
        assert second() is None
