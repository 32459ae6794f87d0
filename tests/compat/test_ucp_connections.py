"""`ucp`: listeners, worker addresses, and every way in which an endpoint ends."""

import asyncio
import gc
import os
import socket
import threading
import time
import weakref

import pytest
import ucp
from ports import free_port
from ucp._libs import ucx_api
from ucp._libs.arr import Array
from ucp.exceptions import UCXBaseException, UCXConnectionReset
from ucp_kit import (  # noqa: F401
    HOST,
    PATIENCE,
    Calls,
    connect,
    connect_child,
    each_transport,
    fresh_worker,
    heard,
    received,
    started,
    until,
)

from harness import pattern, within

GONE = "Destination is unreachable|Endpoint timeout"


@pytest.mark.parametrize("port", [None, 0, "chosen"])
@pytest.mark.parametrize("host", [HOST, "localhost"])
async def test_listener_runs_an_async_callback_for_each_client(port, host):
    async def echo(ep):
        await ep.send(await received(ep, 1))

    port = free_port() if port == "chosen" else port
    listener = ucp.create_listener(echo, port)
    assert listener.port == port if port else listener.port > 0
    assert isinstance(listener.ip, str)
    clients = [await ucp.create_endpoint(host, listener.port) for _ in range(3)]
    for number, client in reversed(list(enumerate(clients))):
        await client.send(bytes([number]))
        assert await received(client, 1) == bytes([number])


@pytest.mark.ours
def test_listener_is_reached_from_another_host(network, spawn):
    def serve(parent):
        async def main():
            accepted = asyncio.Queue()
            listener = ucp.create_listener(accepted.put_nowait)
            parent.tell((ucp.get_address(), listener.port))
            ep = await accepted.get()
            return await ep.am_recv(), await received(ep, 1 << 20)

        return asyncio.run(main())

    def call(parent, address):
        async def main():
            ep = await ucp.create_endpoint(*address)
            await ep.am_send(b"abc")
            await ep.send(pattern(1 << 20))
            return ep.ucx_info()

        return asyncio.run(main())

    here, there = network.two_hosts()
    env = {"UCX_NET_DEVICES": "eth0", "UCXPY_IFNAME": "eth0", "UCX_TLS": "tcp"}
    server = spawn(serve, host=here, env=env)
    assert "tcp/eth0" in spawn(call, server.hear(), host=there, env=env).join()
    assert server.join() == (b"abc", bytes(pattern(1 << 20)))


@pytest.mark.parametrize("how", ["closed", "dropped"])
async def test_listener_that_ends_frees_its_port_and_spares_its_endpoints(how):
    accepted = []
    listener = ucp.create_listener(accepted.append, port := free_port())
    client = await ucp.create_endpoint(HOST, port)
    assert listener.closed() is False
    if how == "closed":
        listener.close()
        listener.close()
        assert listener.closed() is True
    else:
        del listener
    with pytest.raises(UCXBaseException):
        await ucp.create_endpoint(HOST, port)
    await client.send(b"abc")
    assert await received(accepted.pop(), 3) == b"abc"


async def test_taken_port_is_refused():
    listener = ucp.create_listener(print)
    with pytest.raises(ucp.UCXError):
        ucp.create_listener(print, listener.port)


async def test_failing_callback_is_logged_and_the_listener_goes_on(caplog):
    async def fail(ep):
        raise KeyError("from the callback")

    listener = ucp.create_listener(fail)
    for count in 1, 2:
        await ucp.create_endpoint(HOST, listener.port)
        await until(lambda count=count: caplog.text.count("KeyError: 'from the") == count)


@pytest.mark.ours
@pytest.mark.parametrize("by", ["argument", "environment"])
async def test_silent_listener_times_out(monkeypatch, by):
    if by == "argument":
        ucp.init(connect_timeout=0.1)
    else:
        monkeypatch.setenv("UCXPY_CONNECT_TIMEOUT", " 0.1\r")
    with socket.create_server((HOST, 0)) as silent, within(PATIENCE, at_least=0.1):  # noqa: SIM117
        with pytest.raises(TimeoutError, match=r"Endpoint timeout.* 0\.1 s") as raised:
            await ucp.create_endpoint(HOST, silent.getsockname()[1])
    assert isinstance(raised.value, ucp.UCXError)


def answer_by_address(parent):
    async def main():
        parent.tell(bytes(ucp.get_worker_address()))
        await ucp.recv(address := bytearray(parent.hear()), tag=1)  # The loop was blocked.
        ep = await ucp.create_endpoint_from_worker_address(ucp.get_ucx_address_from_buffer(address))
        await ep.send(b"answer", tag=2, force_tag=True)
        await heard(parent)

    asyncio.run(main())


