"""Node.serve() and Peer.call()."""

import asyncio
import threading

import numpy as np
import pytest

import towline
from harness import (
    EAGER,
    LARGE,
    KiB,
    MiB,
    eventually,
    every_path,
    only,
    outcome,
    pattern,
    resident,
    same,
    small_and_large,
    within,
)

IN_FLIGHT = 4096


def serve_echo(side):
    side.node.serve("echo", lambda message: message.data)


@pytest.fixture
def served(node, new_node):
    """A peer that leads to `node`."""
    return new_node().connect(node.listen().address).wait()


@every_path
def test_requests_and_replies_of_every_size_arrive_whole(connected, link):
    peer, other = connected()
    other.run(serve_echo)
    sizes = [0, 1, EAGER, EAGER + 1, LARGE, 9 * MiB + 3, 7]
    calls = [peer.call("echo", pattern(size, size)) for size in sizes]
    for size, reply in zip(sizes, towline.gather(calls).wait(), strict=True):
        assert same(reply, pattern(size, size))
        assert not reply.readonly
    assert bytes(peer.call("echo", [b"a", np.uint8([98]), b""]).wait()) == b"ab"
    assert (peer.stats()["single_copy_bytes"] > 0) == (link == "shm")


def test_plain_handlers_run_in_order_on_the_callback_thread(node, served):
    seen = []
    node.serve("note", lambda m: seen.append((m.size, m.peer, threading.get_ident())))
    sizes = [LARGE, 1, LARGE + 1, 2, 3, LARGE + 2]
    replies = towline.gather([served.call("note", bytes(size)) for size in sizes]).wait()
    assert [len(reply) for reply in replies] == [0] * len(sizes)
    assert [size for size, _, _ in seen] == sizes
    assert {peer for _, peer, _ in seen} == {node.accept().wait()}
    assert threading.get_ident() not in {thread for _, _, thread in seen}


def test_plain_handler_may_reuse_its_reply_buffer(node, served):
    reply = np.zeros(LARGE, np.uint8)
    node.serve("fill", lambda message: reply.fill(message.data[0]) or reply)
    replies = towline.gather([served.call("fill", bytes([n])) for n in range(8)]).wait()
    assert [set(np.unique(np.frombuffer(r, np.uint8))) for r in replies] == [{n} for n in range(8)]


def test_async_handlers_overlap_on_the_loop_that_serves(node, served):
    async def main():
        barrier, loop = asyncio.Barrier(3), asyncio.get_running_loop()

        async def meet(message):
            assert asyncio.get_running_loop() is loop
            async with asyncio.timeout(30):
                await barrier.wait()
            return message.data

        node.serve("meet", meet)
        return await asyncio.gather(*(served.call("meet", bytes([n])) for n in range(3)))

    assert [bytes(reply) for reply in asyncio.run(main())] == [b"\0", b"\1", b"\2"]
    assert outcome(served.call("meet")) is towline.NotFound


@only("shm")
def test_async_handler_serves_on_a_loop_that_starts_tasks_eagerly(node, served):
    def stand_in(loop, coroutine):
        pytest.fail("an eager factory, which Python 3.11 lacks, would have started this at once")

    async def echo(message):
        await asyncio.sleep(0)
        return message.data

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(getattr(asyncio, "eager_task_factory", stand_in))
        try:
            node.serve("echo", echo)
            return await asyncio.gather(*(served.call("echo", b"x", timeout=30) for _ in range(3)))
        finally:
            loop.set_task_factory(None)

    assert [bytes(reply) for reply in asyncio.run(main())] == [b"x"] * 3


@only("shm")
def test_a_handlers_failure_reaches_the_caller_and_serving_goes_on(node, served):
    async def later(message):
        await asyncio.sleep(0)
        return {b"text": "text", b"fine": b"ok"}[bytes(message.data)]

    async def main():
        node.serve("plain", lambda m: {b"text": "text", b"fine": b"ok"}[bytes(m.data)])
        node.serve("async", later)
        for name in "plain", "async":
            with pytest.raises(towline.RemoteError, match=rf"'{name}'.*KeyError: b'x'.*test_calls"):
                await served.call(name, b"x")
            with pytest.raises(towline.RemoteError, match="str is not a buffer"):
                await served.call(name, b"text")
            assert await served.call(name, b"fine") == b"ok"

    asyncio.run(main())


@small_and_large
def test_a_name_that_is_not_served_is_not_found(node, served, size):
    with pytest.raises(towline.NotFound, match="does not serve 'naïve'"):
        served.call("naïve", bytes(size)).wait()
    node.serve("naïve", lambda _: b"first")
    assert served.call("naïve", bytes(size)).wait() == b"first"
    node.serve("naïve", None)
    assert outcome(served.call("naïve", bytes(size))) is towline.NotFound
    node.serve("naïve", lambda _: b"second")
    assert served.call("naïve", bytes(size)).wait() == b"second"


