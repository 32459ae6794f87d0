"""TcpEndpoint, and DLSlime's small names. Those not marked `ours` pass on the real library too."""

# ruff: noqa: F811

import contextlib
import logging

import dlslime
import pytest
from dlslime_kit import memory, new_agent, register, through_json, url  # noqa: F401
from ports import free_port

from harness import eventually


@pytest.fixture
def new_endpoint(adopt):
    with contextlib.ExitStack() as stack:

        def new_endpoint():
            stack.callback((endpoint := dlslime.TcpEndpoint("127.0.0.1")).shutdown)
            return endpoint

        yield new_endpoint


def connect(a, b):
    a.connect(through_json(b.endpoint_info()))
    b.connect(through_json(a.endpoint_info()))
    return a, b


def test_connect_numbers_the_peers_regions_by_name(link, new_endpoint):
    a, b = new_endpoint(), new_endpoint()
    local, here = register(a, "local", b"abcd")
    (z, _), _ = register(b, "z", b"zzzz"), register(b, "m", b"0123")
    assert not a.is_connected()
    connect(a, b)
    assert a.is_connected()
    assert a.read([(here, 0, 2, 1, 2)]).wait() == 0
    assert bytes(local) == b"a23d"
    assert a.write([(here, 1, 3, 0, 1)]).wait_for(20) == 0
    eventually(lambda: bytes(z) == b"zzza")


def test_chunk_starts_at_its_offset_and_an_empty_one_takes_no_receive(link, new_endpoint):
    a, b = connect(new_endpoint(), new_endpoint())
    (out, _), (into, _) = register(a, "out", b"abcdef"), register(b, "into", 6)
    receive = b.recv((into.ctypes.data, 1, 4))
    assert a.send((out.ctypes.data, 0, 0)).wait() == 0
    assert receive.wait_for(0.02) is None
    assert a.send((out.ctypes.data, 2, 3)).wait() == 0
    assert receive.wait_for(20) == receive.wait() == 0
    assert bytes(into) == b".cde.."
    receive = b.recv((into.ctypes.data, 0, 4), exact_size=True)
    a.send((out.ctypes.data, 0, 3)).wait()
    assert receive.wait() == -1


def test_known_name_is_refused_and_a_known_address_keeps_its_handle(new_endpoint):
    endpoint = new_endpoint()
    array, handle = register(endpoint, "w", 8)
    asked = [("w", 8), ("", 8), ("part", 4), ("longer", 9)]
    handles = [endpoint.register_memory_region(name, array.ctypes.data, 0, n) for name, n in asked]
    assert (handle, handles) == (0, [-1, -1, 0, 1])
    lengths = {name: entry["length"] for name, entry in endpoint.mr_info().items()}
    assert lengths == {"w": 8, "part": 8, "longer": 9}


def test_host_and_port_are_enough_and_a_closed_port_leaves_it_unconnected(new_endpoint):
    a, b = new_endpoint(), new_endpoint()
    a.connect({"host": "127.0.0.1", "port": free_port()})
    assert not a.is_connected()
    a.connect({"host": "127.0.0.1", "port": b.endpoint_info()["port"]})
    assert a.is_connected()


def test_refusals_and_shutdown(new_endpoint):
    a, _ = connect(new_endpoint(), new_endpoint())
    into, _ = register(a, "into", 1)
    with pytest.raises(RuntimeError, match="empty assignment"):
        a.read([])
    with pytest.raises(NotImplementedError):
        a.write_with_imm([(0, 0, 0, 0, 1)], 1)
    with pytest.raises(NotImplementedError):
        a.imm_recv()
    receive = a.recv((into.ctypes.data, 0, 1))
    a.shutdown()
    assert (receive.wait(), a.is_connected()) == (-3, False)


def test_small_names():
    short, full = dlslime.Assignment(1, 2, 3, 4), dlslime.Assignment(1, 9, 2, 3, 4)
    for each, remote in (short, 1), (full, 9):
        assert (each.mr_key, each.remote_mr_key) == (1, remote)
        assert (each.target_offset, each.source_offset, each.length) == (2, 3, 4)
    assert int(dlslime.OpCode.WRITE_WITH_IMM_DATA) == 5
    assert dlslime.socket_id("no such device") == 0
    assert (dlslime.obs_enabled(), dlslime.obs_snapshot()) == (False, {"enabled": False})
    names = [dlslime.get_logger(name).name for name in (None, "rpc", "slime.rpc", "slimes")]
    assert names == ["slime", "slime.rpc", "slime.rpc", "slime.slimes"]
    for _ in range(2):
        logger = dlslime.set_log_level("INFO", logger_name="test")
    assert (logger.level, len(logger.handlers)) == (logging.INFO, 1)
    logger.handlers.clear()


@pytest.mark.ours
def test_agents_tcp_link_acts_like_a_tcp_endpoint_on_both_sides(link, new_agent):
    a, b = new_agent("a"), new_agent("b")
    (local, here), (remote, _) = register(a, "local", b"abcd"), register(b, "remote", b"0123")
    b.register_memory_region("shifted", remote.ctypes.data, 1, 3)
    connection = a.connect_to("b", transport="TCP").wait().sync_memory_regions()
    assert connection.transport == b.connect_to("a", transport="auto").transport == "tcp"
    endpoint, regions = connection.endpoint, connection.peer_endpoint_info["mr_info"]
    there = endpoint.register_remote_memory_region("remote", regions["remote"])
    assert endpoint.read([(here, there, 3, 0, 1)]).wait_for(20) == 0
    b.send("a", (remote.ctypes.data, 1, 1)).wait()
    assert a.recv("b", (local.ctypes.data, 2, 1)).wait() == 0
    assert bytes(local) == b"3b1d"
    shifted = endpoint.register_remote_memory_region("shifted", regions["shifted"])
    tail = a.register_memory_region("tail", local.ctypes.data, 2, 2)
    assert regions["shifted"]["length"] == 3
    assert endpoint.read([(tail, shifted, 1, 0, 2)]).wait() == 0
    assert bytes(local) == b"3b23"
    assert a.write("b", [("tail", "shifted", 1, 0, 1)]).wait() == 0
    assert bytes(remote) == b"0323"
    with pytest.raises(RuntimeError, match="same on both sides"):
        b.connect_to("a")