async def call_by_address(child):
    address = ucp.get_ucx_address_from_buffer(child.hear())
    ep = await ucp.create_endpoint_from_worker_address(address)
    own = ucp.get_worker_address()
    child.tell(own.length)
    await ep.send(own, tag=1, force_tag=True)
    assert await received(ep, 6, tag=2, force_tag=True) == b"answer"
    return ep, address


@pytest.mark.usefixtures("each_transport")
async def test_worker_address_needs_no_step_by_its_worker(spawn):
    ep, _ = await call_by_address(spawn(answer_by_address))
    with pytest.raises(TypeError):
        await ep.send(b"untagged")


@pytest.mark.usefixtures("each_transport")
async def test_worker_that_vanishes_cancels_receives_and_then_is_unreachable(spawn):
    ep, address = await call_by_address(child := spawn(answer_by_address))
    pending = await started(received(ep, 1, tag=3, force_tag=True))
    child.kill()
    with pytest.raises(ucp.UCXCanceled):
        await pending
    assert ep.closed()
    for call in ep.send, ep.recv:
        with pytest.raises(ucp.UCXError, match="Endpoint timeout"):
            await call(bytearray(1), tag=3, force_tag=True)
    with pytest.raises(ucp.UCXError, match=GONE):
        late = await ucp.create_endpoint_from_worker_address(address)
        await until(late.closed)
        await late.send(b"", tag=3, force_tag=True)


@pytest.mark.ours
@pytest.mark.parametrize("keep", [0, 5, 30])
async def test_damaged_address_is_refused(keep):
    damaged = ucp.get_ucx_address_from_buffer(bytes(ucp.get_worker_address())[:keep])
    with pytest.raises(ucp.UCXError, match=GONE):
        await ucp.create_endpoint_from_worker_address(damaged)


@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("how", ["close", "collection", "exit"])
async def test_messages_outlive_their_sender(spawn, how):
    async def send(parent, ep):
        for number in range(200):
            await ep.send(bytes([number]))
        await ep.am_send(b"active")
        await ep.send(b"raw", tag=9, force_tag=True)
        if how == "close":
            await ep.close()
        elif how == "exit":
            threading.kept = ep

    ep, child = await connect_child(spawn, send, fresh=how == "exit")
    await until(ep.closed)
    child.join()
    assert ep._ep.am_probe() is True
    assert ep._ctx.worker.tag_probe(ep._tags["msg_recv"]) is True
    assert b"".join([await received(ep, 1) for _ in range(200)]) == bytes(range(200))
    assert await ep.am_recv() == b"active"
    for use in ep.recv(bytearray(1)), ep.am_recv(), ep.send(b""):
        with pytest.raises(UCXConnectionReset):
            await use
    for error in ucp.UCXCloseError, UCXConnectionReset:
        with pytest.raises(error):
            await ep.am_send(b"")
    await ep.close()
    await ucp.recv(into := bytearray(3), 9)
    assert into == b"raw"


async def start_receives(ep):
    return [
        ("Recv.*tag", await started(received(ep, 1))),
        ("Recv.*tag", await started(received(ep, 1, tag=77, force_tag=True))),
        ("am_recv", await started(ep.am_recv())),
    ]


async def check_cancelled(receives):
    for text, task in receives:
        with pytest.raises(ucp.UCXCanceled, match=text):
            await task


@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("how", ["close", "abort"])
async def test_closing_cancels_receives_on_both_sides(how):
    client, server = await connect()
    receives = await start_receives(client) + await start_receives(server)
    assert client.closed() is False
    for _ in range(2):
        await client.close() if how == "close" else client.abort()
        assert client.closed() is True
    await check_cancelled(receives)
    assert server.closed() is True


@pytest.mark.usefixtures("each_transport")
async def test_peer_that_dies_cancels_receives_and_fails_a_large_send(spawn):
    async def idle(parent, ep):
        await heard(parent)

    ep, child = await connect_child(spawn, idle)
    ep.set_close_callback(calls := Calls())
    receives = await start_receives(ep)
    send = await started(ep.send(pattern(4 << 20)))
    child.kill()
    await check_cancelled(receives)
    with pytest.raises(UCXBaseException):
        await send
    assert ep.closed()
    assert calls == [()]


async def test_use_after_closing_here_is_a_close_error():
    client, _server = await connect()
    await client.close()
    for use in client.send(b""), client.recv(bytearray(1)), client.am_send(b""), client.am_recv():
        with pytest.raises(ucp.UCXCloseError):
            await use


