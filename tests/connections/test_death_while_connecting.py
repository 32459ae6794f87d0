"""Two processes connect in turns, each frozen while the other answers, and one of them leaves."""

import contextlib
import os
import socket
import struct

import pytest

import towline
from harness import eventually, only
from harness.checks import short_timeout
from harness.system import accepted, descriptors, unread, unread_at

pytestmark = [only("tcp"), pytest.mark.usefixtures("patient")]

TURNS = 10  # More than a connection takes.


def listen(side):
    return int(side.node.listen().address.rpartition(":")[2])


def connect(side, port):
    """Returns when the first message waits for a callee that is frozen."""
    side.op = side.node.connect(f"127.0.0.1:{port}")
    eventually(lambda: unread_at(port))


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
    side.friend = side.node.connect(address).wait()
    side.friend.send(b"alive").wait()


def peers(side):
    return side.node.stats()["peers"]


def give_up(side, port):
    eventually(lambda: not accepted(port), 30)
    answer(side)


def hear_of_hang_up(side):
    with pytest.raises(towline.ConnectError, match="dropped the connection"):
        side.op.wait()


def take_turns(moving, waiting, turns, between=lambda: None):
    """Returns the side that moved last, and the frozen one."""
    for _ in range(turns):
        moving.run(answer)
        moving.freeze()
        between()
        moving, waiting = waiting, moving
        moving.thaw()
    moving.run(answer)
    return moving, waiting


@pytest.mark.parametrize("turns", range(1, TURNS + 1))
def test_survivor_goes_on_after_a_death_at_any_turn(node, remote, turns):
    caller, callee = remote(), remote()
    port = callee.run(listen)
    callee.freeze()
    caller.run(connect, port)
    dying, survivor = take_turns(caller, callee, turns)
    dying.run(reset_at_death)
    dying.kill()
    survivor.thaw()
    survivor.run(answer)
    survivor.run(greet, node.listen().address)
    assert node.accept().wait().recv().wait().data == b"alive"
    eventually(lambda: survivor.run(peers) == 1)


@contextlib.contextmanager
def straight(caller, port):
    caller.run(connect, port)
    yield lambda: None


@contextlib.contextmanager
def relay(caller, port):
    """Has the caller connect through it. What it gives passes bytes on, but never a hang-up."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        caller.run(connect, door.getsockname()[1])
        with door.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:

            def pass_on():
                for source, sink in (near, far), (far, near):
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        sink.sendall(source.recv(1 << 16, socket.MSG_DONTWAIT))

            yield pass_on


@pytest.fixture
def sides(node, remote):
    """A caller, a callee that soon gives up, and its port."""
    caller = remote()
    callee = remote(peer_timeout=short_timeout())
    callee.run(greet, node.listen().address)
    return caller, callee, callee.run(listen)


@pytest.mark.parametrize("way", [straight, relay])
@pytest.mark.parametrize(("turns", "later"), [(3, 2), (5, 0)])
def test_callee_outlives_a_caller_that_it_gave_up_on(node, sides, turns, later, way):
    caller, callee, port = sides
    callee.freeze()
    with way(caller, port) as pass_on:
        take_turns(caller, callee, turns, pass_on)
        callee.run(give_up, port)
        callee.freeze()
        pass_on()
        caller.thaw()
        take_turns(caller, callee, later, pass_on)
        caller.kill()
    callee.thaw()
    callee.run(answer)
    callee.run(lambda side: side.friend.send(b"still").wait())
    friend = node.accept().wait()
    assert [friend.recv().wait().data for _ in range(2)] == [b"alive", b"still"]


def test_caller_that_wakes_long_after_the_callee_let_go_of_it_is_told(sides):
    caller, callee, port = sides
    before = callee.run(lambda side: descriptors())
    callee.freeze()
    caller.run(connect, port)
    take_turns(caller, callee, 3)
    eventually(lambda: callee.run(lambda side: descriptors()) <= before, 30)
    callee.freeze()
    caller.thaw()
    take_turns(caller, callee, 2)
    caller.run(hear_of_hang_up)
    caller.kill()
    callee.thaw()
    callee.run(answer)
    assert callee.run(peers) == 1
