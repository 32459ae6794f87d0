"""Ops as asyncio's futures, on its own loop and on uvloop."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import os
import resource
import statistics
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import towline
from harness import LARGE, descriptors, eventually, only, outcome, pattern, same, small_and_large

LOOPS = {"asyncio": asyncio.SelectorEventLoop, "uvloop": uvloop.new_event_loop}
each_loop = pytest.mark.parametrize("new_loop", LOOPS.values(), ids=LOOPS)


def run(new_loop, coroutine):
    """Fails if the loop has anything to complain of."""
    complaints = []
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: complaints.append(context))
        result = runner.run(coroutine)
    assert not complaints
    return result


def on_each_loop(test):
    @functools.wraps(test)
    def plain(new_loop, **fixtures):
        run(new_loop, test(new_loop=new_loop, **fixtures))

    return each_loop(plain)


async def awaiting(op):
    return await op


async def parked(awaitable):
    """A task that has stopped spinning, and that only the op's end will wake."""
    task = asyncio.create_task(awaiting(awaitable))
    while task._fut_waiter is None:
        assert not task.done()
        await asyncio.sleep(0)
    return task


def arrive(pair, *payloads):
    """Blocks the loop until the first peer has these messages."""
    for payload in payloads:
        pair[1].send(payload)
    pair[1].flush().wait()


def drain(peer):
    return [bytes(peer.recv().wait().data) for _ in iter(peer.probe, None)]


@on_each_loop
@small_and_large
async def test_coroutines_on_one_loop_talk(new_loop, link, size):
    async with towline.Node() as a, towline.Node() as b:
        to_a = await b.connect(a.listen().address)
        to_b = await a.accept()
        receive = await parked(to_b.recv())
        assert await to_a.send(pattern(size), tag=7) is None
        message = await receive
        assert (message.tag, message.peer) == (7, to_b)
        assert same(message.data, pattern(size))


@on_each_loop
async def test_await_raises_the_failure_whether_it_comes_early_or_late(new_loop, pair):
    op = pair[0].recv()
    task = await parked(op)
    await pair[1].close()
    for awaitable in (task, op, pair[0].recv()):
        with pytest.raises(towline.PeerClosed):
            await awaitable


@only("shm")
@on_each_loop
async def test_op_is_a_future_of_the_running_loop(new_loop, pair):
    op, calls = pair[0].recv(), []
    assert asyncio.isfuture(op)
    assert asyncio.ensure_future(op) is op
    assert op.get_loop() is asyncio.get_running_loop()

    variable = contextvars.ContextVar("variable")
    variable.set("at the call")
    op.add_done_callback(calls.append)
    op.add_done_callback(lambda op: calls.append(variable.get()))
    variable.set("later")
    assert op.remove_done_callback(calls.append) == 1
    task = await parked(op)
    pair[1].send(b"x")
    assert await task is await op
    assert calls == ["at the call"]
    assert not op.cancelled()


@only("shm")
@each_loop
def test_loop_runs_until_an_op_is_complete(new_loop, pair):
    with contextlib.closing(new_loop()) as loop:
        loop.call_soon(pair[1].send, b"x")
        assert bytes(loop.run_until_complete(pair[0].recv()).data) == b"x"


@only("shm")
@on_each_loop
async def test_cancelling_an_op_does_not_cancel_the_task_that_has_it_in_wait_for(new_loop, pair):
    op = pair[0].recv()
    task = asyncio.create_task(asyncio.wait_for(op, 100))
    await asyncio.sleep(0)
    op.cancel()
    with pytest.raises(towline.Cancelled):
        await task
    assert not task.cancelled() and not op.cancelled()


def test_loops_in_turn_share_one_op_and_leave_nothing(pair):
    async def look(op):
        return (await asyncio.wait([op], timeout=0.001))[0]

    async def finish(op):
        task = await parked(op)
        pair[1].send(b"x")
        await task
        return weakref.ref(asyncio.get_running_loop())

    run(uvloop.new_event_loop, asyncio.sleep(0))  # libuv keeps a pipe for good.
    arrive(pair, b"so does the link, for each direction")
    drain(pair[0])
    gc.collect()
    before, loops = descriptors(), []
    for first in LOOPS.values():
        for second in LOOPS.values():
            op = pair[0].recv()
            assert not run(first, look(op))
            loops.append(run(second, finish(op)))
            assert bytes(op.result().data) == b"x"
    gc.collect()
    assert [loop() for loop in loops] == [None] * 4
    assert descriptors() <= before


