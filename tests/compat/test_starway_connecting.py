"""Starway's servers, clients and endpoints, from new to closed."""

import asyncio
import gc
import queue
import socket

import pytest
from ports import free_port
from starway import Client, Server, ServerEndpoint
from starway_kit import (
    EXACT,
    HOST,
    PATIENCE,
    Pair,
    blank,
    both_styles,
    close,
    connect,
    in_loop,
    listen,
    stays_pending,
)

from harness import GiB, eventually, pattern, same, within


async def echo_once(parent, target):
    client = await connect(target)
    await client.arecv(data := blank(), 1, EXACT)
    await client.asend(data, 2)
    await client.aflush()
    await client.aclose()


@both_styles
async def test_client_in_another_process_hears_from_the_server_first(spawn, style):
    server = Server()
    child = spawn(in_loop(echo_once), listen(server, style))
    await server.asend(eventually(server.list_clients, PATIENCE).pop(), data := pattern(100), 1)
    assert await server.arecv(into := blank(), 2, EXACT) == (2, 100)
    assert same(into, data)
    child.join()
    await server.aclose()


async def test_wildcard_address_takes_clients():
    server = Server()
    server.listen("0.0.0.0", port := free_port())
    client = await connect(port)
    assert len(server.list_clients()) == 1
    await close(client, server)


@pytest.mark.ours
async def test_failed_bind_raises_and_leaves_the_server_new():
    server = Server()
    with socket.create_server((HOST, 0)) as holder, pytest.raises(RuntimeError, match="in use"):
        server.listen(HOST, holder.getsockname()[1])
    await close(await connect(listen(server)), server)


@both_styles
async def test_worker_addresses_are_bytes_that_differ(style):
    async with Pair(style) as pair:
        addresses = {pair.server.get_worker_address(), pair.client.get_worker_address()}
        assert [type(address) for address in addresses] == [bytes, bytes]
        assert style == "port" or pair.server.get_worker_address() == pair.target


@both_styles
@pytest.mark.parametrize("when", ["before", "after"])
async def test_accept_callback_runs_once_for_each_later_client(style, when):
    server, calls, clients = Server(), queue.Queue(), []

    def on_accept(ep):
        calls.put((ep.remote_port, [listed.remote_port for listed in server.list_clients()]))

    if when == "before":
        server.set_accept_cb(on_accept)
    target = listen(server, style)
    if when == "after":
        clients.append(await connect(target))
        eventually(server.list_clients)
        server.set_accept_cb(on_accept)
    for _ in range(2):
        clients.append(await connect(target))
        port, listed = calls.get(timeout=PATIENCE)
        assert port in listed and len(listed) == len(clients)
    await close(*clients, server)
    assert calls.empty()


@pytest.mark.ours
async def test_accept_callback_that_raises_stops_no_later_client():
    server, calls = Server(), queue.Queue()
    server.set_accept_cb(lambda ep: (calls.put(ep), 1 / 0))
    port = listen(server)
    clients = [await connect(port), await connect(port)]
    assert {calls.get(timeout=PATIENCE), calls.get(timeout=PATIENCE)} == server.list_clients()
    await close(*clients, server)


async def test_client_list_is_a_new_set_that_keeps_closed_clients():
    server = Server()
    port = listen(server)
    assert server.list_clients() == set()
    for count in (1, 2, 3):
        client = await connect(port)
        assert len(server.list_clients()) == count
        await client.aclose()
    assert isinstance(server.list_clients().pop(), ServerEndpoint)
    assert len(server.list_clients()) == 3
    await server.aclose()


async def test_endpoint_tells_its_socket():
    async with Pair() as pair:
        ep = pair.ep
        assert (ep.local_addr, ep.local_port, ep.remote_addr) == (HOST, pair.target, HOST)
        assert 0 < ep.remote_port < 65536 and ep.remote_port != pair.target
        assert {ep: 1}[pair.server.list_clients().pop()] == 1
        for member in ("name", "local_addr", "local_port", "remote_addr", "remote_port"):
            with pytest.raises(AttributeError):
                setattr(ep, member, 0)


