"""UCX_TCP_PORT_RANGE, when its ports are taken."""

import contextlib
import socket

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
@pytest.mark.parametrize("given_as", ["variable", "option"])
def test_full_range_is_an_error_until_a_port_is_free(link, remote, taken, confined, given_as):
    ports, holders = taken
    if given_as == "variable":
        options = {"env": {"UCX_TCP_PORT_RANGE": ports}}
    else:
        options = {"ucx": {"TCP_PORT_RANGE": ports}}
    caller, callee = (
        remote(**options if side == confined else {}) for side in ("caller", "callee")
    )
    address = callee.run(lambda side: side.node.listen().address)
    complaint = caller.run(try_to_greet, address)
    assert f"every port from {ports.replace('-', ' to ')} is taken" in complaint
    assert "widen UCX_TCP_PORT_RANGE" in complaint
    holders[1].close()
    assert caller.run(try_to_greet, address) is None
    assert callee.run(lambda side: bytes(side.node.recv().wait().data)) == b"hello"
