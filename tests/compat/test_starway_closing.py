"""Starway's completion, flush and close, and peers that go."""

import asyncio
import gc
import queue
import socket

import pytest
from starway import Server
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
    connect,
    in_loop,
    listen,
    stays_pending,
)

from harness import eventually, pattern, same, within


@both_directions
@both_sizes
async def test_buffer_is_free_once_the_send_has_finished(to, size):
    async with Pair() as pair:
        send, recv = pair.towards(to)
        data, into = pattern(size), blank(size)
        sending = send(data, 1)
        receive = recv(into, 1, EXACT) if size == LARGE else None
        await sending
        data[:] = 0
        await (receive or recv(into, 1, EXACT))
        assert same(into, pattern(size))


async def test_flush_waits_for_no_receive():
    async with Pair() as pair:
        pending = [end.arecv(blank(), 1, EXACT) for end in (pair.server, pair.client)]
        sending = pair.client.asend(blank(LARGE), 2)
        for flush in (pair.client.aflush(), pair.server.aflush(), pair.server.aflush_ep(pair.ep)):
            assert await flush is None
        assert not any(future.done() for future in pending)
        await asyncio.gather(pair.server.arecv(blank(LARGE), 2, EXACT), sending)
    await asyncio.gather(*pending, return_exceptions=True)


async def idle_client(parent, target):
    client = await connect(target)
    parent.tell()
    if parent.hear() == "close":
        await client.aclose()


async def idle_server(parent):
    server = Server()
    parent.tell(listen(server))
    if parent.hear() == "close":
        await server.aclose()


@pytest.mark.ours  # Starway's flush does not wait for a stopped process.
async def test_flush_waits_for_the_clients_in_its_scope(spawn):
    async with Pair() as pair:
        child = spawn(in_loop(idle_client), pair.target)
        child.hear()
        (frozen,) = (
            ep for ep in pair.server.list_clients() if ep.remote_port != pair.ep.remote_port
        )
        child.freeze()
        await pair.server.asend(frozen, blank(), 0)
        flushes = [pair.server.aflush(), pair.server.aflush_ep(frozen)]
        await pair.server.aflush_ep(pair.ep)
        assert [await stays_pending(flush) for flush in flushes] == [True, True]
        child.thaw()
        assert await asyncio.gather(*flushes) == [None, None]


@both_sizes
@pytest.mark.parametrize("flush", ["aflush", "aflush_ep"])
async def test_data_arrives_from_a_server_that_flushed_closed_and_left(spawn, size, flush):
    async def serve(parent):
        server = Server()
        parent.tell(listen(server))
        parent.hear()
        ep = server.list_clients().pop()
        await server.asend(ep, data := pattern(size), 1)
        await (server.aflush() if flush == "aflush" else server.aflush_ep(ep))
        await server.aclose()
        data[:] = 0

    child = spawn(in_loop(serve))
    client = await connect(child.hear())
    receive = client.arecv(into := blank(size), 1, EXACT)
    child.tell()
    child.join()
    assert await receive == (1, size)
    assert same(into, pattern(size))
    await client.aclose()


async def test_small_message_outlives_a_sender_that_did_not_flush(spawn):
    async def send(parent, port):
        client = await connect(port)
        await client.asend(data := pattern(SMALL), 1)
        await client.aclose()
        data[:] = 0

    server = Server()
    spawn(in_loop(send), listen(server)).join()
    assert await server.arecv(into := blank(), 1, EXACT) == (1, SMALL)
    assert same(into, pattern(SMALL))
    await server.aclose()


@pytest.mark.parametrize("side", ["server", "client"])
async def test_close_cancels_pending_receives(side):
    async with Pair() as pair:
        end, reasons = getattr(pair, side), queue.Queue()
        receive = end.arecv(blank(), 0, 0)
        end.recv(blank(), 0, 0, print, reasons.put)
        assert await stays_pending(receive)
        assert await end.aclose() is None
        with pytest.raises(Exception, match=r"^Request canceled$"):
            await receive
        assert reasons.get(timeout=PATIENCE) == "Request canceled"


@pytest.mark.ours  # Starway leaves it pending for good.
@both_directions
async def test_close_cancels_a_send_that_nothing_receives(to):
    async with Pair() as pair:
        sending = pair.towards(to)[0](blank(LARGE), 0)
        assert await stays_pending(sending)
        await (pair.client if to == "server" else pair.server).aclose()
        with pytest.raises(Exception, match=r"^Request canceled$"):
            await asyncio.wait_for(sending, PATIENCE)


@pytest.mark.parametrize("side", ["server", "client"])
@pytest.mark.parametrize("fate", ["close", "kill"])
async def test_only_the_local_close_ends_a_receive(spawn, monkeypatch, side, fate):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "600")
    if side == "server":
        end = Server()
        child = spawn(in_loop(idle_client), listen(end))
        child.hear()
    else:
        child = spawn(in_loop(idle_server))
        end = await connect(child.hear())
    calls = queue.Queue()
    receive = end.arecv(blank(), 0, 0)
    end.recv(blank(), 0, 0, lambda *result: calls.put(result), calls.put)
    if fate == "kill":
        child.kill()
    else:
        child.tell("close")
        child.join()
    assert await stays_pending(receive)
    assert calls.empty()
    with within(PATIENCE):
        assert await end.aclose() is None
    with pytest.raises(Exception, match="cancel"):
        await receive


async def test_server_and_clients_close_at_the_same_moment():
    server = Server()
    port = listen(server)
    ends = [await connect(port), server, await connect(port)]
    assert await asyncio.gather(*(end.aclose() for end in ends)) == [None] * 3
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, port))


@pytest.mark.ours
async def test_close_fails_when_a_client_does_not_confirm_its_message(spawn, monkeypatch):
    server = Server()
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", "6")  # A busy machine pauses a client for less.
    child = spawn(in_loop(idle_client), listen(server))
    child.hear()
    child.freeze()
    await server.asend(server.list_clients().pop(), blank(), 0)
    with pytest.raises(Exception, match=r"^Operation timed out$"):
        await server.aclose()


@pytest.mark.ours  # Starway leaves it pending for good.
async def test_send_to_a_dead_client_fails_with_a_status_string(spawn):
    server = Server()
    child = spawn(in_loop(idle_client), listen(server))
    child.hear()
    sending = server.asend(server.list_clients().pop(), blank(LARGE), 0)
    assert await stays_pending(sending)
    child.kill()
    with pytest.raises(Exception, match=r"^Connection reset by remote peer$"):
        await sending
    await server.aclose()


# Starway can abort at exit.
@pytest.mark.parametrize("when", ["collection", pytest.param("exit", marks=pytest.mark.ours)])
def test_running_objects_may_be_dropped(spawn, when):
    async def leave(parent):
        server = Server()
        ends = [server, await connect(listen(server))]
        eventually(server.list_clients)
        if when == "exit":
            Pair.kept = ends
        del server, ends
        gc.collect()
        return "left"

    assert spawn(in_loop(leave), fresh=True).join() == "left"
