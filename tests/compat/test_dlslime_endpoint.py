"""RDMAEndpoint, pools and devices: the part of DLSlime that needs no registry."""

import contextlib
import ctypes
import gc
import mmap
import os
import time

import dlslime
import numpy as np
import pytest
from dlslime import RDMAContext, RDMAEndpoint, RDMAMemoryPool
from dlslime_kit import chunk, in_thread, memory, register, stays_pending, through_json  # noqa: F401

from harness import LARGE, MiB, descriptors, eventually, pattern, same, small_and_large


@pytest.fixture
def new_endpoint(adopt):
    with contextlib.ExitStack() as stack:

        def new_endpoint(*args, **how):
            stack.callback((endpoint := RDMAEndpoint(*args, **how)).shutdown)
            return endpoint

        yield new_endpoint


def connect(a, b):
    a.connect(through_json(b.endpoint_info()))
    b.connect(through_json(a.endpoint_info()))
    return a, b


@pytest.fixture
def ends(new_endpoint):
    return connect(new_endpoint(), new_endpoint())


def share(a, b, name, here, there):
    """Registers memory on both sides. Gives both arrays, and a's two handles."""
    (local, handle), (remote, _) = register(a, name, here), register(b, name, there)
    return local, remote, (handle, a.register_remote_memory_region(name, b.mr_info()[name]))


def test_names_are_in_the_extension_too():
    from dlslime import _slime_c

    names = ["available_nic", "RDMAEndpoint", "RDMAContext", "RDMAMemoryPool", "discover_topology"]
    assert all(getattr(_slime_c, name) is getattr(dlslime, name) for name in names)


def test_there_are_always_two_nics_and_each_makes_an_endpoint(new_endpoint):
    first, second, *_ = nics = dlslime.available_nic()
    assert type(nics) is list
    a = new_endpoint(device_name=first, ib_port=1, link_type="RoCE", num_qp=4, worker=None)
    local, _, handles = share(*connect(a, new_endpoint(second, 1, "IB")), "w", 2, b"ok")
    assert a.read([(*handles, 0, 0, 2)]).wait() == 0
    assert bytes(local) == b"ok"


def test_topology_is_the_resource_record():
    record = dlslime.discover_topology(preferred_device="mlx5_9", preferred_link_type="IB")
    assert through_json(record) == record
    assert record["schema_version"] == 1
    assert abs(record["topology_epoch"] - time.time()) < 60
    assert record["host"]["hostname"] == os.uname().nodename
    assert type(record["host"]["address"]) is str
    assert record["accelerators"] == record["memory_keys"] == []
    assert dlslime.available_nic()[0] == record["nics"][0]["name"]
    for nic in record["nics"]:
        assert set(nic) == {"name", "health", "numa_node", "pci_bus_id", "ports"}
        assert nic["health"] in ("AVAILABLE", "DEGRADED")
        assert all(type(port["port"]) is int for port in nic["ports"])
        assert {port["link_type"] for port in nic["ports"]} <= {"RoCE", "IB"}


def test_rdma_ports_are_listed_by_device_and_the_preferred_one_first():
    from dlslime._topology import record_of

    def nic(name, kind, state, *addresses):
        place = {"pci": "0000:17:00.0", "numa_node": 1}
        return {"name": name, "kind": kind, "state": state, "addresses": addresses, **place}

    nics = [
        nic("lo", "loopback", "up", "127.0.0.1"),
        nic("eth0", "ip", "up", "10.0.0.5"),
        nic("mlx5_0:1", "roce", "down"),
        nic("mlx5_1:1", "infiniband", "down"),
        nic("mlx5_1:2", "infiniband", "up"),
    ]
    record = record_of({"host": "h", "nics": nics}, "mlx5_1", 0)
    assert record["host"] == {"hostname": "h", "address": "10.0.0.5"}
    health = [(nic["name"], nic["health"]) for nic in record["nics"]]
    assert health == [("mlx5_1", "AVAILABLE"), ("mlx5_0", "DEGRADED")]
    assert record["nics"][0]["ports"][1] == {"port": 2, "state": "ACTIVE", "link_type": "IB"}


def test_info_lists_each_region_and_an_integer_is_a_name(new_endpoint):
    endpoint = new_endpoint()
    array, handle = register(endpoint, 7, 16)
    info = endpoint.endpoint_info()
    assert through_json(info) == info
    assert info["mr_info"] == endpoint.mr_info()
    entry = info["mr_info"]["mr_7"]
    assert (entry["handle"], entry["addr"], entry["length"]) == (handle, array.ctypes.data, 16)
    assert type(handle) is type(entry["rkey"]) is int