def test_loops_on_two_threads_share_one_node(pair):
    async def ping(tag):
        for i in range(200):
            await pair[0].send(bytes([i]), tag=tag)
            assert bytes((await pair[0].recv(tag=tag)).data) == bytes([i])

    with ThreadPoolExecutor(2) as pool:
        pings = [pool.submit(run, loop, ping(tag)) for tag, loop in enumerate(LOOPS.values())]
        for _ in range(400):
            message = pair[1].recv(timeout=60).wait()
            pair[1].send(message.data, tag=message.tag)
    assert [ping.exception() for ping in pings] == [None, None]


@on_each_loop
async def test_asyncio_gathers_and_waits_for_ops(new_loop, pair):
    ops = [pair[0].recv(tag=tag) for tag in range(3)]
    pair[1].send(b"", tag=1)
    done, pending = await asyncio.wait(ops, return_when=asyncio.FIRST_COMPLETED)
    assert (done, pending) == ({ops[1]}, {ops[0], ops[2]})

    pair[1].send(b"", tag=2)
    assert (await next(iter(asyncio.as_completed(pending)))).tag == 2

    results = await asyncio.gather(
        *ops, pair[1].send(b""), pair[1].recv(timeout=0), return_exceptions=True
    )
    assert [message.tag for message in results[:3]] == [0, 1, 2]
    assert (results[3], type(results[4])) == (None, towline.Timeout)


async def under_timeout(op, seconds):
    async with asyncio.timeout(seconds):
        return await op


@on_each_loop
@pytest.mark.parametrize("limit", [asyncio.wait_for, under_timeout])
async def test_asyncio_time_limits_end_the_op_and_lose_nothing(new_loop, pair, limit):
    for seconds in (0, 0.005):
        for op in (pair[0].recv(), pair[0].send(bytes(LARGE))):
            with pytest.raises(TimeoutError) as raised:
                await limit(op, seconds)
            assert type(raised.value) is TimeoutError
            assert isinstance(op.exception(), towline.Cancelled)
    assert asyncio.current_task().cancelling() == 0
    asyncio.get_running_loop().call_soon(pair[1].send, b"x")
    assert bytes((await limit(pair[0].recv(), 60)).data) == b"x"
    await pair[0].flush()  # A cancel does not wait long for the other side.
    assert pair[1].probe() is None


@only("shm")
@on_each_loop
async def test_cancel_of_the_op_is_an_error_and_not_a_cancel_of_its_task(new_loop, pair):
    op = pair[0].recv()
    task = await parked(op)
    op.cancel()
    await asyncio.wait([task])
    assert not task.cancelled()
    assert type(task.exception()) is towline.Cancelled


@on_each_loop
async def test_cancel_of_the_task_reaches_the_op(new_loop, pair):
    op = pair[0].recv()
    task = await parked(op)
    task.cancel("the reason")
    with pytest.raises(asyncio.CancelledError, match="the reason") as raised:
        await task
    assert not isinstance(raised.value, Exception)
    assert task.cancelled()
    assert op.cancelled()
    arrive(pair, b"x")
    assert drain(pair[0]) == [b"x"]


@only("shm")
@on_each_loop
async def test_shield_keeps_a_cancel_from_the_op(new_loop, pair):
    op = pair[0].recv()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.shield(op), 0.001)
    pair[1].send(b"x")
    assert bytes((await op).data) == b"x"


@only("shm")
@on_each_loop
async def test_await_of_an_op_that_is_known_to_be_done_lets_no_cancel_in(new_loop, pair):
    """shield() counts on that: it gives such an op back unprotected."""
    arrive(pair, b"x")
    op = pair[0].recv()
    await pair[0].send(b"")
    time.sleep(0.002)  # Uses up the task's share of this round of the loop.
    asyncio.current_task().cancel()
    assert bytes((await asyncio.shield(op)).data) == b"x"
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(0)
    asyncio.current_task().uncancel()


@on_each_loop
@small_and_large
@pytest.mark.parametrize("seen", [False, True], ids=["unseen", "seen_done"])
async def test_task_cancelled_too_late_puts_its_message_back(new_loop, pair, size, seen):
    for into in (None, bytearray(size), [bytearray(7), bytearray(size)]):
        op = pair[0].recv(into)
        task = await parked(op)
        pair[1].send(pattern(size)).wait()
        arrive(pair, b"second")
        if seen:
            eventually(op.done)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        for piece in into if isinstance(into, list) else [into or bytearray()]:
            piece[:] = bytes(len(piece))
        assert drain(pair[0]) == [bytes(pattern(size)), b"second"]


@only("shm")
@on_each_loop
@pytest.mark.parametrize("gather", [towline.gather, lambda ops: asyncio.gather(*ops)])
@pytest.mark.parametrize("arrived", [0, 2, 3])
async def test_cancelled_gather_puts_back_all_in_order(new_loop, pair, gather, arrived):
    ops = [pair[0].recv() for _ in range(3)]
    task = await parked(gather(ops))
    payloads = [b"a", b"b", b"c"][:arrived]
    arrive(pair, *payloads)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert all(op.done() for op in ops)
    assert drain(pair[0]) == payloads


