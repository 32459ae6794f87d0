"""Wrong arguments raise at the call and start nothing; ordinary variations work."""

import enum
import math
import types
from fractions import Fraction

import numpy as np
import pytest

import towline
from harness import only, outcome

pytestmark = only("shm")

WRONG = [
    ("peer.send()", TypeError, "needs the argument 'buffer'"),
    ("peer.send(b'', 7)", TypeError, r"tag=\.\.\."),
    ("peer.send(b'', buffer=b'')", TypeError, "multiple values"),
    ("peer.send(b'', tags=7)", TypeError, "unexpected keyword argument 'tags'"),
    ("peer.send('text')", TypeError, r"encode\(\)"),
    ("peer.send(None)", TypeError, "NoneType is not a buffer"),
    ("peer.send({})", TypeError, "dict is not a buffer"),
    ("peer.send([1, 2])", TypeError, "int is not a buffer"),
    ("peer.send([[b'']])", TypeError, "flat list"),
    ("peer.send(b'', tag=-1)", ValueError, r"tag must be from 0 to 2\*\*64 - 1"),
    ("peer.send(b'', tag=2**64)", ValueError, r"tag must be from 0 to 2\*\*64 - 1"),
    ("peer.send(b'', tag=1.0)", TypeError, "tag must be an integer"),
    ("peer.send(b'', tag=None)", TypeError, "tag must be an integer"),
    ("peer.recv(100)", TypeError, "int is not a buffer"),
    ("peer.recv(tag='7')", TypeError, "tag must be an integer"),
    ("peer.recv(mask=1)", ValueError, "pass tag= too"),
    ("node.recv(tag=1, mask=-1)", ValueError, "mask must be from 0"),
    ("peer.probe(7)", TypeError, r"tag=\.\.\."),
    ("node.probe(timeout=1)", TypeError, "unexpected keyword"),
    ("peer.flush(1)", TypeError, r"keep=\.\.\."),
    ("peer.close(True)", TypeError, r"abort=\.\.\."),
    ("peer.estimate(-1)", ValueError, "size must be from 0"),
    ("node.connect()", TypeError, "needs the argument 'target'"),
    ("node.connect(7000)", TypeError, "host:port"),
    ("node.connect(listener)", TypeError, "host:port"),
    ("node.connect(('127.0.0.1', 1.5))", TypeError, "host:port"),
    ("node.connect('127.0.0.1')", ValueError, "no port"),
    ("node.connect('')", ValueError, "host:port"),
    ("node.connect('127.0.0.1:65536')", ValueError, "port"),
    ("node.connect(('127.0.0.1', -1))", ValueError, "port"),
    (r"node.connect(listener.address + '\0')", ValueError, "null"),
    ("node.connect(listener.address.encode())", ValueError, "address"),
    ("node.listen(7000)", TypeError, "host:port"),
    ("node.listen('127.0.0.1:http?')", ValueError, "port"),
    ("op.wait(-1)", ValueError, "0 or more seconds"),
    ("op.on_done(None)", TypeError, "needs a function"),
    ("op.add_done_callback(print, context={})", TypeError, "Context"),
    ("gather(op)", TypeError, r"gather\(\[a, b\]\)"),
    ("gather(op, op)", TypeError, r"gather\(\[a, b\]\)"),
    ("gather([op, None])", TypeError, r"item 1.*asyncio\.gather"),
    ("gather(None)", TypeError, "not iterable"),
    ("buffer(4096)", TypeError, "needs the argument 'size'"),
    ("buffer(0, 1)", ValueError, "no memory"),
    ("buffer(4096, -1)", ValueError, "size must be from 0"),
    ("buffer(2**64 - 1, 2)", ValueError, "no memory"),
    ("Node('secret')", TypeError, r"Node\(\) takes 0 positional"),
    ("Node(tokens='secret')", TypeError, r"Node\(\) got an unexpected keyword"),
    ("Node(token=7)", TypeError, "token must be a string"),
    (r"Node(token='a\0b')", ValueError, "null byte"),
    ("Node(transports='pigeon')", ValueError, "pigeon.*shm"),
    ("Node(transports=[])", ValueError, "transports is empty"),
    ("Node(interfaces=[1])", TypeError, "interfaces must be a string or a list"),
    ("Node(peer_timeout=0)", ValueError, "peer_timeout must be more than 0"),
    ("Node(peer_timeout=nan)", ValueError, "peer_timeout must be more than 0"),
    ("Node(peer_timeout='10')", TypeError, "peer_timeout must be a number"),
    ("Node(unexpected_limit='much')", ValueError, "unexpected_limit"),
    ("Node(unexpected_limit=-1)", ValueError, "unexpected_limit"),
    ("Node(unexpected_limit=[])", TypeError, "unexpected_limit must be a size"),
    ("Node(ucx=['TLS'])", TypeError, "ucx must be a dict"),
    ("Node(ucx={'TLS': None})", TypeError, "strings or numbers"),
    ("Node(ucx={'TLS': 'tcp;self'})", ValueError, "no ';'"),
    *((f"{name}()", TypeError, "cannot create") for name in ("Op", "Peer", "Listener", "Message")),
]