async def test_peers_close_shows_only_once_the_loop_has_run(spawn):
    async def leave(parent, ep):
        await heard(parent)
        ep.abort()
        parent.tell()

    ep, child = await connect_child(spawn, leave)
    threads = []
    ep.set_close_callback(lambda: threads.append(threading.current_thread()))
    child.tell()
    child.hear()
    assert (ep.closed(), threads) == (False, [])
    await until(ep.closed)
    assert threads == [threading.current_thread()]


async def test_close_callback_runs_once_on_each_side():
    client, server = await connect()
    client.set_close_callback(here := Calls())
    server.set_close_callback(there := Calls())
    await client.close()
    await until(server.closed)
    await server.close()
    del client, server
    gc.collect()
    assert here == there == [()]


async def test_close_after_n_recv_counts_from_now_or_from_the_start():
    for n, from_start in (2, False), (3, True):
        client, server = await connect()
        for _ in range(3):
            await client.send(b"x")
        await received(server, 1)
        with pytest.raises(ucp.UCXError, match="`n` cannot be less than current recv_count"):
            server.close_after_n_recv(0, count_from_ep_creation=True)
        server.close_after_n_recv(n, count_from_ep_creation=from_start)
        with pytest.raises(ucp.UCXError, match="close_after_n_recv has already been set to"):
            server.close_after_n_recv(5)
        for _ in range(2):
            assert not server.closed()
            await received(server, 1)
        assert server.closed()


async def test_close_after_no_more_receives_closes_now():
    client, _server = await connect()
    client.close_after_n_recv(0)
    assert client.closed()


async def test_endpoint_describes_itself():
    client, server = await connect()
    assert await client.flush() is True
    assert 0 < client.uid != server.uid
    assert client.get_ucp_endpoint() > 0
    assert client.get_ucp_worker() == ucp.get_ucp_worker()
    assert "endpoint" in client.ucx_info()
    assert client._ep.worker is client._ctx.worker


@pytest.mark.ours
def test_idle_endpoints_use_no_processor(spawn):
    async def share_of_a_processor():
        before, began = time.process_time(), time.monotonic()
        await asyncio.sleep(0.3)
        return (time.process_time() - before) / (time.monotonic() - began)

    async def main():
        client, server = await connect()
        receives = await start_receives(server)
        async with asyncio.timeout(PATIENCE):  # At first, the connection may still be settling.
            while await share_of_a_processor() > 0.05:
                pass
        await client.close()
        await check_cancelled(receives)

    spawn(lambda _: asyncio.run(main())).join()  # This process has earlier tests' threads.


@pytest.mark.ours
def test_child_of_a_fork_leaves_its_parents_endpoints_alone(spawn):
    def main(parent):
        async def use():
            await client.send(b"abc")
            return await received(server, 3)

        with asyncio.Runner() as runner:
            client, server = runner.run(connect())
            listener = ucp.create_listener(print)
            if os.fork() == 0:
                client = server = listener = None  # noqa: F841
                ucp.core._ctx = None
                gc.collect()
                os._exit(0)
            assert os.wait()[1] == 0
            return runner.run(use())

    assert spawn(main).join() == b"abc"


async def test_endpoint_whose_peer_has_left_is_collected():
    client, server = await connect()
    receives = await start_receives(server)
    await client.close()
    await check_cancelled(receives)
    watched = weakref.ref(server)
    del server, receives
    await asyncio.sleep(0)
    gc.collect()
    assert watched() is None


@pytest.mark.usefixtures("each_transport")
@pytest.mark.parametrize("how", ["close", "abort", "collection"])
async def test_tagged_messages_stay_with_the_worker_when_their_endpoint_closes(how):
    client, server = await connect()
    for message in b"1", b"2":
        await client.send(message, tag=9, force_tag=True)
    await client.flush()
    if how == "collection":
        del server
    else:
        await server.close() if how == "close" else server.abort()
    await until(client.closed)
    for message in b"1", b"2":
        await asyncio.wait_for(ucp.recv(into := bytearray(1), 9), PATIENCE)
        assert into == message


@pytest.mark.ours
async def test_closed_endpoint_gives_its_tagged_messages_and_holds_no_active_ones():
    client, server = await connect()
    await client.send(b"abc")
    for _ in range(5):
        ucx_api.am_send_nbx(client._ep, Array(b"x"), 1, print)
    server.abort()
    assert await received(server, 3) == b"abc"
    with pytest.raises(ucp.UCXCloseError):
        await received(server, 3)
    assert server._ctx.node.stats()["unexpected_messages"] == 0


async def test_port_where_nobody_listens_is_not_connected():
    with pytest.raises(ucp.exceptions.UCXNotConnected):
        await ucp.create_endpoint(HOST, free_port())
