"""Which UCX a node loads on a host with RDMA ports, and what it does when UCX cannot start.

The ports are stand-ins, so every peer here ends on TCP. tests/rdma has those that can use verbs.
"""

import ctypes
import os
import resource

import pytest

import towline
from harness import LARGE, MiB, pattern, same
from harness.confinement import drop_root
from harness.system import loaded
from harness.ucx import stand_in_ports, system_library, wheel_library
from harness.verbs import record_warnings

needs_two = pytest.mark.skipif(not system_library(), reason="needs a system UCX beside the wheel's")
WHEEL = os.path.realpath(wheel_library())


def talk(before=None, **options):
    """Connects three times. Gives the one warning, and the copies of UCX in the process."""
    warning = record_warnings()
    if before:
        before()
    with towline.Node() as callee, towline.Node(**options) as caller:
        address = callee.listen().address
        for _ in range(3):
            peer = caller.connect(address).wait()
            send = peer.send(pattern(LARGE))
            assert same(callee.recv().wait().data, pattern(LARGE))
            send.wait()
            assert peer.transports == [("tcp", "lo")]
        texts = warning(count=2)
    causes = {text.partition("is reached over TCP in place of RDMA: ")[2] for text in texts}
    assert len(texts) == 2 and len(causes) == 1, texts
    return causes.pop(), loaded("libucp")


@pytest.fixture
def with_ports(patient, spawn, tmp_path):
    def with_ports(function, library=None, **env):
        options = stand_in_ports(tmp_path)
        options["env"] |= {"TOWLINE_UCX_LIBRARY": library, **env}
        return spawn(lambda _: function(), **options).join()

    return with_ports


def test_host_without_rdma_ports_loads_no_ucx_whatever_its_settings(spawn):
    def run(_):
        with towline.Node(transports="tcp,rdma", ucx={"TLS": "tcp"}) as node:
            return node.connect(node.listen().address).wait().transports, loaded("libuc")

    assert spawn(run).join() == ([("tcp", "lo")], set())


@pytest.mark.parametrize("chosen", [None, "all"])
def test_variables_that_keep_modules_out_are_set_only_while_ucx_loads(with_ports, chosen):
    def run():
        talk()
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        return getenv(b"UCX_MODULES")

    assert with_ports(run, UCX_MODULES=chosen) == (chosen and chosen.encode())


def test_ucx_without_verbs_leaves_tcp(with_ports):
    cause, libraries = with_ports(talk, wheel_library())
    assert "UCX could not start on mlx5_0:1" in cause and "towline doctor" in cause
    assert libraries == {WHEEL}


@needs_two
def test_system_library_is_preferred_to_the_wheel(with_ports):
    _, [library] = with_ports(talk)
    assert library != WHEEL


def test_missing_library_leaves_tcp_and_is_named(with_ports):
    cause, libraries = with_ports(talk, "/nowhere/libucp.so.0")
    assert "/nowhere/libucp.so.0" in cause and "libucx0" in cause
    assert not libraries


def test_missing_library_is_an_error_if_either_side_allows_only_rdma(with_ports):
    def run():
        for ours, theirs in ("rdma", "tcp,rdma"), ("tcp,rdma", "rdma"):
            with towline.Node(transports=ours) as a, towline.Node(transports=theirs) as b:
                op = a.connect(b.listen().address)
                with pytest.raises(towline.Unsupported, match=r"/nowhere/libucp.*libucx0"):
                    op.wait()

    with_ports(run, "/nowhere/libucp.so.0")


def test_library_that_something_else_has_loaded_is_the_one_used(with_ports):
    assert with_ports(lambda: talk(lambda: ctypes.CDLL(WHEEL)))[1] == {WHEEL}


@needs_two
def test_choice_of_a_second_library_names_both(with_ports):
    cause, [library] = with_ports(
        lambda: talk(lambda: ctypes.CDLL(system_library())), wheel_library()
    )
    assert wheel_library() in cause and os.path.dirname(library)[4:] in cause


def test_setting_that_ucx_refuses_is_named(with_ports):
    assert "RNDV_THRESH=soon" in with_ports(lambda: talk(ucx={"RNDV_THRESH": "soon"}))[0]


def test_low_memlock_limit_leaves_tcp(with_ports):
    def confine():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (MiB, MiB))
        drop_root()

    cause, libraries = with_ports(lambda: talk(confine), TOWLINE_TOKEN="sesame")
    assert "ulimit -l unlimited" in cause and not libraries


def test_child_that_was_forked_after_ucx_had_started_uses_tcp(with_ports):
    def run():
        talk()
        if not (child := os.fork()):
            try:
                os._exit("forked" not in talk()[0])
            finally:
                os._exit(2)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert with_ports(run) == 0


@pytest.mark.parametrize(
    ("variable", "options", "offered"),
    [
        ("lo", {}, False),
        (" ^mlx5_0\r", {}, False),
        ("lo, mlx5_0:1", {}, True),
        ("all", {}, True),
        ("lo", {"interfaces": "mlx5_0"}, True),
        ("all", {"interfaces": "mlx5_0", "ucx": {"NET_DEVICES": "mlx5_0:2"}}, False),
    ],
)
def test_net_devices_chooses_the_rdma_ports(with_ports, variable, options, offered):
    def run():
        with towline.Node(**options) as node:
            node.connect(node.listen().address).wait()
        return bool(loaded("libucp"))

    assert with_ports(run, UCX_NET_DEVICES=variable, TOWLINE_INTERFACES=None) == offered
