"""What `encrypt` hides and protects. The tests that are marked `tls` cover failures under it."""

import asyncio
import contextlib
import itertools
import os
import socket
import ssl
import struct
import subprocess
import sys
import threading

import pytest
from wiretap import DOWN, UP, Wiretap

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern, require, same, within
from harness.checks import short_timeout
from towline import actors

pytestmark = [only("tcp"), pytest.mark.usefixtures("link", "patient")]

TOKEN = "a token that nobody should see"
POLICY, ENCRYPTS, PROOFS = 28, 1 << 4, slice(72, 136)  # In a message of the handshake.
RECORD_HEADER = struct.Struct("!BHH")  # A TLS record's type, version and length.
HANDSHAKE_RECORD, DATA_RECORD = 22, 23
each_asker = pytest.mark.parametrize(
    "asks", [(True, False), (False, True)], ids=["caller", "callee"]
)


@pytest.fixture
def tap():
    """tap(node) is a proxy in front of a new listener of that node."""
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(contextlib.closing(Wiretap(node.listen())))


def meet(caller, callee, address=None):
    out = caller.connect(address or callee.listen().address).wait()
    return out, callee.accept().wait()


def carries(sender, receiver, data):
    sending = sender.send(data)
    received = receiver.recv().wait().data
    sending.wait()
    return same(received, data)


def open_data_socket(proxy, sender, receiver):
    """Sends large messages until one has taken a data socket, and gives that socket's number."""

    def used():
        assert carries(sender, receiver, bytes(MiB))
        return [key for key, seen in list(proxy.streams.items()) if key[0] and len(seen) > 64 * KiB]

    return eventually(used, 60)[0][0]


def split(stream):
    """The two messages of one side's handshake, and what follows them."""
    size = stream.index(b"towline\0", 1)
    return stream[:size], stream[size : 2 * size], stream[2 * size :]


@pytest.mark.parametrize("callers", [True, False])
@pytest.mark.parametrize("callees", [True, False])
@pytest.mark.parametrize("way", ["listener", "address"])
def test_link_is_encrypted_if_either_side_asks(new_node, callers, callees, way):
    callee = new_node(encrypt=callees)
    out, back = meet(new_node(encrypt=callers), callee, way == "address" and callee.address)
    assert out.encrypted == back.encrypted == (callers or callees)
    assert out.trusted and back.trusted
    assert out.transports == [("tcp", "lo")]
    assert carries(out, back, b"there") and carries(back, out, pattern(MiB))


def test_shared_memory_stays_as_it_is(new_node):
    options = {"encrypt": True, "transports": "all", "allow_anyone": True}
    out, back = meet(new_node(token="one", **options), new_node(token="two", **options))
    assert out.transports == [("shm", "memory")]
    assert not out.encrypted and not back.encrypted


def test_encrypt_comes_from_the_environment_unless_it_is_given(new_node, monkeypatch):
    monkeypatch.setenv("TOWLINE_ENCRYPT", " On\r")
    assert meet(new_node(), new_node(encrypt=False))[0].encrypted
    assert not meet(new_node(encrypt=False), new_node(encrypt=False))[0].encrypted
    monkeypatch.setenv("TOWLINE_ENCRYPT", "tls")
    with pytest.raises(ValueError, match=r"TOWLINE_ENCRYPT.*on or off"):
        new_node()
    with pytest.raises(TypeError, match="encrypt must be True or False"):
        new_node(encrypt="false")
    with pytest.raises(ValueError, match="add tcp"):
        new_node(encrypt=True, transports="shm,rdma")


def test_a_node_reaches_itself(new_node):
    node = new_node(encrypt=True)
    out, back = meet(node, node)
    assert out.encrypted and carries(out, back, b"hello")


@each_asker
def test_allow_anyone_needs_something_to_key_by(new_node, asks):
    caller, callee = (
        new_node(token=token, allow_anyone=True, encrypt=ask)
        for token, ask in zip(["one", "two"], asks, strict=True)
    )
    with pytest.raises(towline.AuthError, match=r"same token.*allow_anyone is not enough"):
        meet(caller, callee)
    assert caller.peers == callee.peers == []
    out, back = meet(caller, callee, callee.address)
    assert out.encrypted and not out.trusted and carries(out, back, b"keyed by the secret")