def test_handles_give_the_remote_offset_first_in_both_directions(link, ends):
    a, b = ends
    local, remote, handles = share(a, b, "w", b"abcdefgh", b"01234567")
    assert a.read([(*handles, 1, 5, 2)], None).wait() == 0
    assert bytes(local) == b"abcde12h"
    future = a.write([(*handles, 6, 0, 2), (*handles, 0, 3, 1)], stream=None)
    assert future.wait() == future.wait() == 0
    assert bytes(remote) == b"d12345ab"


def test_offset_moves_the_start_of_the_region(ends):
    a, b = ends
    local, remote = np.zeros(8, np.uint8), np.arange(8, dtype=np.uint8)
    here = a.register_memory_region("w", local.ctypes.data, 1, 4)
    b.register_memory_region("w", remote.ctypes.data, 4, 4)
    there = a.register_remote_memory_region("w", b.mr_info()["w"])
    a.read([(here, there, 1, 0, 3)]).wait()
    assert local.tolist() == [0, 5, 6, 7, 0, 0, 0, 0]
    with pytest.raises(RuntimeError):
        a.read([(here, there, 1, 0, 4)]).wait()


def test_remote_memory_registers_before_connect_and_one_call_does_not_wait(new_endpoint):
    a, b = new_endpoint(), new_endpoint()
    local, _, handles = share(a, b, "w", 2, b"ok")
    with pytest.raises(RuntimeError, match="not connected"):
        a.read([(*handles, 0, 0, 2)])
    a.connect(b.endpoint_info())
    a.read([(*handles, 0, 0, 2)]).wait()
    assert bytes(local) == b"ok"


def test_local_and_remote_handles_are_numbered_apart(ends):
    a, b = ends
    (first, zero), _ = register(a, "first", 1), register(a, "second", 1)
    register(b, "x", b"x"), register(b, "y", b"y")
    assert a.register_remote_memory_region("any name", b.mr_info()["y"]) == zero == 0
    a.read([(0, 0, 0, 0, 1)]).wait()
    assert bytes(first) == b"y"


@pytest.mark.parametrize("bad", [(7, 0, 2), (0, 7, 2), (-1, 0, 1), (0, 0, -1), (2**64, 0, 1)])
def test_range_outside_its_region_touches_nothing(ends, bad):
    a, b = ends
    *first, one = share(a, b, "one", b"aaaaaaaa", b"bbbbbbbb")
    *_, other = share(a, b, "other", 8, 8)
    for transfer in a.read, a.write:
        with pytest.raises(RuntimeError, match="out of range"):
            transfer([(*one, 0, 0, 8), (*other, *bad)]).wait()
    assert list(map(bytes, first)) == [b"aaaaaaaa", b"bbbbbbbb"]


def test_wrong_assignments_and_arguments_are_refused_at_the_call(ends):
    a, b = ends
    *_, handles = share(a, b, "w", 8, 8)
    for row in (*handles, 0, 1), ("w", "w", 0, 0, 1):
        with pytest.raises(TypeError, match="assignment"):
            a.read([row])
    for row in (9, handles[1], 0, 0, 1), (handles[0], 9, 0, 0, 1):
        with pytest.raises(RuntimeError, match="handle 9 is not registered"):
            a.read([row])
    with pytest.raises(ValueError, match="32 bits"):
        a.write_with_imm([], 1 << 32)
    with pytest.raises(RuntimeError, match="endpoint_info"):
        a.connect({"mr_info": {}})
    a.connect(b.endpoint_info())
    with pytest.raises(RuntimeError, match="connected already"):
        a.connect(a.endpoint_info())
    assert a.read([]).wait() == 0


def test_registering_does_not_touch_the_memory(ends):
    forbidden = mmap.mmap(-1, MiB)
    address = np.frombuffer(forbidden, np.uint8).ctypes.data
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(MiB), 0) == 0
    assert ends[0].register_memory_region("w", address, 0, MiB) == 0
    ends[0].shutdown()


def test_notices_queue_in_order_and_follow_their_data(link, ends):
    a, b = ends
    _, big, big_handles = share(a, b, "big", bytes(pattern(8 * MiB)), 8 * MiB)
    _, small, small_handles = share(a, b, "small", b"!", 1)
    early = b.imm_recv()
    rows = [(*big_handles, 0, 0, 8 * MiB), (*small_handles, 0, 0, 1)]
    writes = [a.write_with_imm(rows, 2**32 - 1), a.write_with_imm(rows[1:], imm_data=-7)]
    assert early.wait() == 0
    assert same(big[-8:], pattern(8 * MiB)[-8:])
    assert bytes(small) == b"!"
    writes += [a.write_with_imm([], 3), a.write_with_imm(rows[1:])]
    assert [write.wait() for write in writes] == [0] * 4
    notices = [early, b.imm_recv(), b.imm_recv(None), b.imm_recv(stream=None)]
    assert [notice.wait() for notice in reversed(notices)] == [0] * 4
    assert [notice.imm_data() for notice in notices] == [2**32 - 1, -7, 3, 0]


