"""Starway's tags, buffers, futures and callbacks."""

import asyncio
import ctypes
import gc
import mmap
import queue
import time
import weakref

import numpy as np
import pytest
import uvloop
from starway import Client, Server
from starway_kit import (
    EXACT,
    HOST,
    LARGE,
    PATIENCE,
    SMALL,
    Pair,
    blank,
    both_directions,
    both_sizes,
    both_styles,
    close,
    connect,
    listen,
    stays_pending,
)

import towline
from harness import GiB, MiB, eventually, pattern, same


@pytest.mark.parametrize("layers", ["all", pytest.param("tcp", marks=pytest.mark.ours)])
@both_styles
@both_directions
async def test_bytes_land_in_the_callers_array(monkeypatch, layers, style, to):
    monkeypatch.setenv("UCX_TLS", layers)
    async with Pair(style) as pair:
        send, recv = pair.towards(to)
        for size in (0, 1, SMALL, 40_000, LARGE):
            data, into = pattern(size), np.full(size + 9, 0xEE, np.uint8)
            results = await asyncio.gather(recv(into, 7, EXACT), send(data, 7))
            assert results == [(7, size), None]
            assert same(into[:size], data) and (into[size:] == 0xEE).all()


async def test_each_object_matches_on_its_own():
    async with Pair() as one, Pair() as two:
        ends = [one.server, one.client, two.server, two.client]
        receives = [end.arecv(blank(), 0, 0) for end in ends]
        await two.server.asend(two.ep, blank(), 3)
        await two.client.asend(blank(), 2)
        await one.server.asend(one.ep, blank(), 1)
        await one.client.asend(blank(), 0)
        assert [tag for tag, _ in await asyncio.gather(*receives)] == [0, 1, 2, 3]


async def test_server_receives_from_any_client_even_a_later_one():
    server = Server()
    port = listen(server)
    receives = [server.arecv(blank(), 0, 0) for _ in range(3)]
    clients = [await connect(port) for _ in receives]
    await asyncio.gather(*(client.asend(blank(n), n) for n, client in enumerate(clients, 1)))
    assert sorted(await asyncio.gather(*receives)) == [(1, 1), (2, 2), (3, 3)]
    await close(*clients, server)


@both_sizes
async def test_futures_run_in_both_directions_while_the_loop_is_blocked(size):
    async with Pair() as pair:
        data, intos, futures = pattern(size), [blank(size), blank(size)], []
        for to, into in zip(("server", "client"), intos, strict=True):
            send, recv = pair.towards(to)
            futures += [recv(into, 1, EXACT), send(data, 1)]
        futures += [pair.client.aflush(), pair.server.aflush(), pair.server.aflush_ep(pair.ep)]
        assert all(isinstance(future, asyncio.Future) for future in futures)
        eventually(lambda: all(same(into, data) for into in intos))
        assert await asyncio.gather(*futures) == [(1, size), None] * 2 + [None] * 3


async def test_future_ends_without_being_awaited():
    async with Pair() as pair:
        polled, called = pair.server.arecv(blank(), 1, EXACT), pair.server.arecv(blank(), 2, EXACT)
        results = asyncio.Queue()
        called.add_done_callback(lambda future: results.put_nowait(future.result()))
        with pytest.raises(asyncio.InvalidStateError):
            polled.result()
        await pair.client.asend(blank(), 1)
        await pair.client.asend(blank(), 2)
        assert await results.get() == (2, SMALL)
        assert polled.result() == await polled == await polled == (1, SMALL)
        assert polled.done() and polled.exception() is None and not polled.cancel()


async def test_several_tasks_await_one_future():
    async def wait(future):
        return await future

    async with Pair() as pair:
        receive = pair.server.arecv(blank(), 0, 0)
        waiters = asyncio.gather(wait(receive), wait(receive), receive)
        assert await stays_pending(waiters)
        await pair.client.asend(blank(), 5)
        assert await waiters == [(5, SMALL)] * 3


async def test_stream_of_sends_lets_other_tasks_run():
    async with Pair() as pair:
        other, data = asyncio.ensure_future(asyncio.sleep(0)), blank(1)
        for _ in range(50_000):
            await pair.client.asend(data, 0)
            if other.done():
                break
        assert other.done()


@pytest.mark.ours
@pytest.mark.parametrize("how", ["future", "awaited future", "task", "wait_for", "too late"])
async def test_cancelled_receive_takes_no_message(how):
    async def wait(future):
        return await future

    async with Pair() as pair:
        receive = pair.server.arecv(blank(), 0, 0)
        if how == "wait_for":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(receive, 0.01)
        elif how in ("task", "awaited future"):
            task = asyncio.create_task(wait(receive))
            assert await stays_pending(task)
            assert (task if how == "task" else receive).cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        elif how == "future":
            assert receive.cancel()
        await pair.client.asend(data := pattern(SMALL), 4)
        await pair.client.aflush()
        assert receive.cancel() == (how == "too late")
        assert receive.cancelled()
        assert await pair.server.arecv(into := blank(), 0, 0) == (4, SMALL)
        assert same(into, data)


