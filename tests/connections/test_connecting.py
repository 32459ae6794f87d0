"""Every way to reach a node, and what is said when it cannot be reached."""

import errno
import random
import socket

import pytest

import towline
from harness import TRANSPORTS, KiB, eventually, listening, only, outcome, within
from harness.system import QUIET_HOST, loaded, reserved


def talks(a, b):
    a.send(b"ping").wait()
    b.send(b.recv().wait().data).wait()
    return bytes(a.recv().wait().data) == b"ping"


def reaches(node, other, target):
    """Whether `other` connects to `target`, and `node` is what it finds there."""
    other.run(lambda side: side.node.connect(target).wait().send(b"hello").wait())
    return bytes(node.accept().wait().recv().wait().data) == b"hello"


@pytest.mark.parametrize(
    ("address", "target"),
    [
        ("127.0.0.1:0", lambda listener: listener.address),
        ("127.0.0.1:0", lambda listener: (listener.host, listener.port)),
        ("127.0.0.1:0", lambda listener: f" LocalHost:{listener.port} "),
        ("127.0.0.1", lambda listener: listener.address),
        ("localhost:0", lambda listener: ("localhost", listener.port)),
        ("[::1]:0", lambda listener: f"[::1]:{listener.port}"),
        ("[::1]:0", lambda listener: ("::1", listener.port)),
    ],
    ids=["text", "tuple", "name", "no port", "both by name", "ipv6 text", "ipv6 tuple"],
)
def test_listener_is_reached_by(node, remote, address, target):
    assert reaches(node, remote(), target(node.listen(address)))


def test_listener_describes_itself(new_node):
    default, six = new_node().listen(), new_node().listen("[::1]:0")
    assert (default.host, default.address) == ("127.0.0.1", f"127.0.0.1:{default.port}")
    assert (six.host, six.address) == ("::1", f"[::1]:{six.port}")
    assert min(default.port, six.port) > 0


def test_peers_know_their_sockets_and_listener(node, new_node):
    node.listen()
    listener = node.listen()
    theirs = new_node().connect(listener.address).wait()
    ours = node.accept().wait()
    assert ours.local_address == theirs.remote_address == listener.address
    assert ours.remote_address == theirs.local_address != listener.address
    assert ours.listener is listener
    assert theirs.listener is None


def test_address_bytes_need_no_listener(node, remote, link):
    assert isinstance(node.address, bytes)
    assert node.address == node.address
    assert reaches(node, remote(), node.address)
    [peer] = node.peers
    assert (peer.local_address, peer.remote_address, peer.listener) == (None, None, None)
    assert peer.transports == TRANSPORTS[link]


@pytest.mark.parametrize("way", ["listener", "address"])
def test_node_connects_to_itself(node, way):
    out = node.connect(node.listen().address if way == "listener" else node.address).wait()
    back = node.accept().wait()
    assert list(node.peers) in ([out, back], [back, out])
    assert talks(out, back)
    big = out.send(bytes(200 * KiB))
    assert back.recv().wait().size == 200 * KiB
    big.wait()


def test_each_connect_makes_a_separate_peer(node, new_node):
    client, address = new_node(), node.listen().address
    theirs = [client.connect(address).wait() for _ in range(2)]
    assert len(node.peers) == 2
    ours = [node.accept().wait() for _ in range(2)]
    assert list(node.peers) == ours
    theirs[0].close(abort=True).wait()
    ours[0].closed().wait()
    assert talks(theirs[1], ours[1])


def test_two_nodes_connect_to_each_other_at_once(node, remote):
    def cross(node, address):
        connects = [node.connect(address) for _ in range(10)]
        for number, op in enumerate(connects):
            op.wait().send(b"", tag=number).wait()
        return sorted(node.accept().wait().recv().wait().tag for _ in connects)

    other, ours = remote(), node.address
    theirs = other.run(lambda side: side.node.address)
    other.start(lambda side: cross(side.node, ours))
    assert cross(node, theirs) == other.hear() == list(range(10))
    assert len(node.peers) == 20


def test_accept_that_gave_up_takes_no_peer(node, remote):
    assert outcome(node.accept(timeout=0.01)) is towline.Timeout
    assert reaches(node, remote(), node.listen().address)


def test_refused_port_fails_at_once_with_cause_and_cure(node):
    with reserved() as address, within(10), pytest.raises(towline.ConnectError) as error:
        node.connect(address).wait()
    assert isinstance(error.value, ConnectionError)
    assert all(word in str(error.value) for word in (address, "refused", "retry"))


def test_retry_waits_for_the_listener(node, remote):
    with reserved() as address:
        op = node.connect(address, retry=True)
        with within(10, at_least=0.2), pytest.raises(towline.Timeout, match=address):
            node.connect(address, retry=True, timeout=0.2).wait()
        assert not op.done()
        remote().run(lambda side: side.node.listen(address).port)
    assert op.wait().alive


@pytest.mark.parametrize("ending", ["timeout", "cancel", "close"])
def test_connect_to_a_server_that_says_nothing_can_be_ended(node, ending):
    with socket.create_server(("127.0.0.1", 0)) as server:
        op = node.connect(server.getsockname(), timeout=0.2 if ending == "timeout" else 100)
        with server.accept()[0], within(10):
            if ending != "timeout":
                op.cancel() if ending == "cancel" else node.close()
            error = outcome(op)
    errors = {"timeout": towline.Timeout, "cancel": towline.Cancelled, "close": towline.Closed}
    assert error is errors[ending]


def test_server_of_another_kind_is_named_as_such(node):
    with socket.create_server(("127.0.0.1", 0)) as server:
        op = node.connect(server.getsockname())
        with server.accept()[0] as client:
            client.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            with within(10), pytest.raises(towline.ConnectError, match="towline"):
                op.wait()


