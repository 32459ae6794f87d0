"""`xoscar.collective.xoscar_pygloo` and `xoscar.collective.utils`."""

import contextlib
import os
import signal
import socket
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from ports import free_port
from xoscar.collective import utils
from xoscar.collective import xoscar_pygloo as xp

from harness import eventually, within

SIZE = 3
FLOAT = xp.GlooDataType_t.glooFloat32
TYPES = ["Int8", "Uint8", "Int32", "Uint32", "Int64", "Uint64", "Float16", "Float32", "Float64"]
OPS = ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "UNUSED"]


def at(array):
    return array.ctypes.data


def data(rank, count=6, dtype="float32"):
    return np.random.default_rng(rank).integers(1, 5, count).astype(dtype)


def device():
    return xp.transport.tcp.CreateDevice(xp.transport.tcp.attr("localhost"))


def connect(store, rank, size):
    context = xp.rendezvous.Context(rank, size)
    context.connectFullMesh(store, device())
    return context


def each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def total(context):
    mine, out = np.float32([context.rank + 1]), np.float32([0])
    xp.allreduce(context, at(mine), at(out), 1, FLOAT)
    return out.item()


@pytest.fixture
def everywhere(spawn, tmp_path):
    """Gives what `function(context)` returns on each rank. A rank exits right after that."""

    def rank(parent, function, rank):
        return function(connect(xp.rendezvous.FileStore(str(tmp_path)), rank, SIZE))

    def everywhere(function):
        return [child.join() for child in [spawn(rank, function, r) for r in range(SIZE)]]

    return everywhere


@pytest.fixture
def port():
    return free_port()


def tcp_store(port, **settings):
    options = xp.rendezvous.TCPStoreOptions()
    for name, value in {"port": port, **settings}.items():
        setattr(options, name, value)
    return xp.rendezvous.TCPStore("127.0.0.1", options)


class Notebook(dict):
    set_tcp = dict.__setitem__
    get_tcp = dict.__getitem__

    def wait(self, keys):
        eventually(lambda: set(keys) <= set(self), 60)

    def del_keys(self, keys):
        for key in keys:
            del self[key]


def test_enums_count_from_zero_and_their_members_are_in_the_module():
    for kind, names in [
        (xp.ReduceOp, OPS),
        (xp.AllreduceAlgorithm, ["SUM", "RING", "BCUBE"]),
        (xp.GlooDataType_t, [f"gloo{name}" for name in TYPES]),
    ]:
        assert [kind(number).name for number in range(len(names))] == names
        assert [int(getattr(xp, name)) for name in names] == list(range(len(names)))


@pytest.mark.ours
def test_unspecified_is_the_first_algorithm():
    assert xp.AllreduceAlgorithm.UNSPECIFIED == xp.AllreduceAlgorithm.SUM


def check_allreduce(everywhere, names, ops):
    def rank(context):
        for name in names:
            parts = [data(rank, dtype=name.lower()) for rank in range(SIZE)]
            mine, kind = parts[context.rank].copy(), getattr(xp.GlooDataType_t, f"gloo{name}")
            for op, ufunc in ops.items():
                out = np.zeros_like(mine)
                xp.allreduce(context, at(mine), at(out), 6, kind, getattr(xp.ReduceOp, op))
                assert out.tolist() == ufunc.reduce(parts).tolist()
            assert mine.tolist() == parts[context.rank].tolist()

    everywhere(rank)


