"""UCX_TCP_PORT_RANGE, when its ports are taken or still called."""

import contextlib
import socket
import struct

import pytest

import towline
from harness import only

pytestmark = [pytest.mark.each_ucx, only("tcp")]


@pytest.fixture
def taken():
    """Two sockets on adjoining ports, below those that the system hands out."""
    for port in range(30000, 32000, 2):
        with contextlib.ExitStack() as stack:
            try:
                both = [socket.socket() for _ in range(2)]
                for one in both:
                    stack.enter_context(one)
                for offset, one in enumerate(both):
                    one.bind(("127.0.0.1", port + offset))
            except OSError:
                continue
            yield f"{port}-{port + 1}", both
            return


def try_to_greet(side, address):
    try:
        side.node.connect(address).wait().send(b"hello").wait()
    except towline.Error as error:
        return str(error)


@pytest.mark.parametrize("confined", ["caller", "callee"])
@pytest.mark.parametrize(("given_as", "host"), [("variable", "127.0.0.1"), ("option", "127.0.1.1")])
def test_full_range_is_an_error_until_a_port_is_free(link, remote, taken, confined, given_as, host):
    ports, holders = taken
    if given_as == "variable":
        options = {"env": {"UCX_TCP_PORT_RANGE": ports}}
    else:
        options = {"ucx": {"TCP_PORT_RANGE": ports}}
    caller, callee = (
        remote(**options if side == confined else {}) for side in ("caller", "callee")
    )
    address = callee.run(lambda side: side.node.listen(host).address)
    complaint = caller.run(try_to_greet, address)
    assert f"every port from {ports.replace('-', ' to ')} is taken" in complaint
    assert "widen UCX_TCP_PORT_RANGE" in complaint
    holders[1].close()
    assert caller.run(try_to_greet, address) is None
    assert callee.run(lambda side: bytes(side.node.recv().wait().data)) == b"hello"


def keep_calling(parent, port):
    """As the UCX of a peer of the port's last owner would begin."""
    parent.tell()
    while True:
        with socket.socket() as one:
            one.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if one.connect_ex(("127.0.0.1", port)) == 0:
                with contextlib.suppress(OSError):
                    one.sendall(struct.pack("Q", 0xCAFEBABE12345678))
                    parent.hear()


def test_worker_that_is_called_as_it_starts_goes_on(link, node, remote, spawn, taken):
    port = taken[1][0].getsockname()[1]
    taken[1][0].close()
    caller = remote(env={"UCX_TCP_PORT_RANGE": str(port)})
    stranger = spawn(keep_calling, port)
    stranger.hear()
    assert caller.run(try_to_greet, node.listen().address) is None
    stranger.kill()