TIMED = [
    *("peer.send(b'', ", "peer.recv(", "peer.flush(", "peer.close(", "peer.closed("),
    *("node.recv(", "node.flush(", "node.accept(", "node.close(", "listener.close("),
    *("node.connect(listener.address, ", "gather([op], "),
]


@pytest.fixture
def refuses(node, pair):
    """refuses(source, error, text) runs the call, and checks that it has changed nothing."""
    given = types.SimpleNamespace(node=node, peer=pair[0], listener=node.listen(), nan=math.nan)
    given.op = node.recv()

    def refuses(source, error, text):
        with pytest.raises(error, match=text):
            eval(source, {**vars(towline), **vars(given)})
        assert [op["kind"] for op in node.stats()["pending"]] == ["recv"]
        assert node.stats()["messages_sent"] == 0
        assert node.peers == [pair[0]]

    return refuses


@pytest.mark.parametrize(("source", "error", "text"), WRONG, ids=[row[0] for row in WRONG])
def test_wrong_call_raises_at_once_and_starts_nothing(refuses, source, error, text):
    refuses(source, error, text)


@pytest.mark.parametrize("call", TIMED)
def test_every_op_checks_its_timeout(refuses, call):
    for value, error in [("-1", ValueError), ("nan", ValueError), ("'1'", TypeError)]:
        refuses(f"{call}timeout={value})", error, "timeout must be 0 or more seconds")


def test_gathers_nest_only_so_deep(link):
    op = towline.gather([])
    with pytest.raises(ValueError, match="at most 100 deep"):
        for _ in range(101):
            op = towline.gather([op])


def test_tags_may_be_any_kind_of_integer(pair):
    for tag in (True, np.uint64(2**64 - 1), np.int8(3), enum.IntEnum("Tag", "DATA").DATA):
        pair[0].send(buffer=b"", **{"".join("tag"): tag})  # A keyword that is not interned.
        assert pair[1].recv(into=None, tag=tag, mask=None).wait().tag == tag


def test_timeouts_may_be_any_kind_of_number(pair):
    for timeout in (0, np.float32(0.001), np.int64(0), Fraction(1, 1000), 1e-300):
        assert outcome(pair[0].recv(timeout=timeout)) is towline.Timeout
    for timeout in (None, math.inf, 1e300, 2**70):
        op = pair[0].recv(timeout=timeout)
        assert outcome(pair[0].recv(timeout=0.002)) is towline.Timeout
        pair[1].send(b"")
        assert outcome(op) is None


def test_options_and_addresses_take_their_ordinary_forms(link, new_node):
    server = new_node(token=b"secret", transports={"shm"}, unexpected_limit=np.int64(1 << 20))
    client = new_node(token="secret", interfaces=("lo",), peer_timeout=np.float32(50), ucx={})
    host, port = "127.0.0.1", server.listen(("127.0.0.1", 0)).port
    for target in ([host, port], (host, str(port)), (host, np.uint16(port)), f" {host}:{port}\n"):
        assert client.connect(target).wait().remote_address == f"{host}:{port}"
    for target in (bytearray(server.address), np.frombuffer(server.address, np.uint8)):
        assert client.connect(target=target).wait().alive
