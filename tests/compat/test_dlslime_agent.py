"""PeerAgent: links, named memory and transfers."""

# ruff: noqa: F811

import ctypes
from concurrent.futures import ThreadPoolExecutor

import dlslime
import numpy as np
import pytest
from dlslime_kit import (  # noqa: F401
    agents,
    chunk,
    in_thread,
    memory,
    new_agent,
    register,
    stays_pending,
    url,
)

from harness import LARGE, eventually, pattern, same


@pytest.mark.parametrize("order", ["at once", "in turn"])
def test_both_sides_may_ask_for_the_link_and_get_one(link, new_agent, order):
    a, b = new_agent("a"), new_agent("b")
    to_b = a.connect_to("b", "no such", "device", ib_port=9, qp_num=4, min_bw=10**9)
    if order == "in turn":
        to_b.wait()
    to_a = b.connect_to("a", qp_num=4)
    assert to_a.wait() is to_a
    assert to_b.wait(timeout=60) is to_b
    assert a.get_connections() == {"b": {to_b.conn_id: to_b}}
    assert b.get_connections() == {"a": {to_a.conn_id: to_a}}
    assert (to_b.peer_alias, to_b.local_nic) == ("b", "no such")
    assert all(type(each) is str for each in (to_a.conn_id, to_a.local_nic, to_a.remote_nic))
    out, into = pattern(8), np.zeros((2, 8), np.uint8)
    a.send("b", chunk(out)), b.send("a", chunk(out))
    assert a.recv("b", chunk(into[0])).wait() == b.recv("a", chunk(into[1])).wait() == 0
    assert (into == out).all()


def test_one_sides_call_is_enough_and_the_peer_may_register_later(new_agent):
    a = new_agent("a")
    connection = a.connect_to("b")
    assert (connection.state, connection.is_connected()) == ("connecting", False)
    with pytest.raises(TimeoutError):
        connection.wait(0.01)
    b = new_agent("b")
    register(a, "w", b"ok")
    local, _ = register(b, "w", 2)
    connection.wait()
    b.read("a", [("w", 0, 0, 2)]).wait()
    assert bytes(local) == b"ok"
    assert (connection.state, connection.is_connected()) == ("connected", True)
    assert b.query_connection("a", local_nic=None, remote_nic=None).is_connected()
    assert b.query_connection("c") is None


def test_repeat_gives_the_same_link_and_wrong_targets_are_refused(agents):
    a, _ = agents
    assert a.connect_to("b") is a.query_connection("b")
    with pytest.raises(RuntimeError, match="qp_num"):
        a.connect_to("b", qp_num=2)
    with pytest.raises(ValueError, match="cannot target this agent's own alias"):
        a.connect_to("a")
    for alias in "", None, 7:
        with pytest.raises(TypeError):
            a.connect_to(alias)


def test_named_forms_give_the_local_offset_first_and_handles_the_remote(link, agents):
    a, b = agents
    (local, here), (remote, _) = register(a, "w", 128), register(b, "w", 128)
    there = a.get_handle("w", "b")
    assert a.get_handle("w") == here
    forms = [("w", 100, 20, 5)], [("w", "w", 100, 20, 5)], [(here, there, 20, 100, 5)]
    for assign in *forms, ("w", 100, 20, 5), ("w", "w", 100, 20, 5):
        for transfer in a.read, a.write, a.query_connection("b").endpoint.read:
            local[:], remote[:] = np.arange(128), np.arange(128, 256)
            expected = local.copy(), remote.copy()
            if transfer == a.write:
                expected[1][20:25] = local[100:105]
            else:
                expected[0][100:105] = remote[20:25]
            future = transfer("b", assign) if transfer in (a.read, a.write) else transfer(assign)
            assert future.wait() == 0
            assert same(local, expected[0])
            assert same(remote, expected[1])


def test_one_future_covers_a_list_over_several_regions(link, agents):
    a, b = agents
    (k, _), (v, _) = register(a, "k", 4), register(a, "v", 4)
    register(b, "k", b"abcd"), register(b, "values", b"wxyz")
    rows = [("k", 0, 2, 2), ("v", "values", 1, 0, 3), ("k", "values", 3, 3, 1)]
    a.read("b", rows, None, local_nic="any", remote_nic="any").wait()
    assert (bytes(k), bytes(v)) == (b"cd.z", b".wxy")


@pytest.mark.parametrize("row", [("w", 0, 1), ("w", 0, 0, 0, 1), ("w", "w", 0, 0, 0, 1), (0, 0, 1)])
def test_other_field_counts_are_a_type_error(agents, row):
    with pytest.raises(TypeError):
        agents[0].read("b", [row])