@pytest.mark.ours
async def test_task_that_is_cancelled_while_it_lets_the_loop_turn_cancels_its_receive():
    async def busy():
        await pair.client.asend(blank(), 1)
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        time.sleep(0.005)  # More than its share of the turn.
        await receive

    async with Pair() as pair:
        receive = pair.server.arecv(blank(), 1, EXACT)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(busy())
        assert receive.cancelled()
        assert await pair.server.arecv(blank(), 1, EXACT) == (1, SMALL)


@both_directions
async def test_thousands_of_operations_are_outstanding(to):
    async with Pair() as pair:
        send, recv = pair.towards(to)
        data = pattern(3000 * 16).reshape(3000, 16)
        into = np.zeros_like(data)
        receives = [recv(row, tag, EXACT) for tag, row in enumerate(into)]
        sends = [send(data[tag], tag) for tag in reversed(range(3000))]
        assert await asyncio.gather(*receives) == [(tag, 16) for tag in range(3000)]
        await asyncio.gather(*sends)
        assert same(into, data)


@pytest.mark.ours
async def test_temporary_buffers_live_as_long_as_their_operations():
    async with Pair() as pair:
        data, into = pattern(LARGE).copy(), blank(LARGE)
        kept = [weakref.ref(data), weakref.ref(into)]
        pair.client.asend(data, 1)
        pair.server.arecv(into, 2, EXACT)
        del data, into
        gc.collect()
        assert all(buffer() is not None for buffer in kept)
        await pair.server.arecv(received := blank(LARGE), 1, EXACT)
        await pair.client.asend(received, 2)
        assert same(received, pattern(LARGE))
        eventually(lambda: all(buffer() is None for buffer in kept))


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_futures_belong_to_the_loop_that_is_given(new_loop):
    loop, server, client, by_address = new_loop(), Server(), Client(), Client()
    run, other = loop.run_until_complete, Server()
    run(client.aconnect(HOST, listen(server), loop))
    run(by_address.aconnect_address(other.listen_address(), loop))
    ep, data = server.list_clients().pop(), blank(LARGE)
    futures = [
        server.arecv(blank(LARGE), 0, 0, loop),
        client.arecv(blank(LARGE), 0, 0, loop=loop),
        client.asend(data, 1, loop),
        server.asend(ep, data, 2, loop),
    ]
    assert run(asyncio.gather(*futures)) == [(1, LARGE), (2, LARGE), None, None]
    for flush in (client.aflush(loop), server.aflush(loop), server.aflush_ep(ep, loop)):
        assert run(flush) is None
    for end in (client, by_address, server, other):
        assert run(end.aclose(loop)) is None
    loop.close()


def test_uvloop_runs_a_conversation():
    async def converse():
        async with Pair() as pair:
            receive = asyncio.wait_for(pair.server.arecv(blank(), 0, 0), PATIENCE)
            return await asyncio.gather(receive, pair.client.asend(blank(), 6))

    assert uvloop.run(converse()) == [(6, SMALL), None]


@both_directions
async def test_mask_picks_the_bits_that_count(to):
    high = 1 << 63
    async with Pair() as pair:
        send, recv = pair.towards(to)
        receives = [
            recv(blank(), tag=0x12, tag_mask=EXACT),
            recv(blank(), tag=high | 0xF, tag_mask=high),
            recv(blank(), tag=0xFF30, tag_mask=0xF0),
            recv(blank(), tag=12345, tag_mask=0),
        ]
        for tag in (0x112, 0xA35, EXACT, 0x12):
            await send(blank(), tag=tag)
        assert [tag for tag, _ in await asyncio.gather(*receives)] == [0x12, EXACT, 0xA35, 0x112]


async def test_wrong_tags_are_refused_at_the_call():
    async with Pair() as pair:
        with pytest.raises(TypeError):
            pair.server.arecv(blank(), 0)
        for wrong in (-1, 2**64, 1.0, None):
            for call in (
                lambda wrong: pair.client.asend(blank(), wrong),
                lambda wrong: pair.server.arecv(blank(), wrong, 0),
                lambda wrong: pair.server.arecv(blank(), 0, wrong),
            ):
                with pytest.raises(TypeError):
                    call(wrong)


@pytest.mark.parametrize("first", ["sends", "receives"])
async def test_messages_meet_receives_oldest_first(first):
    sizes = [10, LARGE, 30, 20, LARGE - 1, 5]
    async with Pair() as pair:

        def receive():
            return [
                pair.server.arecv(into, 1, mask)
                for into, mask in zip(intos, [0, EXACT] * 3, strict=True)
            ]

        data, intos = pattern(LARGE), [blank(LARGE) for _ in sizes]
        receives = receive() if first == "receives" else None
        sends = [pair.client.asend(data[:size], 1) for size in sizes]
        await pair.client.aflush()
        assert await asyncio.gather(*(receives or receive())) == [(1, size) for size in sizes]
        await asyncio.gather(*sends)


