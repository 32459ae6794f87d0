"""Ops without an event loop: their methods, gathers, errors and `with`."""

import asyncio
import functools
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import towline
from harness import LARGE, eventually, only, outcome, pattern, same, small_and_large, within
from harness.system import QUIET_HOST


def test_pending_op_answers_without_waiting(pair):
    op = pair[0].recv()
    assert not op.done()
    assert repr(op) == "<towline.Op recv pending>"
    for ask in (op.result, op.exception):
        with pytest.raises(asyncio.InvalidStateError, match=r"recv\(\) has not ended.*wait") as e:
            ask()
        assert isinstance(e.value, towline.Error)
    pair[1].send(b"late")
    assert bytes(op.wait().data) == b"late"


def test_op_ends_by_itself_and_keeps_its_result(pair):
    op = pair[0].recv()
    pair[1].send(b"x", tag=3)
    eventually(op.done)
    assert op.exception() is None
    assert op.result().tag == 3
    assert op.result() is op.wait()
    assert op.cancel() is False
    assert op.result().tag == 3
    assert pair[0].probe() is None


@only("shm")
def test_failed_op_keeps_its_exception(pair):
    op = pair[0].recv(bytearray(1))
    pair[1].send(b"long")
    eventually(op.done)
    error = op.exception()
    assert type(error) is towline.Truncated
    assert repr(op) == "<towline.Op recv failed: Truncated>"
    for ask in (op.result, op.wait, op.result):
        with pytest.raises(towline.Truncated) as raised:
            ask()
        assert raised.value is error
        assert len(raised.traceback) == 1


@small_and_large
@pytest.mark.parametrize("error", [towline.Cancelled, towline.Timeout])
def test_receive_that_gave_up_consumes_nothing_and_leaves_its_buffer(pair, error, size):
    into = bytearray(size)
    op = pair[0].recv(into, timeout=0.01 if error is towline.Timeout else None)
    if error is towline.Cancelled:
        assert op.cancel() is True
    assert outcome(op) is error
    pair[1].send(pattern(size))
    assert same(pair[0].recv().wait().data, pattern(size))
    assert not any(into)


@only("shm")
@pytest.mark.parametrize("call", ["recv", "node.recv", "send", "accept", "closed", "gather"])
def test_timeout_ends_the_op_on_time(node, pair, call):
    start = {
        "recv": pair[0].recv,
        "node.recv": node.recv,
        "send": lambda timeout: pair[0].send(bytes(LARGE), timeout=timeout),
        "accept": node.accept,
        "closed": pair[0].closed,
        "gather": lambda timeout: towline.gather([node.recv()], timeout=timeout),
    }[call]
    with within(10, at_least=0.05), pytest.raises(towline.Timeout, match=r"within 0\.05 s"):
        start(timeout=0.05).wait()


@pytest.mark.parametrize("call", ["flush", "node.flush", "close", "node.close"])
@pytest.mark.usefixtures("patient")
def test_timeout_ends_a_wait_for_a_frozen_peer(node, connected, call):
    peer, other = connected()
    other.freeze()
    peer.send(b"x")
    start = getattr(node if "." in call else peer, call.removeprefix("node."))
    with within(10, at_least=0.05), pytest.raises(towline.Timeout):
        start(timeout=0.05).wait()
    other.kill()


def test_timeout_of_zero_takes_what_is_there_and_no_more(pair):
    pair[1].send(b"here")
    eventually(pair[0].probe)
    assert bytes(pair[0].recv(timeout=0).wait().data) == b"here"
    assert outcome(pair[0].recv(timeout=0)) is towline.Timeout


@only("shm")
def test_timeout_expires_while_nobody_waits(pair):
    op = pair[0].recv(timeout=0.01)
    eventually(op.done)
    assert type(op.exception()) is towline.Timeout


@pytest.mark.parametrize("cancel", [False, True])
def test_threads_that_wait_for_one_op_all_get_its_outcome(pair, cancel):
    op, started = pair[0].recv(), threading.Barrier(5)

    def wait():
        started.wait()
        return outcome(op) or op.wait()

    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(wait) for _ in range(4)]
        started.wait()
        op.cancel() if cancel else pair[1].send(b"x")
    assert [wait.result() for wait in waits] == [towline.Cancelled if cancel else op.result()] * 4


@pytest.mark.parametrize("ended", [False, True])
def test_on_done_runs_once_for_each_function_on_another_thread(pair, ended):
    calls, op = queue.SimpleQueue(), pair[0].recv()
    if ended:
        pair[1].send(b"x")
        op.wait()
    for name in "ab":
        op.on_done(lambda op, name=name: calls.put((name, op, op.done(), threading.get_ident())))
    if not ended:
        pair[1].send(b"x")
    # A callback that stalls is overtaken, on another thread.
    first, second = sorted([calls.get(), calls.get()])
    assert (first[:3], second[:3]) == (("a", op, True), ("b", op, True))
    assert threading.get_ident() not in (first[3], second[3])
    pair[0].flush().on_done(lambda op: calls.put("nothing else came"))
    assert calls.get() == "nothing else came"


@only("shm")
def test_on_done_functions_start_in_the_order_in_which_they_were_added(pair):
    op, started = pair[0].recv(), {}
    for name in "abc":
        op.on_done(functools.partial(started.setdefault, name))  # It never lets go of the GIL.
    pair[1].send(b"x")
    eventually(lambda: len(started) == 3)
    assert list(started) == ["a", "b", "c"]


@only("shm")
def test_on_done_sees_a_failure(pair):
    errors = queue.SimpleQueue()
    pair[0].recv(timeout=0).on_done(lambda op: errors.put(op.exception()))
    assert type(errors.get()) is towline.Timeout