def test_allreduce_of_every_type(everywhere):
    ops = {"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum}
    check_allreduce(everywhere, TYPES, ops)


@pytest.mark.ours
def test_bit_operations_take_integers_only(everywhere):
    ops = {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}
    check_allreduce(everywhere, TYPES[:6], ops)
    mine, context = data(0), connect(xp.rendezvous.HashStore(), 0, 1)
    for op in (xp.ReduceOp.BAND, xp.ReduceOp.UNUSED):
        with pytest.raises(RuntimeError, match=op.name.lower()):
            xp.allreduce(context, at(mine), at(mine), 6, FLOAT, op)


def test_allreduce_in_place_by_keyword_with_each_algorithm(everywhere):
    def rank(context):
        for algorithm in map(xp.AllreduceAlgorithm, range(3)):
            mine = data(context.rank)
            buffers = {"sendbuf": at(mine), "recvbuf": at(mine), "size": 6, "datatype": FLOAT}
            xp.allreduce(context=context, **buffers, algorithm=algorithm, tag=5)
            assert mine.tolist() == sum(map(data, range(SIZE))).tolist()

    everywhere(rank)


def test_reduce_writes_on_the_root_only(everywhere):
    def rank(context):
        mine, out = data(context.rank), np.zeros(6, "float32")
        xp.reduce(context, at(mine), at(out), 6, FLOAT, xp.ReduceOp.SUM, 1)
        return mine.tolist(), out.tolist()

    summed = sum(map(data, range(SIZE))).tolist()
    expected = [(data(r).tolist(), summed if r == 1 else [0] * 6) for r in range(SIZE)]
    assert everywhere(rank) == expected


@pytest.mark.parametrize("name", ["allgather", "allgatherv", "gather"])
def test_gathering_is_in_rank_order(everywhere, name):
    def rank(context):
        mine, out = data(context.rank), np.zeros(6 * SIZE, "float32")
        getattr(xp, name)(context, at(mine), at(out), 6, FLOAT, 2)  # The root, or else a tag.
        return out.tolist()

    whole = np.concatenate([data(rank) for rank in range(SIZE)]).tolist()
    assert everywhere(rank) == [[0] * 18 if name == "gather" else whole] * 2 + [whole]


def test_scatter_takes_a_list_of_addresses(everywhere):
    def rank(context):
        parts, out = [data(context.rank + i) for i in range(SIZE)], np.zeros(6, "float32")
        xp.scatter(context, [at(part) for part in parts], at(out), 6, FLOAT, 1)
        return out.tolist()

    assert everywhere(rank) == [data(1 + rank).tolist() for rank in range(SIZE)]


def test_broadcast_fills_the_root_too_and_ignores_the_others_sendbuf(everywhere):
    def rank(context):
        mine, out = data(context.rank), np.zeros(6, "float32")
        xp.broadcast(context, at(mine) if context.rank == 2 else -1, at(out), 6, FLOAT, 2)
        return out.tolist()

    assert everywhere(rank) == [data(2).tolist()] * SIZE


def test_all_to_all_splits_the_total(everywhere):
    def rank(context):
        mine, out = data(context.rank), np.zeros(6, "float32")
        xp.all_to_all(context, at(mine), at(out), 6, FLOAT)
        return out.tolist()

    blocks = np.array([data(rank).reshape(SIZE, 2) for rank in range(SIZE)])
    assert everywhere(rank) == blocks.swapaxes(0, 1).reshape(SIZE, 6).tolist()


def test_reduce_scatter_gives_each_rank_its_run(everywhere):
    def rank(context):
        mine, out = data(context.rank), np.zeros(context.rank + 1, "float32")
        xp.reduce_scatter(context, at(mine), at(out), 6, [1, 2, 3], FLOAT, xp.ReduceOp.MAX)
        return out.tolist()

    greatest = np.max([data(rank) for rank in range(SIZE)], axis=0).tolist()
    assert everywhere(rank) == [greatest[:1], greatest[1:3], greatest[3:]]


def test_messages_match_by_peer_and_tag(everywhere):
    def rank(context):
        mine, out = data(context.rank), np.zeros((SIZE, 6), "float32")
        for call in (xp.send, xp.recv):
            with pytest.raises(RuntimeError):
                call(context, at(mine), 6, FLOAT, context.rank)
        if context.rank:
            xp.send(context, at(mine), 6, FLOAT, 0, 9)
            return None
        for sender in (2, 1):
            xp.recv(context, at(out[sender]), 6, FLOAT, sender, 9)
        return out[1:].tolist()

    assert everywhere(rank)[0] == [data(1).tolist(), data(2).tolist()]


def test_barrier_waits_for_all_and_no_message_matches_another_tag(spawn, tmp_path):
    def pair(rank):
        store = xp.rendezvous.FileStore(str(tmp_path))
        contexts = [connect(xp.rendezvous.PrefixStore(name, store), rank, 2) for name in "ab"]
        for context in contexts:
            xp.barrier(context)
        return contexts

    def other(parent):
        contexts = pair(1)
        with contextlib.suppress(RuntimeError):  # Gloo's send waits for the receive.
            xp.send(contexts[1], at(mine := data(1)), len(mine), FLOAT, 0, 7)
        parent.hear()

    spawn(other)
    first, second = pair(0)
    for context in (first, second):
        context.setTimeout(timedelta(seconds=0.2))
    with within(20, at_least=0.19), pytest.raises(RuntimeError):
        xp.barrier(first)
    with within(20, at_least=0.19), pytest.raises(RuntimeError):
        xp.recv(second, at(out := data(0)), len(out), FLOAT, 1, 8)


@pytest.mark.ours
def test_dead_rank_is_named(spawn, tmp_path):
    def doomed(parent):
        context = connect(xp.rendezvous.FileStore(str(tmp_path)), 1, 2)
        parent.hear()
        os.kill(os.getpid(), signal.SIGKILL)
        return context

    child = spawn(doomed)
    context = connect(xp.rendezvous.FileStore(str(tmp_path)), 0, 2)
    child.tell()
    child.join(-signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1"):
        total(context)


def test_context_has_its_attributes_and_counters():
    context = xp.rendezvous.Context(0, 1)
    assert isinstance(context, xp.Context)
    assert (context.rank, context.size, context.base) == (0, 1, 2)
    assert context.getTimeout() == timedelta(seconds=30)
    context.setTimeout(timedelta(seconds=4))
    assert context.getTimeout() == timedelta(seconds=4)
    assert [context.nextSlot(n) for n in (3, 1, 1)] == [0, 3, 4]
    for wrong in (context.getDevice, lambda: context.nextSlot(0), lambda: xp.Context(2, 2)):
        with pytest.raises(RuntimeError):
            wrong()
    context.connectFullMesh(xp.rendezvous.HashStore(), chosen := device())
    assert context.getDevice() is chosen
    assert total(context) == 1


@pytest.mark.ours
def test_context_fails_calls_before_connecting_and_after_closing():
    context = connect(xp.rendezvous.HashStore(), 0, 1)
    with pytest.raises(RuntimeError, match="call connectFullMesh"):
        total(xp.rendezvous.Context(0, 2))
    assert context.createUnboundBuffer(at(mine := data(0)), mine.nbytes) is not None
    context.closeConnections()
    with pytest.raises(RuntimeError, match="Closed"):
        total(context)


def test_connecting_gives_up_at_the_timeout():
    context = xp.rendezvous.Context(0, 2)
    context.setTimeout(timedelta(seconds=0.2))
    with within(20, at_least=0.19), pytest.raises(RuntimeError):
        context.connectFullMesh(xp.rendezvous.HashStore(), device())


@pytest.fixture(params=["file", "hash", "custom", "tcp"])
def store(request, tmp_path, port):
    return {
        "file": lambda: xp.rendezvous.FileStore(str(tmp_path)),
        "hash": xp.rendezvous.HashStore,
        "custom": lambda: xp.rendezvous.CustomStore(Notebook()),
        "tcp": lambda: tcp_store(port, isServer=True),
    }[request.param]()


def test_store_holds_lists_of_characters_under_prefixes(store):
    inner = xp.rendezvous.PrefixStore("b", outer := xp.rendezvous.PrefixStore("a", store))
    inner.set("key", list("caf\xe9\0"))
    assert inner.get("key") == outer.get("b/key") == store.get("a/b/key") == list("caf\xe9\0")
    if isinstance(store, xp.rendezvous.FileStore | xp.rendezvous.HashStore):
        with pytest.raises(RuntimeError, match="already"):
            inner.set("key", [])
    else:
        inner.set("key", [])
        assert inner.get("key") == []


@pytest.mark.ours
def test_store_also_takes_bytes_and_text(store):
    store.set("bytes", b"ab")
    store.set("text", "ab")
    assert store.get("bytes") == store.get("text") == ["a", "b"]


@pytest.mark.ours  # Gloo holds the GIL, so its ranks cannot be threads.
def test_prefixes_keep_groups_of_threads_on_one_store_apart(store):
    def rank(place):
        rank, size = place
        return connect(xp.rendezvous.PrefixStore(str(size), store), rank, size)

    contexts = each(rank, [(rank, size) for size in (2, 3) for rank in range(size)])
    assert each(total, contexts) == [3, 3, 6, 6, 6]


def test_ranks_meet_through_a_custom_store(spawn, tmp_path):
    class Files:
        def set_tcp(self, key, value):
            (tmp_path / f"{key}.new").write_bytes(value)
            (tmp_path / f"{key}.new").rename(tmp_path / key)

        def get_tcp(self, key):
            return (tmp_path / key).read_bytes()

        def wait(self, keys):
            eventually(lambda: all((tmp_path / key).exists() for key in keys), 60)

    def rank(parent, rank):
        return total(connect(xp.rendezvous.CustomStore(Files()), rank, 2))

    assert [child.join() for child in [spawn(rank, r) for r in range(2)]] == [3, 3]


def test_custom_store_is_given_bytes_and_deletes():
    store = xp.rendezvous.CustomStore(notebook := Notebook())
    store.set("key", ["a"])
    assert notebook == {"key": b"a"}
    store.delKeys(["key"])
    assert notebook == {}


def test_tcp_options_have_gloos_defaults():
    options = xp.rendezvous.TCPStoreOptions()
    assert (options.port, options.isServer, options.numWorkers) == (29500, False, None)
    assert (options.waitWorkers, options.multiTenant) == (True, False)
    assert options.timeout == timedelta(seconds=300)


def test_tcp_store_waits_for_server_and_workers_and_frees_its_port(spawn, port):
    def rank(parent, rank):
        parent.tell()
        store = tcp_store(port, isServer=rank == 0, numWorkers=2)
        parent.tell()
        return total(connect(store, rank, 2))

    for order in ([1, 0], [0, 1]):
        first = spawn(rank, order[0])
        first.hear()
        time.sleep(0.2)
        assert not first.has_news()
        second = spawn(rank, order[1])
        assert (first.join(), second.join()) == (3, 3)


def test_tcp_store_outlives_its_object_and_times_out(port):
    tcp_store(port, isServer=True, multiTenant=True).set("early", ["a"])
    client = tcp_store(port)
    tcp_store(port, isServer=True, multiTenant=True).set("late", ["b"])
    client.wait(["early", "late"])
    assert client.get("early") == ["a"]
    with pytest.raises(RuntimeError):
        tcp_store(port, isServer=True)
    with within(60, at_least=0.9), pytest.raises(RuntimeError):
        tcp_store(port, timeout=timedelta(seconds=1)).get("never")


def test_tcp_transport_describes_its_device():
    attr = xp.transport.tcp.attr()
    assert (attr.hostname, attr.iface, attr.ai_family) == ("", "", 0)
    attr.iface, attr.ai_family = "lo", socket.AF_INET
    attr.ai_socktype = attr.ai_protocol = attr.ai_addrlen = 0
    for made in (xp.transport.tcp.CreateDevice(attr), device()):
        assert isinstance(made, xp.transport.Device)
        assert made.str() == "tcp, pci=, iface=lo, speed=-1, addr=[127.0.0.1]"
        assert (made.getPCIBusID(), made.getInterfaceSpeed(), made.hasGPUDirect()) == (
            "",
            -1,
            False,
        )
        for context in (made.createContext(0, 1), xp.transport.tcp.Context(made, 0, 1)):
            assert isinstance(context, xp.transport.tcp.Context)
    assert (xp.transport_tcp_available(), xp.transport_uv_available()) == (True, False)
    assert isinstance(xp.transport.uv, types.ModuleType)


@pytest.mark.ours
def test_devices_pick_the_interface_between_two_hosts(network, spawn):
    def rank(parent, rank):
        options = xp.rendezvous.TCPStoreOptions()
        options.isServer = rank == 0
        with pytest.raises(RuntimeError, match="is not this host"):
            xp.transport.tcp.Device(xp.transport.tcp.attr(f"10.7.0.{2 - rank}"))
        own = xp.transport.tcp.Device(xp.transport.tcp.attr(f"10.7.0.{1 + rank}"))
        context = xp.rendezvous.Context(rank, 2)
        context.connectFullMesh(xp.rendezvous.TCPStore("10.7.0.1", options), own)
        return total(context), "iface=eth0" in str(own)

    hosts = enumerate(network.two_hosts())
    ranks = [spawn(rank, r, host=host, env={"UCX_NET_DEVICES": None}) for r, host in hosts]
    assert [child.join() for child in ranks] == [(3, True)] * 2


def test_buffers_become_arrays_without_a_copy():
    assert utils.convert_data_to_np_array(array := data(0)) is array
    view = utils.convert_data_to_np_array(raw := bytearray(b"ab"))
    view[0] = 0
    assert (view.dtype, raw) == (np.uint8, b"\0b")


@pytest.mark.ours
def test_cupy_is_imported_late(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", np)  # It has the same two names.
    assert utils.convert_data_to_cp_array(array := data(0)) is array
    assert utils.convert_data_to_cp_array(b"ab").tolist() == [97, 98]


def test_address_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("WHERE", "127.0.0.1:7")
    assert utils.get_rank_address_via_env("WHERE", "set it") == "127.0.0.1:7"
    monkeypatch.delenv("WHERE")
    with pytest.raises(RuntimeError, match=r"^set it$"):
        utils.get_rank_address_via_env("WHERE", "set it")