def test_offset_only_lengthens_the_region(agents):
    a, b = agents
    local, remote = np.zeros(8, np.uint8), np.arange(8, dtype=np.uint8)
    assert a.register_memory_region("w", local.ctypes.data, 2, 4) == 0
    b.register_memory_region("w", remote.ctypes.data, 4, 1 << 30)
    a.read("b", [("w", 0, 1, 6)]).wait()
    with pytest.raises(RuntimeError, match="out of range"):
        a.read("b", [("w", 0, 0, 1), ("w", 1, 0, 6)]).wait()
    assert local.tolist() == [1, 2, 3, 4, 5, 6, 0, 0]


def test_name_keeps_its_memory_until_it_is_unregistered(link, agents):
    a, b = agents
    local, _ = register(a, "w", 3)

    def read():
        a.read("b", [("w", 0, 0, 3)]).wait()
        return bytes(local)

    assert register(b, "w", b"old")[1] == register(b, "w", b"new")[1]
    assert read() == b"old"
    assert (b.unregister_memory_region("w"), b.unregister_memory_region("w")) == (True, False)
    with pytest.raises(RuntimeError, match="is not published yet"):
        a.read("b", [("w", 0, 0, 3)])
    for n in range(100, 150):
        b.unregister_memory_region("w")
        register(b, "w", b"%d" % n)
        assert read() == b"%d" % n


def test_unknown_names_and_missing_links_raise_at_the_call(agents, new_agent):
    a, b = agents
    register(a, "here", 1), register(b, "there", 1), new_agent("c")
    for call in lambda: a.get_handle("there"), lambda: a.read("b", [("there", 0, 0, 1)]):
        with pytest.raises(RuntimeError, match="is not registered"):
            call()
    for call in lambda: a.get_handle("here", "b"), lambda: a.write("b", [("here", 0, 0, 1)]):
        with pytest.raises(RuntimeError, match="is not published yet"):
            call()
    for transfer in a.read, a.write, a.write_with_imm, a.imm_recv, a.send, a.recv:
        with pytest.raises(RuntimeError, match="not found"):
            transfer("c", None, local_nic=None, remote_nic=None)


def test_names_are_per_agent_and_a_remote_handle_is_for_its_own_peer(agents, new_agent):
    a, b = agents
    register(b, "w", b"b"), register(new_agent("c"), "w", b"c")
    local, here = register(a, "w", 2)
    a.connect_to("c").wait()
    of_b = a.get_handle("w", "b")
    with pytest.raises(RuntimeError, match="not registered for this peer"):
        a.read("c", [(here, of_b, 0, 0, 1)])
    a.read("b", [(here, of_b, 0, 0, 1)]).wait()
    a.read("c", [(here, a.get_handle("w", "c"), 0, 1, 1)]).wait()
    assert bytes(local) == b"bc"


def test_regions_are_described_without_a_link_and_currently(new_agent):
    a, b = new_agent("a"), new_agent("b", device="mlx5_3")
    assert a.list_mem_keys("b") == a.list_mem_keys("nobody") == []
    (array, _), _ = register(b, "z", 8), register(b, "k/../ é", 1)
    names = ["k/../ é", "z"]
    assert a.list_mem_keys("b") == b.list_mem_keys() == b.list_mem_keys("b") == names
    assert a.get_resource("b")["memory_keys"] == b.get_resource()["memory_keys"] == names
    info = a.get_mr_info("b", "z")
    expected = {"agent_name": "b", "mr_name": "z", "device": "mlx5_3", "length": 8}
    assert info.items() >= {**expected, "addr": array.ctypes.data}.items()
    assert info.keys() >= {"ib_port", "link_type", "rkey", "lkey"}
    b.unregister_memory_region("z")
    assert a.get_mr_info("b", "z") is a.get_mr_info("nobody", "z") is None
    assert a.get_connections() == b.get_connections() == {}


def test_connections_endpoint_takes_a_peers_region_info(agents):
    a, b = agents
    (local, here), _ = register(a, "into", 2), register(b, "w", b"ok")
    endpoint = a.query_connection("b").endpoint
    assert isinstance(endpoint, dlslime.RDMAEndpoint)
    there = endpoint.register_remote_memory_region("w", a.get_mr_info("b", "w"))
    endpoint.read([(here, there, 0, 0, 2)]).wait()
    assert bytes(local) == b"ok"


def test_notices_come_from_the_peer_that_is_named(link, agents, new_agent):
    (a, b), c = agents, new_agent("c")
    c.connect_to("b").wait()
    register(a, "w", b"a"), register(c, "w", b"c")
    target, _ = register(b, "w", 2)
    c.write_with_imm("b", [("w", 0, 1, 1)], 3).wait()
    a.write_with_imm("b", [("w", 0, 0, 1)], imm_data=1, stream=None).wait()
    notices = [b.imm_recv("a"), b.imm_recv("c")]
    assert [(each.wait(), each.imm_data()) for each in notices] == [(0, 1), (0, 3)]
    assert bytes(target) == b"ac"