def test_on_done_may_start_and_wait_for_ops(pair):
    def echo(op):
        if not op.exception():
            pair[0].send(op.result().data).wait()
            pair[0].recv().on_done(echo)

    pair[0].recv().on_done(echo)
    for i in range(100):
        pair[1].send(bytes([i]))
        assert bytes(pair[1].recv().wait().data) == bytes([i])


@small_and_large
def test_ops_that_nobody_keeps_run_on(pair, size):
    into = bytearray(size)
    pair[0].recv(into)
    pair[1].send(pattern(size))
    eventually(lambda: same(into, pattern(size)))


def test_gather_gives_results_in_the_order_of_its_ops(pair):
    receives = [pair[0].recv(tag=tag) for tag in range(50)]
    sends = [pair[1].send(pattern(tag * 2000), tag=tag) for tag in reversed(range(50))]
    results = towline.gather(op for op in receives + sends).wait()
    assert results == [op.result() for op in receives] + [None] * 50
    assert all(same(results[tag].data, pattern(tag * 2000)) for tag in range(50))


@only("shm")
def test_gather_takes_no_ops_ended_ops_repeats_and_gathers(pair):
    assert towline.gather([]).result() == []
    sent, receive = pair[1].send(b"x"), pair[0].recv(tag=1)
    sent.wait()
    nested = towline.gather([sent, towline.gather((receive, receive)), towline.gather([])])
    assert not nested.done()
    pair[1].send(b"y", tag=1)
    assert nested.wait() == [None, [receive.result()] * 2, []]


def test_gather_that_fails_cancels_the_rest_and_raises_that_failure(pair):
    ops = [pair[0].recv(tag=1), pair[0].recv(bytearray(1), tag=2), pair[1].recv()]
    gathered = towline.gather(ops)
    pair[1].send(b"long", tag=2)
    with pytest.raises(towline.Truncated) as raised:
        gathered.wait()
    assert raised.value is ops[1].exception()
    assert raised.value.size == 4
    assert type(ops[0].exception()) is type(ops[2].exception()) is towline.Cancelled


@pytest.mark.parametrize("error", [towline.Cancelled, towline.Timeout])
def test_gather_that_gives_up_ends_after_its_ops_which_keep_their_results(pair, error):
    ops = [pair[0].recv(), pair[0].recv(), pair[0].send(bytes(LARGE))]
    pair[1].send(b"one")
    eventually(ops[0].done)
    gathered = towline.gather(ops, timeout=0.01 if error is towline.Timeout else None)
    if error is towline.Cancelled:
        gathered.cancel()
    assert outcome(gathered) is error
    assert bytes(ops[0].result().data) == b"one"
    assert type(ops[1].exception()) is type(ops[2].exception()) is towline.Cancelled
    pair[0].flush().wait()  # A cancel does not wait long for the other side.
    assert pair[1].probe() is None


@only("shm")
def test_gather_frees_the_buffers_of_its_ops(pair):
    data, into = pattern(LARGE).copy(), bytearray(1)
    watch = weakref.ref(data)
    gathered = towline.gather([pair[0].send(data), pair[0].recv(into)], timeout=0)
    del data
    assert outcome(gathered) is towline.Timeout
    assert watch() is None
    into.clear()  # A bytearray that is lent out refuses.


ERRORS = {
    "Error": set(),
    "PeerLost": {ConnectionError},
    "PeerClosed": {towline.PeerLost, ConnectionError},
    "ConnectError": {ConnectionError},
    "Timeout": {TimeoutError},
    "AuthError": set(),
    "Cancelled": set(),
    "Closed": set(),
    "Truncated": set(),
    "NotFound": set(),
    "OutOfBounds": set(),
    "AccessDenied": set(),
    "LimitExceeded": set(),
    "Mismatch": set(),
    "RemoteError": set(),
    "Unsupported": set(),
}


@pytest.mark.parametrize("name", ERRORS)
def test_error_has_its_bases_and_no_others(name):
    error = getattr(towline, name)
    bases = set(error.__mro__) - {OSError, Exception, BaseException, object}
    assert bases == {error, towline.Error, *ERRORS[name]}
    assert issubclass(error, Exception)
    assert name in towline.__all__
    copy = pickle.loads(pickle.dumps(error("the cause")))
    assert (type(copy), str(copy)) == (error, "the cause")


def use_with(thing, body):
    with thing as given:
        body(given)


def use_async_with(thing, body):
    async def main():
        async with thing as given:
            body(given)

    asyncio.run(main())


both_blocks = pytest.mark.parametrize("use", [use_with, use_async_with])


@both_blocks
def test_block_closes_a_listener_a_peer_and_a_node(node, pair, new_node, use):
    listener, given = node.listen(QUIET_HOST), []
    use(listener, given.append)
    assert outcome(new_node().connect(listener.address)) is towline.ConnectError

    use(pair[0], lambda peer: given.append(peer) or peer.send(b"last"))
    assert not pair[0].alive
    assert bytes(pair[1].recv(timeout=0).wait().data) == b"last"

    accept = node.accept()
    use(node, given.append)
    assert type(accept.exception()) is towline.Closed
    assert given == [listener, pair[0], node]


@only("shm")
@both_blocks
@pytest.mark.parametrize("body_fails", [False, True])
def test_close_that_fails_is_raised_unless_the_block_did(impatient, use, body_fails):
    peer, other = impatient(lambda node, peer, other: (peer, other))

    def body(peer):
        other.freeze()
        peer.send(b"x")
        if body_fails:
            raise KeyError

    with pytest.raises(KeyError if body_fails else (towline.Timeout, towline.PeerLost)):
        use(peer, body)
    assert not peer.alive