@pytest.mark.parametrize("encrypt", [False, True], ids=["plain", "encrypted"])
def test_capture_shows_no_payload_name_or_secret(new_node, tap, encrypt):
    caller, callee = new_node(token=TOKEN, encrypt=encrypt), new_node(token=TOKEN)
    proxy = tap(callee)
    out, back = meet(caller, callee, proxy.address)
    small, large, memory = b"a small message", pattern(9 * MiB), pattern(MiB, seed=1)
    open_data_socket(proxy, out, back)
    assert carries(out, back, small) and carries(back, out, large)
    assert carries(back, out, callee.address)
    with callee.expose("the region's name", memory):
        copy = bytearray(MiB)
        out.region("the region's name").wait().read(copy).wait()
    assert same(copy, memory)
    captured = proxy.captured()
    texts = [small, large[5 * MiB + 64 :][:16], memory[64:80], callee.address, b"region's name"]
    assert [bytes(text) in captured for text in texts] == [not encrypt] * len(texts)
    assert TOKEN.encode() not in captured
    if encrypt:
        assert b"127.0.0.1" not in captured


def records_of(stream):
    while len(stream) >= RECORD_HEADER.size:
        kind, _, length = RECORD_HEADER.unpack_from(stream)
        yield kind, stream[RECORD_HEADER.size :][:length]
        stream = stream[RECORD_HEADER.size + length :]


def test_all_after_the_handshake_is_tls_1_3_with_ephemeral_keys(new_node, tap):
    callee = new_node(encrypt=True)
    proxy = tap(callee)
    out, back = meet(new_node(), callee, proxy.address)
    assert carries(out, back, b"there") and carries(back, out, b"back")
    for direction in UP, DOWN:
        (kind, hello), *rest = records_of(split(proxy.streams[0, direction])[2])
        assert kind == HANDSHAKE_RECORD
        assert {kind for kind, _ in rest} == {DATA_RECORD}
    cipher, extensions, at = hello[39:41], {}, 44  # In a ServerHello without a session id.
    while at < len(hello):
        kind, length = struct.unpack_from("!HH", hello, at)
        extensions[kind] = hello[at + 4 :][:length]
        at += 4 + length
    pre_shared_key, supported_versions, key_share = 41, 43, 51
    assert extensions.keys() == {pre_shared_key, supported_versions, key_share}
    assert extensions[supported_versions] == b"\3\4"
    assert cipher == b"\x13\1"  # TLS_AES_128_GCM_SHA256


@pytest.mark.parametrize("direction", [UP, DOWN])
@pytest.mark.parametrize("offset", [0, 1, 3, 4, 5, 60, 1000, 70 * KiB])
def test_altered_byte_loses_the_peer_and_is_never_delivered(new_node, tap, direction, offset):
    """The first offsets are those of a record's type, version and length."""
    callee = new_node(encrypt=True)
    proxy = tap(callee)
    ends = meet(new_node(), callee, proxy.address)
    sender, receiver = ends if direction == UP else reversed(ends)
    proxy.flip(0, direction, offset)
    messages = [pattern(size, size) for size in (8, 100, 5 * KiB, 30 * KiB, 200 * KiB)]
    buffers = [bytearray(len(message)) for message in messages]
    receives = [receiver.recv(buffer) for buffer in buffers]
    sends = [sender.send(message) for message in messages]
    assert outcome(receives[-1]) is outcome(sends[-1]) is towline.PeerLost
    assert "altered on the way" in str(receives[-1].exception())
    for op, buffer, message in zip(receives, buffers, messages, strict=True):
        assert outcome(op) is towline.PeerLost or same(buffer, message)
        assert all(got in (0, sent) for got, sent in zip(buffer, bytes(message), strict=True))


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_altered_byte_on_a_data_socket_loses_the_peer(new_node, tap, direction):
    callee = new_node(encrypt=True)
    proxy = tap(callee)
    ends = meet(new_node(), callee, proxy.address)
    sender, receiver = ends if direction == UP else reversed(ends)
    connection = open_data_socket(proxy, sender, receiver)
    proxy.flip(connection, direction, 100 * KiB)
    data = pattern(4 * MiB)
    with pytest.raises(towline.PeerLost, match="altered on the way"):
        while True:
            sending = sender.send(data)
            assert same(receiver.recv().wait().data, data)
    assert outcome(sending) is towline.PeerLost