@both_sizes
async def test_long_message_fails_only_its_own_receive(size):
    async with Pair() as pair:
        data, intos = blank(size), [blank(size - 1), blank(size - 1)]
        too_short, fitting = (pair.server.arecv(into, 0, 0) for into in intos)
        await asyncio.gather(pair.client.asend(data, 1), pair.client.asend(data[:3], 2))
        with pytest.raises(Exception, match=r"^Message truncated$"):
            await too_short
        assert await fitting == (2, 3)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (np.array([1, 256 + 2, -1], np.int64), [1, 2, 255]),
        (np.array([1.5, 7.0], np.float32), [1, 7]),
        (bytearray(b"\x04\x05"), [4, 5]),
        pytest.param(np.arange(6, dtype=np.uint8)[::2], [0, 2, 4], marks=pytest.mark.ours),
        pytest.param(b"\x08", [8], marks=pytest.mark.ours),
    ],
    ids=["int64", "float32", "bytearray", "strided", "read-only"],
)
async def test_send_buffer_travels_as_one_byte_an_item(data, expected):
    async with Pair() as pair:
        receive = pair.server.arecv(into := blank(), 0, 0)
        await pair.client.asend(data, 0)
        assert await receive == (0, len(expected))
        assert into[: len(expected)].tolist() == expected


async def test_buffer_must_be_an_array_of_one_dimension():
    async with Pair() as pair:
        for wrong in (np.zeros((2, 2), np.uint8), np.zeros((), np.uint8), [1, 2], None):
            with pytest.raises(TypeError):
                pair.client.asend(wrong, 0)
            with pytest.raises(TypeError):
                pair.server.arecv(wrong, 0, 0)


@pytest.mark.ours
async def test_receive_buffer_must_be_writable_contiguous_bytes():
    async with Pair() as pair:
        for wrong in (np.zeros(4, np.int32), blank()[::2], np.frombuffer(b"abc", np.uint8), b"abc"):
            with pytest.raises(TypeError, match="writable, contiguous and of uint8"):
                pair.server.arecv(wrong, 0, 0)


def vast(size, window=16 * MiB):
    """An array that takes little memory: but for its tail, it is one window again and again."""
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    map_fixed, libc = 0x10, ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    libc.mmap.restype = ctypes.c_size_t
    with open(towline._core._memfd_create("window"), "wb") as file:
        file.truncate(window)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | map_fixed
        for at in range(array.ctypes.data, array.ctypes.data + size - window, window):
            assert libc.mmap(at, window, access, flags, file.fileno(), 0) == at
    return array


async def test_message_of_more_than_eight_gibibytes():
    size = 8 * GiB + SMALL
    data, into = vast(size), vast(size)
    data[:SMALL], data[-SMALL:] = pattern(SMALL, 1), pattern(SMALL, 2)
    async with Pair() as pair:
        receive = pair.server.arecv(into, 0, 0)
        await pair.client.asend(data, 0)
        assert await receive == (0, size)
    assert same(into[:SMALL], pattern(SMALL, 1)) and same(into[-SMALL:], pattern(SMALL, 2))


def test_callback_forms_need_no_loop():
    pair, calls = Pair(), queue.Queue()
    asyncio.run(pair.__aenter__())
    server, client, data, intos = (
        pair.server,
        pair.client,
        pattern(SMALL),
        [blank(), blank(), blank(1)],
    )

    def told(name):
        return (lambda *args: calls.put((name, *args))), lambda why: calls.put(
            (name, "failed", why)
        )

    returned = [
        server.recv(intos[0], 1, EXACT, *told("server.recv")),
        client.recv(intos[1], 0, 0, *told("client.recv")),
        server.recv(intos[2], 3, EXACT, *told("short recv")),
        client.send(data, 1, *told("client.send")),
        server.send(pair.ep, data, 2, *told("server.send")),
        client.send(data, 3, *told("long send")),
        client.flush(*told("client.flush")),
        server.flush(*told("server.flush")),
        server.flush_ep(pair.ep, *told("flush_ep")),
    ]
    assert set(returned) == {None}
    assert {calls.get(timeout=PATIENCE) for _ in returned} == {
        ("server.recv", 1, SMALL),
        ("client.recv", 2, SMALL),
        ("short recv", "failed", "Message truncated"),
        *((name,) for name in ("client.send", "server.send", "long send")),
        *((name,) for name in ("client.flush", "server.flush", "flush_ep")),
    }
    assert same(intos[0], data) and same(intos[1], data)
    asyncio.run(close(client, server))
    assert calls.empty()


@pytest.mark.ours
async def test_send_refuses_items_that_starway_does_not_convert():
    refused = [np.array([1j]), np.array(["7"]), np.array([7], "M8[s]"), np.array([7], object)]
    refused += [np.array([7], np.longdouble), np.array([7], np.dtype(np.int32).newbyteorder())]
    async with Pair() as pair:
        for buffer in [*refused, memoryview(np.arange(3))]:
            with pytest.raises(TypeError, match="converted"):
                pair.client.asend(buffer, 1)
