"""Whatever reaches a node's sockets that is not a welcome towline node."""

import contextlib
import random
import resource
import socket

import pytest

import towline
from harness import MiB, descriptors, eventually, only, outcome, resident, within
from harness.system import listening_unix

pytestmark = pytest.mark.usefixtures("patient")

MOST_HANDSHAKES = 256
VERSION = slice(8, 12)  # Where every version of the handshake has its number.
NOISE = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
    "zeros": bytes(4096),
    "ones": b"\xff" * 4096,
    "random": random.Random(1).randbytes(MiB),
}


@pytest.fixture
def server(link, remote):
    other = remote(token="secret")
    other.address = other.run(lambda side: ((at := side.node.listen()).host, at.port))
    return other


def stat(server, name):
    return server.run(lambda side: side.node.stats()[name])


def welcomes(server, new_node):
    with within(20):
        new_node(token="secret").connect(server.address).wait().send(b"hello").wait()
    return server.run(lambda side: side.node.accept().wait().recv().wait().size) == 5


def say_and_await_the_end(connection, noise):
    connection.settimeout(60)
    with contextlib.suppress(ConnectionError):
        connection.sendall(noise)
        while connection.recv(4096):
            pass


def first_words(node):
    """What `node` says to a listener before it has heard anything."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        op = node.connect(listener.getsockname())
        with listener.accept()[0] as connection:
            words = connection.recv(65536)
    outcome(op)
    return words


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.tls
def test_noise_is_refused_at_once(server, new_node, noise):
    with socket.create_connection(server.address) as connection:
        say_and_await_the_end(connection, NOISE[noise])
    assert stat(server, "refused_handshakes") == 1
    assert stat(server, "peers") == 0
    assert welcomes(server, new_node)


@only("shm")
@pytest.mark.parametrize("noise", NOISE)
def test_noise_on_the_unix_socket_is_refused_too(server, new_node, noise):
    [name] = server.run(lambda side: (side.node.address, listening_unix())[1])
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        with socket.socket(socket.AF_UNIX, kind) as connection:
            if connection.connect_ex(name) == 0:
                say_and_await_the_end(connection, NOISE[noise][:4096])
    assert stat(server, "refused_handshakes") == 1
    assert welcomes(server, new_node)


def test_connections_that_close_without_a_word_leave_nothing(server, new_node):
    before = server.run(lambda side: descriptors())
    for _ in range(500):
        socket.create_connection(server.address).close()
    eventually(lambda: server.run(lambda side: descriptors()) <= before)
    assert welcomes(server, new_node)
    assert stat(server, "peers") == 1


@pytest.mark.tls
def test_a_thousand_silent_connections_cost_little_and_block_nobody(server, new_node, spawn):
    def loiter(parent, address):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        connections = [socket.create_connection(address) for _ in range(1000)]
        say_and_await_the_end(connections[1000 - MOST_HANDSHAKES - 1], b"")
        parent.tell()
        parent.hear()

    opened, memory = server.run(lambda side: (descriptors(), resident()))
    spawn(loiter, server.address).hear()
    assert stat(server, "handshakes") == MOST_HANDSHAKES
    assert server.run(lambda side: descriptors()) <= opened + MOST_HANDSHAKES
    assert server.run(lambda side: resident()) < memory + 8 * MiB
    assert welcomes(server, new_node)


@only("shm")
def test_silent_connection_is_dropped_after_peer_timeout(link, new_node):
    listener = new_node(peer_timeout=0.3).listen()
    with socket.create_connection((listener.host, listener.port)) as connection, within(20):
        say_and_await_the_end(connection, b"")


@pytest.mark.tls
def test_wrong_token_is_told_why_and_others_still_get_in(server, new_node):
    with pytest.raises(towline.AuthError, match="token"):
        new_node(token="guess").connect(server.address).wait()
    assert stat(server, "refused_handshakes") == 1
    assert stat(server, "peers") == stat(server, "unaccepted_peers") == 0
    assert welcomes(server, new_node)


@pytest.mark.tls
def test_another_protocol_version_is_told_why_and_others_still_get_in(server, new_node):
    hello = bytearray(first_words(new_node()))
    ours = int.from_bytes(hello[VERSION], "little")
    hello[VERSION] = (77).to_bytes(4, "little")
    with socket.create_connection(server.address) as connection:
        connection.sendall(hello)
        refusal = b""
        while b"and we" not in refusal:
            refusal += (more := connection.recv(4096))
            assert more
    assert f"version 77 of the protocol, and we {ours}".encode() in refusal
    eventually(lambda: stat(server, "refused_handshakes") == 1)
    assert stat(server, "peers") == 0
    assert welcomes(server, new_node)


@only("shm")
def test_connect_to_a_listener_of_another_version_says_why(server, node):
    with (
        socket.create_server(("127.0.0.1", 0)) as relay,
        socket.create_connection(server.address) as onward,
    ):
        op = node.connect(relay.getsockname())
        with relay.accept()[0] as connection:
            onward.sendall(connection.recv(4096))
            challenge = bytearray(onward.recv(4096))
            challenge[VERSION] = (77).to_bytes(4, "little")
            connection.sendall(challenge)
            with pytest.raises(towline.ConnectError, match=r"version 77 .* same release"):
                op.wait()