@pytest.mark.parametrize("socket_kind", ["control", "data"])
def test_record_that_was_made_longer_loses_the_peer_in_time(new_node, tap, socket_kind):
    """Heartbeats would take minutes to make up the bytes that the receiver waits for."""
    callee = new_node(encrypt=True, peer_timeout=short_timeout())
    proxy = tap(callee)
    out, back = meet(new_node(), callee, proxy.address)
    target = open_data_socket(proxy, out, back) if socket_kind == "data" else 0

    def lengthen(connection, direction, offset, data):
        if (connection, direction) == (target, UP):
            assert data[0] == DATA_RECORD
            data[3] = 0x3F
            proxy.alter = lambda *_: None

    with within(30, at_least=0.7):
        proxy.alter = lengthen
        assert outcome(back.recv()) is towline.PeerLost


def test_repeated_record_loses_the_peer(new_node, tap):
    callee = new_node(encrypt=True)
    proxy = tap(callee)
    out, back = meet(new_node(), callee, proxy.address)
    proxy.alter = lambda _, direction, __, data: direction == UP and data.extend(bytes(data))
    assert carries(out, back, b"only once")
    assert outcome(back.recv()) is towline.PeerLost
    out.close(abort=True).wait()


@each_asker
@pytest.mark.parametrize("allow_anyone", [False, True])
@pytest.mark.parametrize("strips", ["wish", "proofs", "both"])
def test_proxy_cannot_turn_encryption_off(new_node, tap, asks, allow_anyone, strips):
    caller, callee = (new_node(encrypt=ask, allow_anyone=allow_anyone) for ask in asks)
    proxy = tap(callee)
    wishes = []

    def strip(connection, direction, offset, data):
        if data.startswith(b"towline\0"):
            wishes.append(data[POLICY] & ENCRYPTS)
            if strips != "proofs":
                data[POLICY] &= ~ENCRYPTS
            if strips != "wish":
                data[PROOFS] = bytes(64)

    proxy.alter = strip
    assert outcome(caller.connect(proxy.address)) is towline.AuthError
    assert any(wishes)
    assert caller.peers == callee.peers == []


def test_relay_cannot_end_tls_with_a_certificate_of_its_own(new_node, tmp_path):
    require("openssl")
    pem = tmp_path / "relay.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    listener = new_node().listen()
    with socket.create_server(("127.0.0.1", 0)) as server:
        op = new_node(encrypt=True).connect(server.getsockname())
        near, far = server.accept()[0], socket.create_connection((listener.host, listener.port))
        with near, far:
            for source, sink in [(near, far), (far, near)] * 2:
                sink.sendall(source.recv(64 * KiB))
            with pytest.raises(ssl.SSLError, match=r"(?i)alert"):
                context.wrap_socket(near, server_side=True)
    with pytest.raises(towline.ConnectError, match="TLS handshake failed"):
        op.wait()


def test_large_messages_in_pieces_cross_both_ways_at_once(new_node):
    ends = meet(new_node(encrypt=True), new_node())
    data = pattern(24 * MiB)
    cuts = [0, 1, 100, 16 * KiB, 32 * KiB + 1, *range(MiB, 2 * MiB, 999), len(data)]
    copies = [bytearray(len(data)) for _ in ends]

    def pieces(buffer, cuts):
        return [memoryview(buffer)[a:b] for a, b in itertools.pairwise(cuts)]

    ops = [
        end.recv(pieces(copy, cuts[::3] + cuts[-1:]))
        for end, copy in zip(ends, copies, strict=True)
    ]
    ops += [end.send(pieces(data, cuts)) for end in ends]
    assert [outcome(op) for op in ops] == [None] * 4
    assert all(same(copy, data) for copy in copies)