def test_taken_port_is_an_error_that_names_it(new_node):
    address = new_node().listen().address
    with pytest.raises(towline.ConnectError, match=f"{address}.*in use") as failure:
        new_node().listen(address)
    assert failure.value.errno == errno.EADDRINUSE


def test_closed_listener_frees_its_port_and_keeps_its_peers(node, new_node):
    listener, client = node.listen(QUIET_HOST), new_node()
    theirs = client.connect(listener.address).wait()
    listener.close().wait()
    with reserved(listener.port, QUIET_HOST):
        assert outcome(client.connect(listener.address)) is towline.ConnectError
    assert talks(theirs, node.accept().wait())


@pytest.mark.tls
def test_restarted_server_has_its_port_at_once_and_is_not_the_old_node(node, remote):
    def start(side):
        listener = side.node.listen()
        return listener.address, side.node.address, [port for _, port in listening()]

    old, new = remote(), remote()
    target, address, ports = old.run(start)
    peers = [node.connect(target).wait(), node.connect(address).wait()]
    old.kill()
    new.run(lambda side: [side.node.listen(f"127.0.0.1:{port}").port for port in ports])
    with within(10), pytest.raises(towline.ConnectError):
        node.connect(address).wait()
    assert new.run(lambda side: len(side.node.peers)) == 0
    assert node.connect(target).wait().alive
    eventually(lambda: not any(peer.alive for peer in peers))


def test_damaged_address_is_refused(node, remote):
    def try_each(side, good):
        rng = random.Random(1)
        damaged = [good[:size] for size in range(len(good))] + [good + b"\0", good + good]
        damaged += [rng.randbytes(len(good)) for _ in range(100)]
        damaged += [good[:8] + rng.randbytes(len(good) - 8) for _ in range(100)]
        for bit in range(8 * len(good)):
            damaged.append((int.from_bytes(good) ^ 1 << bit).to_bytes(len(good)))
        for address in damaged:
            with pytest.raises(ValueError, match="address"):
                side.node.connect(address)
        return loaded("libucp")

    other = remote()
    assert other.run(try_each, node.address) == set()
    assert reaches(node, other, node.address)


@pytest.mark.parametrize(
    ("ours", "theirs", "way", "error"),
    [
        ("secret", "secret", "listener", None),
        ("sécret ✓", "sécret ✓", "listener", None),
        ("secret", None, "listener", towline.AuthError),
        ("secret", "secreT", "listener", towline.AuthError),
        ("secret", "secre", "listener", towline.AuthError),
        ("secret", "secrets", "listener", towline.AuthError),
        (None, "secret", "listener", towline.AuthError),
        ("secret", "secret", "address", None),
        ("secret", None, "address", towline.AuthError),
        ("secret", "other", "address", towline.AuthError),
    ],
)
def test_token_decides_who_gets_in(link, new_node, ours, theirs, way, error):
    server = new_node(token=ours)
    op = new_node(token=theirs).connect(
        server.listen().address if way == "listener" else server.address
    )
    assert outcome(op) is error
    assert len(server.peers) == (0 if error else 1)
    if error:
        assert "token" in str(op.exception())
        assert "secre" not in str(op.exception())


def test_token_is_not_in_the_address(new_node):
    assert b"open sesame" not in new_node(token="open sesame").address


@only("shm")
def test_token_comes_from_the_environment_unless_it_is_given(link, new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_TOKEN", "from the environment")
    address = new_node().listen().address
    assert outcome(new_node(token="given").connect(address)) is towline.AuthError
    assert outcome(new_node(token="from the environment").connect(address)) is None


def test_peer_timeout_comes_from_the_environment(new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", " 2.5 ")
    assert new_node().peer_timeout == 2.5


def test_unexpected_limit_comes_from_the_environment(connected, new_node, monkeypatch):
    def flood(side):
        return outcome(
            towline.gather([side.peer.send(bytes(KiB)) for _ in range(2048)], timeout=0.2)
        )

    monkeypatch.setenv("TOWLINE_UNEXPECTED_LIMIT", "1 mib")
    _, other = connected(to=new_node())
    assert other.run(flood) is towline.Timeout


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOWLINE_PEER_TIMEOUT", "soon"),
        ("TOWLINE_PEER_TIMEOUT", "-1"),
        ("TOWLINE_UNEXPECTED_LIMIT", "plenty"),
        ("TOWLINE_TRANSPORTS", "pigeon"),
        ("TOWLINE_SINGLE_COPY", "maybe"),
    ],
)
def test_bad_variable_is_an_error_that_names_it(new_node, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"(?i){name.removeprefix('TOWLINE_')}"):
        new_node()


@pytest.mark.parametrize(
    ("ours", "theirs", "used"),
    [(None, None, "shm"), (None, "tcp", "tcp"), ("tcp", None, "tcp"), (" TCP, shm ", "SHM", "shm")],
)
def test_nodes_use_the_fastest_transport_that_both_allow(new_node, ours, theirs, used):
    address = new_node(transports=ours).listen().address
    assert new_node(transports=theirs).connect(address).wait().transports == TRANSPORTS[used]


@pytest.mark.parametrize(("ours", "theirs"), [("shm", "tcp"), ("tcp", "shm")])
def test_nodes_without_a_common_transport_are_told_so(new_node, ours, theirs):
    address = new_node(transports=ours).listen().address
    with pytest.raises((towline.ConnectError, towline.Unsupported), match="transports"):
        new_node(transports=theirs).connect(address).wait()


def test_neighbours_never_load_ucx(new_node, remote):
    other = remote(new_node().listen().address)
    assert other.run(lambda side: loaded("libucp")) == set()