def test_no_access_overtakes_a_write_to_the_same_bytes(link, agents):
    a, b = agents
    size = 48 << 20
    local, _ = register(a, "kv", b"A" * size + b"BBBB....")
    remote, _ = register(b, "kv", size)
    whole = [("kv", 0, 0, size)]
    futures = [a.write("b", whole), a.read("b", [("kv", size + 4, size - 4, 4)])]
    futures += [a.write("b", whole), a.write("b", [("kv", size, size - 4, 4)])]
    assert [future.wait() for future in futures] == [0] * 4
    assert bytes(local[-4:]) == b"AAAA" and bytes(remote[-8:]) == b"AAAABBBB"


@pytest.mark.parametrize("region", ["kv", "flag"])
@pytest.mark.parametrize("one_list", [False, True])
def test_flag_does_not_overtake_the_data_before_it(link, agents, region, one_list):
    a, b = agents
    size = 48 << 20
    for name, length in ("kv", size + 8), ("flag", 8):
        register(a, name, b"A" * length)
    remote = {"kv": register(b, "kv", size + 8)[0], "flag": register(b, "flag", 8)[0]}
    rows = [("kv", 0, 8, size), (region, 0, 0, 8)]

    def write():
        futures = [a.write("b", part) for part in ([rows] if one_list else rows)]
        return {future.wait() for future in futures}

    writing = in_thread(write)
    while remote[region][0] != ord("A") and not writing.done():
        pass
    samples = bytes(remote["kv"][:7:-4096])
    assert writing.result() == {0}
    assert set(samples) == {ord("A")}


def test_notice_without_data_follows_earlier_writes_and_needs_no_region(link, agents):
    a, b = agents
    size = 48 << 20
    register(a, "kv", b"A" * size)
    remote, _ = register(b, "kv", size)
    futures = [a.write("b", [("kv", 0, 0, size)]), a.write_with_imm("b", [], 1)]
    assert b.imm_recv("a").wait() == 0 and bytes(remote[-4:]) == b"AAAA"
    assert [future.wait() for future in futures] == [0, 0]
    b.unregister_memory_region("kv")
    assert a.write_with_imm("b", [], 2).wait() == 0 and b.imm_recv("a").wait() == 0


def test_threads_have_thousands_of_operations_outstanding(link, agents):
    a, b = agents
    count = 4 * 2500
    local, _ = register(a, "w", 8 * count)
    register(b, "w", bytes(pattern(8 * count)))

    def pull(first):
        futures = [a.read("b", ("w", 8 * n, 8 * n, 8)) for n in range(first, count, 4)]
        return {future.wait() for future in futures}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(pull, range(4))) == [{0}] * 4
    assert same(local, pattern(8 * count))


def test_shutdown_drops_links_and_regions_and_wakes_waiters(link, agents):
    a, b = agents
    (local, _), _ = register(a, "w", 1), register(b, "w", b"!")
    notice, receive = in_thread(a.imm_recv("b").wait), in_thread(a.recv("b", chunk(local)).wait)
    never = in_thread(b.connect_to("nobody").wait)
    b.shutdown(), b.shutdown()
    assert (b.get_connections(), b.list_mem_keys(), a.list_agents()) == ({}, [], ["a"])
    assert type(never.exception()) is TimeoutError
    assert receive.result() == 403
    assert a.query_connection("b").state == "failed"
    with pytest.raises(TimeoutError):
        a.query_connection("b").wait()
    with pytest.raises(RuntimeError, match="completion failed"):
        a.read("b", [("w", 0, 0, 1)]).wait()
    assert stays_pending(notice)
    a.shutdown()
    assert notice.result() == 403


def owner(parent, url, seed):
    agent = dlslime.start_peer_agent(url, "owner")
    register(agent, "kv", bytes(pattern(LARGE, seed)))
    parent.tell()
    ctypes.PyDLL(None).pause()  # It keeps the GIL.


def test_owner_makes_no_call_and_is_found_again_after_a_restart(link, url, new_agent, spawn):
    reader = new_agent()
    local, _ = register(reader, "kv", LARGE)
    for seed in range(2):
        child = spawn(owner, url, seed)
        child.hear()
        connection = reader.connect_to("owner").wait()
        reader.read("owner", [("kv", 0, 0, LARGE)]).wait()
        assert same(local, pattern(LARGE, seed))
        child.kill()
        eventually(lambda: connection.state == "failed")  # noqa: B023


@pytest.mark.parametrize("direction", ["read", "write"])
def test_later_row_wins_where_two_have_one_destination(link, agents, direction):
    a, b = agents
    size, count = 64 << 10, 40
    rows = b"".join(bytes([n]) * size for n in range(count))
    source, target = (b, a) if direction == "read" else (a, b)
    register(source, "kv", rows)
    into, _ = register(target, "kv", size + count)
    # Each row covers all of the one before it but for its first byte, and they come from the back.
    moves = [(n, (count - 1 - n) * size) for n in range(count)]
    offsets = moves if direction == "read" else [move[::-1] for move in moves]
    getattr(a, direction)("b", [("kv", *pair, size) for pair in offsets]).wait()
    assert bytes(into) == bytes(reversed(range(count))) + bytes(size - 1) + b"."