def test_traffic_goes_on_when_the_keys_are_renewed(new_node):
    out, back = meet(new_node(encrypt=True), new_node())
    for index in range(2**14 + 100):  # Each is a record of its own.
        out.send(word := index.to_bytes(4))
        assert back.recv().wait().data == word


@pytest.mark.parametrize("library", ["/nonexistent/libssl.so.3", "libm.so.6"])
def test_missing_openssl_is_an_error_with_the_cure(new_node, remote, library):
    other = remote(env={"TOWLINE_OPENSSL_LIBRARY": library})
    node = new_node(encrypt=True)

    def without_openssl(side, address):
        cure = "Install OpenSSL 3.*TOWLINE_OPENSSL_LIBRARY"
        with pytest.raises(towline.Unsupported, match=cure):
            towline.Node(encrypt=True)
        with pytest.raises(towline.Unsupported, match=cure):
            side.node.connect(address).wait()
        return side.node.listen().address

    address = other.run(without_openssl, node.listen().address)
    with pytest.raises(towline.Unsupported, match=r"other side reports.*Install OpenSSL 3"):
        node.connect(address).wait()
    assert node.peers == []
    assert not new_node().connect(address).wait().encrypted


EXIT_IN_MID_TRANSFER = """
import ssl, sys, towline
ssl.create_default_context()
store = towline.serve_store(encrypt=True)
a, b = towline.Node(encrypt=True), towline.Node()
out = a.connect(b.listen().address).wait()
back = b.accept().wait()
towline.open_store(store.url).set("key", b"value")
ops = [back.recv(bytearray(32 << 20)), out.send(bytes(32 << 20))]
print(sum("libssl.so" in path for path in {line.split()[-1] for line in open("/proc/self/maps")}))
sys.stdout.flush()
if sys.argv[1] == "c":
    import ctypes
    ctypes.CDLL(None).exit(0)
"""


@pytest.mark.parametrize("way", ["python", "c"])
def test_pythons_own_openssl_is_shared_and_may_be_cleaned_up_at_exit(way):
    command = [sys.executable, "-c", EXIT_IN_MID_TRANSFER, way]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


def test_forked_child_encrypts_while_its_parent_does(spawn):
    def run(parent):
        a, b = towline.Node(encrypt=True), towline.Node()
        out, back = meet(a, b)
        data, stop = pattern(4 * MiB), threading.Event()

        def stream():
            while not stop.is_set():
                assert carries(out, back, data)

        (streamer := threading.Thread(target=stream)).start()
        statuses = []
        for _ in range(5):
            if not (child := os.fork()):
                c, d = towline.Node(encrypt=True), towline.Node()
                os._exit(not carries(*meet(c, d), b"hello"))
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        streamer.join()
        return statuses, carries(out, back, data)

    assert spawn(run).join() == ([0] * 5, True)


class Served:
    def __init__(self, url):
        self.host, port = url.removeprefix("tcp://").split(":")
        self.port = int(port)


@pytest.mark.parametrize("asker", ["server", "client", "member", None])
def test_tcp_store_is_encrypted_if_anyone_asks(new_node, asker):
    with (
        towline.serve_store(encrypt=asker == "server") as served,
        contextlib.closing(Wiretap(Served(served.url))) as proxy,
    ):
        url = "tcp://{}:{}".format(*proxy.address)
        if asker == "member":
            new_node(encrypt=True).join(url, name="the name").close().wait()
        else:
            with towline.open_store(url, encrypt=asker == "client") as store:
                store.set("the name", b"value")
        captured = proxy.captured()
    assert captured and (b"the name" in captured) == (asker is None)


def test_pool_follows_the_environment(monkeypatch):
    monkeypatch.setenv("TOWLINE_ENCRYPT", "1")

    async def main():
        async with await actors.start_pool(token=TOKEN) as pool:
            with towline.Node(token=TOKEN, encrypt=False) as node:
                return (await node.connect(pool.address)).encrypted

    assert asyncio.run(main())