@only("shm")
def test_wrong_arguments_raise_at_the_call(node, served):
    node.serve("taken", print)
    for name in "", "x" * 256, "a\0b":
        with pytest.raises(ValueError, match="name"):
            node.serve(name, print)
        with pytest.raises(ValueError, match="name"):
            served.call(name)
    with pytest.raises(ValueError, match="already"):
        node.serve("taken", print)
    with pytest.raises(TypeError, match="function"):
        node.serve("other", b"reply")
    with pytest.raises(TypeError, match="encode"):
        served.call("taken", "text")
    with pytest.raises(RuntimeError, match="loop"):
        node.serve("other", asyncio.sleep)


@pytest.mark.parametrize("how", ["cancel", "timeout", "close"])
def test_giving_up_cancels_an_async_handler(node, served, how):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def hang(_):
            started.set()
            try:
                await asyncio.Future()
            finally:
                cancelled.set()

        node.serve("hang", hang)
        if how == "timeout":
            seconds = 0.1
            while not started.is_set():  # A call that times out before it has started is dropped.
                with pytest.raises(towline.Timeout):
                    await served.call("hang", timeout=(seconds := 2 * seconds))
        else:
            call = served.call("hang")
            await started.wait()
            call.cancel() if how == "cancel" else served.close()
            with pytest.raises(towline.Cancelled if how == "cancel" else towline.Closed):
                await call
        await cancelled.wait()

    asyncio.run(main())


@small_and_large
def test_a_late_reply_goes_to_nobody_else(node, served, size):
    started, go = threading.Event(), threading.Event()
    seen = []

    def slow(message):
        seen.append(message.data[0])
        started.set()
        go.wait()
        return pattern(size, message.data[0])

    node.serve("slow", slow)
    running, waiting, wanted = (served.call("slow", bytes([n])) for n in range(3))
    started.wait()
    for call in running, waiting:
        call.cancel()
        assert outcome(call) is towline.Cancelled
    served.flush().wait()
    go.set()
    assert same(wanted.wait(), pattern(size, 2))
    assert seen == [0, 2]


@small_and_large
def test_a_call_to_a_frozen_peer_times_out_and_a_killed_one_is_lost(connected, size):
    peer, other = connected()
    other.run(serve_echo)
    other.freeze()
    with within(9):
        assert outcome(peer.call("echo", bytes(size), timeout=0.05)) is towline.Timeout
    other.thaw()
    assert same(peer.call("echo", pattern(size)).wait(), pattern(size))
    other.freeze()
    calls = [peer.call("echo", bytes(size)) for _ in range(3)]
    other.kill()
    assert [outcome(call) for call in [*calls, peer.call("echo")]] == [towline.PeerLost] * 4


@small_and_large
def test_a_reply_outlasts_its_nodes_close(node, served, size):
    async def main():
        async def last(_):
            asyncio.get_running_loop().call_soon(node.close)
            return pattern(size)

        node.serve("last", last)
        assert same(await served.call("last"), pattern(size))
        await served.closed()
        assert outcome(served.call("last")) is towline.PeerClosed

    asyncio.run(main())


def test_calls_go_on_through_a_flood_of_messages(connected):
    """M9."""
    peer, other = connected(unexpected_limit="1MiB")
    other.run(serve_echo)
    sends = [peer.send(bytes(EAGER)) for _ in range(100)]
    for size in 10, LARGE:
        assert same(peer.call("echo", pattern(size)).wait(), pattern(size))
    assert not sends[-1].done()
    towline.gather(sends).cancel()


def serve_stuck(side):
    side.go = threading.Event()

    async def main():
        async def stuck(_):
            side.started += 1
            await go.wait()

        go, side.started = asyncio.Event(), 0
        loop = asyncio.get_running_loop()
        side.release = lambda: loop.call_soon_threadsafe(go.set)
        side.node.serve("stuck", stuck)
        side.go.set()
        await side.peer.closed()

    serve_echo(side)
    threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
    side.go.wait()
    return resident()


@only("shm")
@pytest.mark.parametrize(
    ("size", "count", "admitted"),
    [(1, IN_FLIGHT + 500, IN_FLIGHT), (32 * KiB, 3000, 512), (64 * MiB, 6, 4)],
    ids=["many", "small", "large"],
)
def test_a_flood_of_calls_waits_in_the_caller_and_holds_up_no_other_name(
    connected, size, count, admitted
):
    peer, other = connected()
    before = other.run(serve_stuck)
    request = np.zeros(size, np.uint8)
    calls = towline.gather([peer.call("stuck", request) for _ in range(count)])
    eventually(lambda: other.run(lambda side: side.started) >= admitted, 30)
    assert peer.call("echo", b"by").wait() == b"by"
    assert other.run(lambda side: side.started) == admitted
    assert other.run(lambda _: resident()) - before < admitted * size + 48 * MiB
    other.run(lambda side: side.release() and None)
    assert len(calls.wait()) == count