@small_and_large
def test_nth_send_pairs_with_nth_receive_and_the_offset_is_ignored(link, new_endpoint, size):
    a, b = new_endpoint(), new_endpoint()
    out, into = [pattern(size, n) for n in range(3)], np.zeros((3, size), np.uint8)
    futures = [b.recv(chunk(into[0]))]
    connect(a, b)
    futures += [a.send((each.ctypes.data, 5, size), stream_handler=None) for each in out]
    futures += [b.recv((each.ctypes.data, 9, size), None) for each in into[1:]]
    assert [future.wait() for future in futures] == [0] * 6
    assert all(map(same, out, into))


def test_message_that_is_too_long_fails_its_receive_alone(ends, caplog):
    a, b = ends
    out, into = pattern(16), np.zeros(8, np.uint8)
    a.send(chunk(out)).wait(), a.send(chunk(out[8:])).wait()
    assert [b.recv(chunk(into)).wait(), b.recv(chunk(into)).wait()] == [403, 0]
    assert same(into, out[8:])
    assert "a message of 16 bytes was dropped" in caplog.text


def test_shutdown_wakes_every_waiter_and_until_then_a_notice_stays_pending(link, ends):
    a, b = ends
    *_, handles = share(a, b, "w", 8, 8)
    buffer = pattern(LARGE)
    futures = [a.imm_recv(), a.recv(chunk(buffer)), a.send(chunk(buffer))]
    waiters = [in_thread(future.wait) for future in futures]
    survivor = in_thread(b.imm_recv().wait)
    assert stays_pending(*waiters)
    a.shutdown(), a.shutdown()
    assert [waiter.result() for waiter in waiters] == [403] * 3
    assert [future.wait() for future in [*futures, a.imm_recv()]] == [403] * 4
    with pytest.raises(RuntimeError, match="completion failed"):
        a.read([(*handles, 0, 0, 1)]).wait()
    assert stays_pending(survivor)
    b.shutdown()
    assert survivor.result() == 403


def owner(parent):
    endpoint = RDMAEndpoint()
    register(endpoint, "w", bytes(pattern(LARGE)))
    endpoint.connect(parent.hear())
    parent.tell(endpoint.endpoint_info())
    ctypes.PyDLL(None).pause()  # It keeps the GIL.


def test_transfers_need_no_call_by_the_owner_and_fail_once_it_is_dead(link, new_endpoint, spawn):
    endpoint, child = new_endpoint(), spawn(owner)
    child.tell(endpoint.endpoint_info())
    endpoint.connect(info := child.hear())
    local, here = register(endpoint, "w", LARGE)
    there = endpoint.register_remote_memory_region("w", info["mr_info"]["w"])
    endpoint.write([(here, there, 0, 0, 4)]).wait()
    endpoint.read([(here, there, 0, 0, LARGE)]).wait()
    assert bytes(local) == b"...." + bytes(pattern(LARGE)[4:])
    receive = endpoint.recv(chunk(local))
    child.kill()
    assert receive.wait() == 403
    for transfer in endpoint.read, endpoint.write, endpoint.write_with_imm:
        future = transfer([(here, there, 0, 0, 4)])
        for _ in range(2):
            with pytest.raises(RuntimeError, match="completion failed"):
                future.wait()


def test_dropped_endpoints_close_but_not_under_their_futures():
    gc.collect()
    before = descriptors()
    a, b = connect(RDMAEndpoint(), RDMAEndpoint())
    local, _, handles = share(a, b, "w", LARGE, bytes(pattern(LARGE)))
    future = a.read([(*handles, 0, 0, LARGE)])
    del a
    future.wait()
    assert same(local, pattern(LARGE))
    del b, future
    eventually(lambda: descriptors() <= before)  # Earlier tests' nodes may be collected.


