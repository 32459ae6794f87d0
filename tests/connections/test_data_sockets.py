"""The further sockets that a TCP peer opens for large transfers."""

import json
import socket
import time

import pytest

import towline
from harness import LARGE, MiB, descriptors, eventually, only, outcome, pattern, same, within
from harness.checks import short_timeout
from harness.proxy import Proxy

pytestmark = [only("tcp"), pytest.mark.usefixtures("patient")]


def transfer(sender, receiver, size=4 * MiB):
    data = pattern(size, seed=size)
    sending = sender.send(data)
    assert same(receiver.recv(timeout=60).wait().data, data)
    sending.wait()


@pytest.fixture
def proxied(link, new_node):
    """proxied(**options) gives the proxy, the listener, and the caller's and the callee's peers."""
    with Proxy() as proxy:

        def proxied(**options):
            server = proxy.server = new_node(**options)
            listener = server.listen()
            proxy.target = listener.port
            caller = new_node(**options).connect(proxy.address).wait()
            return proxy, listener, caller, server.accept().wait()

        yield proxied


def open_data_sockets(proxy, sender, receiver):
    def carried():
        transfer(sender, receiver)
        return sum(each.passed for each in proxy.connections[1:]) > 8 * MiB

    eventually(carried, 60)
    return proxy.connections[1:]


def test_small_messages_open_no_data_socket(proxied):
    proxy, _, caller, callee = proxied()
    for size in 8, 100_000, 200_000:
        transfer(caller, callee, size)
        transfer(callee, caller, size)
    assert len(proxy.connections) == 1
    assert proxy.connections[0].passed > 600_000


@pytest.mark.parametrize("sender", ["caller", "callee"])
@pytest.mark.parametrize("options", [{}, {"token": "sesame"}], ids=["file", "given"])
def test_large_transfers_in_either_direction_move_to_data_sockets(proxied, sender, options):
    proxy, _, *peers = proxied(**options)
    open_data_sockets(proxy, *(peers if sender == "caller" else peers[::-1]))
    before = proxy.connections[0].passed
    transfer(*peers)
    transfer(*peers[::-1])
    assert proxy.connections[0].passed - before < 4096


@pytest.mark.parametrize("obstacle", ["closed", "another node", "silent"])
def test_control_socket_carries_all_if_no_data_socket_opens(proxied, new_node, caplog, obstacle):
    proxy, listener, caller, callee = proxied()
    other = new_node()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if obstacle == "closed":
            caller = new_node().connect(listener.address).wait()
            listener.close().wait()
            callee = proxy.server.accept().wait()
        else:
            proxy.target = silent.getsockname()[1] if obstacle == "silent" else other.listen().port
        for _ in range(5):
            transfer(caller, callee)
            transfer(callee, caller)
        eventually(lambda: obstacle == "closed" or len(proxy.connections) > 1)
    assert all(each.passed < 4096 for each in proxy.connections[1:])
    assert other.stats()["refused_handshakes"] == 0
    assert not [text for text in caplog.messages if "socket" in text or "refused" in text]


def test_recorded_join_of_a_data_socket_is_refused_when_it_is_sent_again(proxied):
    proxy, listener, caller, callee = proxied()
    recorded = []
    with socket.create_server(("127.0.0.1", 0)) as recorder:
        proxy.target = recorder.getsockname()[1]
        transfer(caller, callee)
        with (
            recorder.accept()[0] as front,
            socket.create_connection((listener.host, listener.port)) as back,
        ):
            recorded.append(front.recv(4096))
            back.sendall(recorded[0])
            front.sendall(back.recv(4096))
            recorded.append(front.recv(4096))
    with socket.create_connection((listener.host, listener.port)) as again:
        for message in recorded:
            again.sendall(message)
            reply = again.recv(4096)
    assert b"proved no session" in reply
    transfer(caller, callee)


