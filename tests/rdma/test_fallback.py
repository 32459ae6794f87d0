"""Two nodes that both have an active RDMA port, and still cannot use RDMA."""

import os
import resource

import pytest

import towline
from harness import LARGE, MiB, eventually, only, outcome, pattern, same
from harness.confinement import drop_root
from harness.verbs import queue_pairs, record_warnings

pytestmark = [only("rdma"), pytest.mark.usefixtures("link")]

# Each rxe device reaches only itself. Unless UCX compares subnets, it learns that from silence.
SILENT = {"UCX_IB_ROCE_LOCAL_SUBNET": "n"}


@pytest.fixture
def two_nodes(remote):
    def prepare(side):
        side.warnings, side.address = record_warnings(), side.node.listen().address

    def two_nodes(*each, **both):
        sides = [remote(**{"transports": "tcp,rdma", **both, **own}) for own in each]
        for side in sides:
            side.run(prepare)
        return sides

    return two_nodes


def on_different_rails(two_nodes, caller=(), **options):
    """A callee waits for peer_timeout while its caller loads UCX, which is slow the first time."""
    each = dict(caller, interfaces="lo,rxe0"), {"interfaces": "lo,rxe1"}
    return two_nodes(*each, peer_timeout=12, **options)


def fall_back(caller, callee):
    """Checks that the two talk over TCP, and gives the warning of each."""

    def call(side, address):
        peer = side.node.connect(address, timeout=120).wait()
        peer.send(pattern(LARGE)).wait()
        assert same(peer.recv().wait().data, pattern(LARGE))
        return peer.transports, side.warnings()

    def echo(side):
        peer = side.node.accept().wait()
        peer.send(peer.recv().wait().data).wait()
        return peer.transports, side.warnings()

    address = callee.run(lambda side: side.address)
    callee.start(echo)
    results = [caller.run(call, address), callee.hear()]
    assert [transports for transports, _ in results] == [[("tcp", "lo")]] * 2
    return [warning for _, (warning,) in results]


@pytest.mark.parametrize("env", [{}, SILENT], ids=["known", "silent"])
def test_ports_that_cannot_reach_each_other_leave_tcp(two_nodes, env):
    sides = on_different_rails(two_nodes, env=env)
    for warning in fall_back(*sides):
        assert ("nothing came back" if env else "finds no way") in warning
        assert "leave rdma out" in warning
    assert not any(queue_pairs(side.pid) for side in sides)


@pytest.mark.parametrize("env", [{}, SILENT], ids=["known", "silent"])
def test_ports_that_cannot_reach_each_other_are_an_error_without_tcp(two_nodes, env):
    def call(side, address):
        with pytest.raises(towline.ConnectError, match="Name ports that reach each other"):
            side.node.connect(address, timeout=120).wait()
        side.node.close().wait()

    # The probe follows the shorter peer_timeout. The callee must not give up before it ends.
    caller, callee = on_different_rails(two_nodes, {"peer_timeout": 1}, env=env, transports="rdma")
    caller.run(call, callee.run(lambda side: side.address))
    eventually(lambda: not queue_pairs(callee.pid))


@pytest.mark.parametrize("ending", ["cancel", "caller dies", "callee dies"])
def test_connect_that_ends_during_the_probe_leaves_nothing_behind(two_nodes, ending):
    def call(side, address):
        side.op = side.node.connect(address, timeout=120)

    caller, callee = on_different_rails(two_nodes, env=SILENT)
    caller.run(call, callee.run(lambda side: side.address))
    eventually(lambda: queue_pairs(callee.pid) and not callee.run(handshakes))
    survivors = [caller, callee]
    if ending == "cancel":
        caller.run(lambda side: side.op.cancel())
    else:
        survivors.pop(ending == "callee dies").kill()
    if caller in survivors:
        expected = towline.Cancelled if ending == "cancel" else towline.ConnectError
        assert caller.run(lambda side: outcome(side.op)) is expected
    eventually(lambda: not any(queue_pairs(side.pid) for side in survivors))


def handshakes(side):
    return side.node.stats()["handshakes"]


@pytest.mark.parametrize("short", ["connects", "accepts"])
def test_memlock_limit_that_is_too_low_on_one_side_leaves_tcp(two_nodes, short):
    def confine(_):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MiB, 8 * MiB))
        drop_root()

    sides = two_nodes({}, {}, token="sesame")
    sides[short == "accepts"].run(confine)
    for warning in fall_back(*sides):
        assert f"on the node that {short}, `ulimit -l`" in warning


@pytest.mark.newer_ucx
def test_different_versions_of_ucx_leave_tcp(two_nodes):
    if "TOWLINE_UCX_LIBRARY" not in os.environ:
        pytest.skip("needs another UCX than the system's, in TOWLINE_UCX_LIBRARY")
    for warning in fall_back(*two_nodes({}, {"env": {"TOWLINE_UCX_LIBRARY": None}})):
        assert "cannot be mixed" in warning and "TOWLINE_UCX_LIBRARY" in warning