def test_pool_serves_each_of_its_endpoints_until_memory_is_unregistered(new_endpoint):
    context = RDMAContext()
    assert context.init("mlx5_0", 1, "RoCE") == 0
    pool, early, late = RDMAMemoryPool(context), pattern(8), pattern(8, 1)
    handle = pool.register_memory_region(early.ctypes.data, 8, "early")
    owners = new_endpoint(pool, 2), new_endpoint(pool, num_qp=1, worker=None)
    other = pool.register_memory_region(late.ctypes.data, 8, "late")
    assert (pool.get_handle("early"), pool.get_handle("other")) == (handle, -1)
    assert owners[0].mr_info() == pool.mr_info()

    def read_both(reader):
        local, here = register(reader, "into", 16)
        there = [reader.register_remote_memory_region(*entry) for entry in entries]
        reader.read([(here, there[0], 0, 0, 8), (here, there[1], 0, 8, 8)]).wait()
        return bytes(local)

    entries = pool.mr_info().items()
    readers = [connect(new_endpoint(context), each)[0] for each in owners]
    owners[0].shutdown()
    with pytest.raises(RuntimeError, match="completion failed"):
        read_both(readers[0])
    assert read_both(readers[1]) == bytes(early) + bytes(late)

    results = [pool.unregister_memory_region(each) for each in ("early", handle, other, "x")]
    assert results == [0, -1, 0, -1]
    assert pool.mr_info() == {}
    pool.register_memory_region(late.ctypes.data, 8, "early")
    with pytest.raises(RuntimeError, match="completion failed"):
        readers[1].read([(0, 0, 0, 0, 8)]).wait()


def test_connect_registers_the_peers_regions_in_the_order_of_their_handles(link, new_endpoint):
    a, b = new_endpoint(), new_endpoint()
    local = np.zeros(2, np.uint8)
    assert a.register_memory_region(mr_key=0, data_ptr=local.ctypes.data, offset=0, length=2) == 0
    register(b, "z", b"z"), register(b, "m", b"m")
    info = b.endpoint_info()
    a.connect({**info, "mr_info": dict(sorted(info["mr_info"].items()))})
    a.read([(0, 0, 0, 0, 1), (0, 1, 0, 1, 1)]).wait()
    assert bytes(local) == b"zm"


def test_known_address_keeps_its_handle_and_grows_and_a_taken_name_is_refused(ends):
    a, b = ends
    (local, here), remote = register(a, "w", 8), pattern(8)
    pool, address = b.get_pool(), remote.ctypes.data
    assert pool.register_memory_region(address, 2) == 0
    assert pool.mr_info() == {}
    asked = [("w", address, 4), ("alias", address, 1), ("w", address, 8), ("w", address + 1, 1)]
    assert [b.register_memory_region(name, at, 0, n) for name, at, n in asked] == [0, 0, 0, -1]
    for name, entry in b.mr_info().items():
        local[:] = 0
        a.read([(here, a.register_remote_memory_region(name, entry), 0, 0, 8)]).wait()
        assert same(local, remote)
    moved = a.register_remote_memory_region("moved", {**entry, "addr": address + 4})
    with pytest.raises(RuntimeError, match="completion failed"):
        a.read([(here, moved, 0, 0, 1)]).wait()
    assert (len(pool.mr_info()), pool.unregister_memory_region("w"), pool.mr_info()) == (2, 0, {})


@pytest.mark.parametrize("fate", ["goes on", "dies"])
def test_calls_behind_a_stalled_write_return_and_keep_their_order(link, new_endpoint, spawn, fate):
    endpoint, child = new_endpoint(), spawn(owner)
    child.tell(endpoint.endpoint_info())
    endpoint.connect(child.hear())
    register(endpoint, "old", b"o" * LARGE), register(endpoint, "new", b"n")
    into, _ = register(endpoint, "into", 2)
    endpoint.read([(2, 0, 0, 0, 1)]).wait()
    child.freeze()
    futures = [
        endpoint.write([(0, 0, 0, 0, LARGE)]),
        endpoint.write([(1, 0, LARGE - 1, 0, 1)]),
        endpoint.read([(2, 0, LARGE - 2, 0, 2)]),
    ]
    if fate == "dies":
        child.kill()
        for future in reversed(futures):
            with pytest.raises(RuntimeError, match="completion failed"):
                future.wait()
        return
    child.thaw()
    eventually(lambda: bytes(into) == b"on")  # No wait() is needed to start them.
    assert [future.wait() for future in futures] == [0] * 3
    child.kill()


def writer(parent, info, ending):
    endpoint = RDMAEndpoint()
    endpoint.connect(info)
    register(endpoint, "w", bytes(pattern(8 * LARGE)))
    for start in range(0, 8 * LARGE, LARGE):
        endpoint.write([(0, 0, start, start, LARGE)])
    if ending == "shutdown":
        endpoint.shutdown()


@pytest.mark.parametrize("ending", ["shutdown", "exit", "exit of a fork"])
def test_queued_writes_arrive_although_nobody_waits_for_them(link, new_endpoint, spawn, ending):
    endpoint = new_endpoint()
    into, _ = register(endpoint, "w", 8 * LARGE)
    spawn(writer, endpoint.endpoint_info(), ending, fresh=ending == "exit").join()
    assert same(into, pattern(8 * LARGE))
