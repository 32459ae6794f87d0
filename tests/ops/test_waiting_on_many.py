"""op.wait(timeout), towline.first() and node.recv_object()."""

import asyncio
import queue
import random
import weakref

import pytest

import towline
from harness import LARGE, outcome, pattern, same, within


@pytest.mark.parametrize("seconds", [0, 0.01, 0.25])
def test_wait_that_expires_leaves_the_op_running(pair, seconds):
    op = pair[0].recv()
    with (
        within(10, at_least=seconds),
        pytest.raises(TimeoutError, match=r"recv.*runs on") as caught,
    ):
        op.wait(seconds)
    assert type(caught.value) is TimeoutError
    pair[1].send(b"late")
    assert bytes(op.wait(timeout=60).data) == b"late"
    assert op.wait(0) is op.wait(None)


def test_wait_expires_in_a_callback_too(pair):
    pending, caught = pair[0].recv(tag=1), queue.Queue()

    def callback(_):
        for seconds in (0, 0.01):
            try:
                pending.wait(seconds)
            except TimeoutError:
                caught.put(seconds)

    pair[0].send(b"").on_done(callback)
    assert [caught.get(), caught.get()] == [0, 0.01]


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), ("1", TypeError)])
def test_wait_refuses_a_bad_timeout(pair, timeout, error):
    with pytest.raises(error, match="0 or more seconds"):
        pair[0].recv().wait(timeout)


def test_first_gives_each_op_as_it_ends_on_either_node(pair):
    ops = {pair[tag % 2].recv(tag=tag): tag for tag in range(20)}
    for tag in random.Random(1).sample(range(20), 20):
        first = towline.first(ops)
        assert not first.done()
        pair[1 - tag % 2].send(b"x", tag=tag)
        assert ops.pop(first.wait()) == tag


def test_first_is_the_one_that_ended_first_and_not_the_earliest_in_the_list(pair):
    ops = [pair[0].recv(tag=0), pair[0].recv(tag=1)]
    first = towline.first(ops)
    pair[1].send(b"", tag=1)
    pair[1].send(b"", tag=0)
    towline.gather(ops).wait()
    assert first.wait() is ops[1]
    assert towline.first(ops).wait() is ops[0]


def test_first_gives_an_op_that_failed_and_does_not_raise(pair):
    ops = [pair[0].recv(), pair[1].recv(timeout=0.01)]
    assert outcome(towline.first(ops).wait()) is towline.Timeout
    assert not ops[0].done()


def test_first_that_is_cancelled_or_times_out_leaves_its_ops_running(pair):
    ops = [pair[0].recv(), pair[1].recv()]

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(towline.first(ops), 0.01)
        assert outcome(towline.first(ops, timeout=0.01)) is towline.Timeout
        pair[0].send(b"kept")
        return await towline.first(ops)

    assert asyncio.run(main()) is ops[1]
    assert bytes(ops[1].result().data) == b"kept"
    assert not ops[0].done()


def test_first_nests_with_gather_and_is_freed_while_its_other_ops_run(pair):
    idle, both = pair[0].recv(tag=9), towline.gather([pair[0].send(b"x"), pair[1].recv()])
    first = towline.first([idle, both])
    assert towline.gather([first]).wait() == [both]
    gone = weakref.ref(both)
    del first, both
    assert gone() is None


def test_first_refuses_what_is_no_list_of_ops(pair):
    with pytest.raises(ValueError, match="at least one"):
        towline.first([])
    with pytest.raises(TypeError, match=r"first\(\[a, b\]\)"):
        towline.first(pair[0].recv())
    with pytest.raises(TypeError, match=r"item 0 is of type int.*asyncio.wait"):
        towline.first([1])


def test_node_receives_objects_from_many_peers_and_names_each(node, connected):
    workers = [connected() for _ in range(3)]
    for number, (_, other) in enumerate(workers):
        other.start(lambda side, n=number: side.peer.send_object([n, pattern(LARGE, n)]).wait())
    received = [node.recv_object().wait() for _ in workers]
    assert sorted(number for (number, _), _ in received) == [0, 1, 2]
    for (number, array), peer in received:
        assert peer is workers[number][0]
        assert same(array, pattern(LARGE, number))
        workers[number][1].hear()


@pytest.mark.parametrize("tag", [None, 5])
@pytest.mark.parametrize("posted", ["before", "after"])
def test_node_passes_over_the_objects_of_untrusted_peers(link, new_node, tag, posted):
    node = new_node(token="ours", allow_anyone=True)
    address = node.listen().address
    from_stranger = new_node(token="theirs", allow_anyone=True).connect(address).wait()
    stranger = node.accept().wait()
    from_friend = new_node(token="ours").connect(address).wait()
    friend = node.accept().wait()

    ops = [node.recv_object(tag=tag) for _ in range(2 if posted == "before" else 0)]
    for peer, text in (from_stranger, "stranger"), (from_friend, "one"), (from_friend, "two"):
        peer.send_object(text, tag=5).wait()
        peer.flush().wait()
    ops = ops or [node.recv_object(tag=tag) for _ in range(2)]
    assert towline.gather(ops).wait() == [("one", friend), ("two", friend)]
    assert outcome(node.recv_object(timeout=0.01)) is towline.Timeout
    assert node.recv().wait().peer is stranger
