"""Two processes connect in turns, each frozen while the other answers, and one dies on the way."""

import contextlib
import os
import socket
import struct

import pytest

from harness import eventually, only
from harness.system import unread

pytestmark = [pytest.mark.each_ucx, only("tcp")]

TURNS = 10  # More than a connection takes.
# Where the two sides' UCX sockets cross, their ports decide which one stays.
PORTS = ["20000-24999", "25000-29999"]


def connect(side, address):
    side.op = side.node.connect(address)


def answer(side):
    """Returns when the node has read all that came, and has then stopped to think."""
    eventually(lambda: not unread() and side.node.stats() and not unread())


def reset_at_death(side):
    """As the kernel does by itself for a socket with bytes to read."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            one = socket.socket(fileno=int(name))
            one.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            one.detach()


def greet(side, address):
    side.node.connect(address).wait().send(b"alive").wait()


@pytest.mark.parametrize("ports", [PORTS, PORTS[::-1]], ids=["up", "down"])
@pytest.mark.parametrize("turns", range(1, TURNS + 1))
def test_survivor_goes_on_after_a_death_at_any_turn(node, remote, turns, ports):
    moving, waiting = (remote(peer_timeout=60, env={"UCX_TCP_PORT_RANGE": p}) for p in ports)
    address = waiting.run(lambda side: side.node.listen().address)
    waiting.freeze()
    moving.run(connect, address)
    for _ in range(turns):
        moving.run(answer)
        moving.freeze()
        moving, waiting = waiting, moving
        moving.thaw()
    moving.run(answer)
    moving.run(reset_at_death)
    moving.kill()
    waiting.thaw()
    waiting.run(answer)
    waiting.run(greet, node.listen().address)
    assert node.accept().wait().recv().wait().data == b"alive"
    eventually(lambda: waiting.run(lambda side: side.node.stats()["peers"]) == 1)