def test_idle_data_socket_is_kept_alive(proxied):
    proxy, _, caller, callee = proxied(peer_timeout=short_timeout())
    data = open_data_sockets(proxy, caller, callee)[0]
    for _ in range(3):
        before = data.passed
        eventually(lambda before=before: data.passed > before)
    transfer(caller, callee)


@pytest.mark.parametrize("fate", ["forgotten", "closed"])
def test_data_socket_that_passes_nothing_is_an_error_that_says_so(proxied, fate):
    proxy, _, caller, callee = proxied(peer_timeout=short_timeout())
    data_sockets = open_data_sockets(proxy, caller, callee)
    with within(40, at_least=short_timeout()):
        for each in data_sockets:
            each.forgotten = True
            if fate == "closed":
                each.cut()
        ops = caller.send(pattern(LARGE)), callee.recv()
        assert [outcome(op) for op in ops] == [towline.PeerLost] * 2
    assert any("a data socket" in str(op.exception()) for op in ops)


def echo(side, count):
    for _ in range(count):
        side.peer.send(side.peer.recv().wait().data).wait()


def test_two_processes_that_were_stopped_together_go_on(link, remote):
    def ask(side):
        side.peer.send(pattern(4 * MiB)).wait()
        return same(side.peer.recv().wait().data, pattern(4 * MiB))

    server = remote(peer_timeout=short_timeout())
    client = remote(
        server.run(lambda side: side.node.listen().address), peer_timeout=short_timeout()
    )
    server.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
    before = client.run(lambda side: descriptors())
    server.start(echo, 4)
    assert all(client.run(ask) for _ in range(3))
    assert client.run(lambda side: descriptors()) > before
    server.freeze(), client.freeze()
    time.sleep(1.6 * short_timeout())  # The length of the stop.
    server.thaw(), client.thaw()
    assert client.run(ask)
    server.hear()


def test_messages_before_a_death_arrive_though_a_data_socket_ends_first(proxied):
    proxy, _, caller, callee = proxied()
    for each in open_data_sockets(proxy, caller, callee):
        each.cut()
    for number in range(100):
        caller.send(bytes([number])).wait()
        assert bytes(callee.recv().wait().data) == bytes([number])
    proxy.connections[0].cut()
    with within(10):
        assert outcome(callee.recv()) is towline.PeerLost


def test_closing_a_peer_closes_its_data_sockets(link, node, new_node):
    client, listener = new_node(), node.listen()

    def cycle():
        caller, callee = client.connect(listener.address).wait(), node.accept().wait()
        transfer(caller, callee, LARGE)
        caller.close().wait()
        callee.closed().wait()

    cycle()
    before = descriptors()
    for _ in range(30):
        cycle()
    eventually(lambda: descriptors() <= before)
    assert node.stats()["peers_lost"] == client.stats()["peers_lost"] == 0


@pytest.mark.parametrize("way", ["listener", "address"])
def test_data_sockets_use_every_interface_that_is_named(link, network, remote, way):
    def sent(device):
        return json.loads(b.run(f"ip -j -s link show {device}"))[0]["stats64"]["tx"]["bytes"]

    def ask(side):
        side.peer.send(pattern(16 * MiB)).wait()
        assert same(side.peer.recv().wait().data, pattern(16 * MiB))

    def both_have_carried_much():
        server.start(echo, 1)
        client.run(ask)
        server.hear()
        return min(sent("eth0"), sent("eth1")) > 8 * MiB

    a, b = network.two_hosts()
    network.cable(a, "10.8.0.1/24", b, "10.8.0.2/24", "eth1")
    network.cable(a, "10.9.0.1/24", b, "10.9.0.2/24", "eth2")
    server = remote(host=a, interfaces="eth0,eth1")
    target = server.run(
        lambda side: side.node.listen(":0").address if way == "listener" else side.node.address
    )
    client = remote(target, host=b, interfaces="eth0,eth1")
    server.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
    eventually(both_have_carried_much, 30)
    assert sent("eth2") < MiB