async def test_endpoint_of_an_address_has_no_socket():
    async with Pair("address") as pair:
        ep = pair.ep
        assert (ep.local_addr, ep.local_port, ep.remote_addr, ep.remote_port) == ("", 0, "", 0)
        assert isinstance(ep.name, str)


async def test_estimates_are_seconds_and_send_nothing():
    async with Pair() as pair:
        receives = [end.arecv(blank(), 0, 0) for end in (pair.server, pair.client)]
        for estimate in (
            pair.client.evaluate_perf,
            lambda n: pair.server.evaluate_perf(pair.ep, n),
        ):
            assert isinstance(estimate(1), float)
            assert 0 < estimate(1) < estimate(GiB) < 1000
        assert [await stays_pending(receive) for receive in receives] == [True, True]
    await asyncio.gather(*receives, return_exceptions=True)


def calls_of(end, ep):
    first = [ep] if isinstance(end, Server) else []
    yield lambda: end.asend(*first, blank(), 0)
    yield lambda: end.send(*first, blank(), 0, print, print)
    yield lambda: end.arecv(blank(), 0, 0)
    yield lambda: end.recv(blank(), 0, 0, print, print)
    yield lambda: end.evaluate_perf(*first, 8)
    yield lambda: end.flush(print, print)
    yield end.aflush
    yield end.aclose
    if first:
        yield lambda: end.aflush_ep(ep)
        yield lambda: end.flush_ep(ep, print, print)


@pytest.mark.parametrize("state", ["new", "closed"])
async def test_calls_are_refused_unless_running(state):
    async with Pair() as pair:
        pass
    for end in (Server(), Client()) if state == "new" else (pair.server, pair.client):
        for call in calls_of(end, pair.ep):
            with pytest.raises(RuntimeError, match="not running"):
                call()
        with pytest.raises(RuntimeError, match="worker address not ready"):
            end.get_worker_address()


@both_styles
@pytest.mark.parametrize("state", ["running", "closed"])
async def test_objects_start_only_once(style, state):
    async with Pair(style) as pair:
        address = pair.server.get_worker_address()
        if state == "closed":
            await close(pair.client, pair.server)
        for again in ("port", "address"):
            with pytest.raises(RuntimeError, match="already listening"):
                listen(pair.server, again)
        with pytest.raises(RuntimeError, match="already connected"):
            pair.client.aconnect(HOST, free_port())
        with pytest.raises(RuntimeError, match="already connected"):
            pair.client.aconnect_address(address)


async def test_connect_fails_when_nobody_listens():
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        with within(20), pytest.raises(Exception, match="not connected"):
            await Client().aconnect(HOST, holder.getsockname()[1])


@pytest.mark.ours
async def test_connect_waits_for_a_server_that_is_starting(monkeypatch):
    monkeypatch.setattr("towline.compat.starway._client.RETRY_SECONDS", PATIENCE)
    server, client, port = Server(), Client(), free_port()
    connecting = client.aconnect(HOST, port)
    assert await stays_pending(connecting)
    server.listen(HOST, port)
    await connecting
    assert len(server.list_clients()) == 1
    await close(client, server)


@pytest.mark.ours
@pytest.mark.parametrize("address", [b"", b"nonsense" * 20])
async def test_damaged_address_fails_the_connect(address):
    with pytest.raises(Exception, match=r"^Invalid parameter$"):
        await Client().aconnect_address(address)


@pytest.mark.ours
async def test_endpoint_of_another_server_is_refused():
    async with Pair() as one, Pair() as other:
        for ep in (other.ep, None, []):
            with pytest.raises(TypeError, match="list_clients"):
                one.server.asend(ep, blank(), 0)


@pytest.mark.ours
async def test_dropped_server_frees_its_port():
    server = Server()
    server.set_accept_cb(lambda ep, server=server: None)
    port = listen(server)
    del server
    gc.collect()
    socket.create_server((HOST, port)).close()