@on_each_loop
async def test_accept_and_connect_that_are_cancelled_too_late_are_undone(new_loop, node, new_node):
    address, client = node.listen().address, new_node()
    accept = node.accept()
    task = await parked(accept)
    to_node = client.connect(address).wait()
    eventually(accept.done)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert await node.accept(timeout=0) is node.peers[0]

    connect = client.connect(address)
    gathered = asyncio.gather(connect, asyncio.Future())  # From 3.12, a done op alone would end it.
    eventually(connect.done)
    gathered.cancel()
    with pytest.raises(asyncio.CancelledError):
        await gathered
    assert client.peers == [to_node]
    await (await node.accept()).closed()


@on_each_loop
async def test_cancelled_task_ends_only_after_its_op(new_loop, connected):
    peer, other = connected()
    other.freeze()
    # The sender cannot tell whether the frozen receiver has begun to take the message.
    op = peer.send(bytes(LARGE))
    task = await parked(op)
    ended = []
    task.add_done_callback(lambda task: ended.append(op.done()))
    for _ in range(2):
        task.cancel()
        await asyncio.wait([task], timeout=0.01)
    other.thaw()
    await asyncio.wait([task])
    assert task.cancelled()
    assert ended == [True]


@only("shm")
@each_loop
def test_loop_that_ends_leaves_no_receive_behind(new_loop, pair):
    run(new_loop, parked(pair[0].recv()))
    arrive(pair, b"x")
    assert drain(pair[0]) == [b"x"]


@only("shm")
def test_closed_coroutine_ends_its_op(pair):
    op = pair[0].recv()
    coroutine = awaiting(op)
    coroutine.send(None)
    coroutine.close()
    assert type(op.exception()) is towline.Cancelled


@only("shm")
def test_interrupt_inside_the_loop_ends_the_awaited_op(pair):
    class Loop(asyncio.SelectorEventLoop):
        interrupts = 0

        def call_soon(self, *args, **kwargs):
            if self.interrupts:
                self.interrupts -= 1
                raise KeyboardInterrupt
            return super().call_soon(*args, **kwargs)

    async def main():
        await pair[0].flush()
        await asyncio.sleep(0.001)
        op = pair[0].recv()
        asyncio.get_running_loop().interrupts = 1
        with pytest.raises(KeyboardInterrupt):
            await op
        return op

    assert type(run(Loop, main()).exception()) is towline.Cancelled


@only("shm")
def test_await_without_a_spare_descriptor_names_the_cure_and_recovers(link, spawn):
    async def main():
        node = towline.Node()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(lowest_free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        op = node.recv()
        with pytest.raises(towline.LimitExceeded, match="ulimit -n"):
            await op
        assert outcome(op) is towline.Cancelled
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with pytest.raises(towline.Timeout):
            await node.recv(timeout=0.01)

    spawn(lambda parent: asyncio.run(main())).join()


def echo(side):
    while (message := side.peer.recv().wait()).size:
        side.peer.send(message.data).wait()


@pytest.mark.alone
@on_each_loop
@pytest.mark.parametrize("partner", ["coroutine", "process"])
@pytest.mark.tls
async def test_timer_is_on_time_while_coroutines_ping_pong(new_loop, pair, connected, partner):
    trips = 0

    async def bounce(peer):
        nonlocal trips
        while True:
            await peer.send(b"ball")
            await peer.recv()
            trips += 1

    peers = pair
    if partner == "process":
        peer, other = connected()
        other.start(echo)
        peers = [peer]
    tasks = [asyncio.create_task(bounce(peer)) for peer in peers]
    took, busy = [], []
    for _ in range(15):
        start, cpu = time.monotonic(), time.thread_time()
        await asyncio.sleep(0.010)
        took.append(time.monotonic() - start)
        busy.append(time.thread_time() - cpu)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    if partner == "process":
        await peer.send(b"")
        other.hear()
    assert all(task.cancelled() for task in tasks)
    assert trips > 15
    # Any one timer may be late because the kernel ran another process, but never for our work.
    # A virtual machine counts even the time that its host takes away as ours.
    assert sorted(busy)[-2] < 0.015
    assert statistics.median(took) < 0.015


@each_loop
def test_done_callback_added_after_the_end_does_not_overtake_an_earlier_one(new_loop, pair):
    async def main():
        op, seen = pair[0].recv(), asyncio.Queue()
        op.add_done_callback(lambda _: seen.put_nowait("earlier"))
        pair[1].send(b"")
        op.wait()
        op.add_done_callback(lambda _: seen.put_nowait("later"))
        return [await seen.get(), await seen.get()]

    assert run(new_loop, main()) == ["earlier", "later"]
