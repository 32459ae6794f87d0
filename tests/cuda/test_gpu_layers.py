"""GPU memory in actors, the compatibility layers and `towline bench`."""

import asyncio
import contextlib
import io
import json
import os
import pickle
import socket
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest
from gpu_kit import (
    Both,
    Interface,
    Memory,
    Stream,
    Tensor,
    each_protocol,
    filled_late,
    holds,
    on_gpu,
    raw,
    stand_in,
    zeros,
)

import towline
from harness import LARGE, Child, MiB, eventually, pattern, small_and_large
from towline import actors
from towline._bench.cuda import call
from towline.compat import dlslime, nixl, starway, ucp, xoscar
from towline.compat.ucp._libs import ucx_api
from towline.compat.xoscar import collective
from towline.compat.xoscar.collective import xoscar_pygloo as gloo


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCXPY_IFNAME", "lo")


class Holder(actors.Actor):
    def lend(self, size):
        self.memory = Memory(size)
        return actors.buffer_ref(self.memory)

    def look(self):
        return self.memory.fetch()


def test_actor_lends_gpu_memory_and_is_copied_to_from_it():
    async def main():
        async with await actors.start_pool(processes=1) as pool:
            holder = await pool.spawn(Holder)
            await actors.copy_to([on_gpu(pattern(LARGE))], [await holder.lend(LARGE)])
            assert holds(await holder.look(), pattern(LARGE))

    asyncio.run(main())


@each_protocol
def test_gpu_memory_is_copied_into_a_file_after_its_stream(wrap):
    async def main():
        async with await actors.start_pool(processes=0):
            file, memory = io.BytesIO(), on_gpu(zeros(1000))
            with filled_late(memory, pattern(1000)) as stream:
                source = [wrap(memory, stream), b"end"]
                await actors.copy_to([source], [actors.file_ref(file)], block_size=300)
            assert file.getvalue() == pattern(1000).tobytes() + b"end"

    asyncio.run(main())


def test_raw_gpu_buffer_is_read_assigned_to_and_pickled_like_a_memoryview():
    memory = on_gpu(zeros(8))
    with filled_late(memory, np.frombuffer(b"abcdefgh", np.uint8)) as stream:
        buffer = raw(memory, stream)
        buffer[1:3] = b"XY"
        buffer[-2:] = memory[:2]
        assert buffer.tobytes() == pickle.loads(pickle.dumps(buffer)) == b"aXYdefaX"
    with pytest.raises(ValueError, match="slice has 2 bytes"):
        buffer[6:9] = b"abc"
    with pytest.raises(TypeError, match="without a step"):
        buffer[::2] = b"abcd"


def of_rank(rank):
    return np.arange(4, dtype=np.float32) + 10 * rank


def floats(array, wrap=Interface):
    memory = on_gpu(np.asarray(array, np.float32))
    if wrap is Tensor:
        return Tensor(memory, shape=lambda flat: flat.view(np.float32))
    return Interface(memory, shape=(len(array),), typestr="<f4")


def values(array):
    return array.memory.fetch().view(np.float32).tolist()


def await_the_others(parent):
    parent.tell()
    parent.hear()


def join_together(children):
    """None exits while another is still in a collective: each calls await_the_others() first."""
    for step in Child.hear, Child.tell, Child.join:
        for child in children:
            step(child)


def test_xoscar_collectives_take_gpu_arrays(spawn):
    async def main(parent, rank, port):
        os.environ.update(COLLECTIVE_MASTER_IP="127.0.0.1", COLLECTIVE_MASTER_PORT=str(port))
        wrap, both = (Tensor, Interface)[rank], [*of_rank(0), *of_rank(1)]
        data, pieces = floats(of_rank(rank), wrap), [floats([1, 2], wrap), np.float32([3, 4])]
        async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as pool:
            await collective.init_process_group(rank, 2, address=pool.external_address)
            for function, source, more, expected in [
                (collective.allreduce, data, (), [10, 12, 14, 16, -1]),
                (collective.allreduce, of_rank(rank), (), [10, 12, 14, 16]),
                (collective.reduce, data, (), [-1] if rank else [10, 12, 14, 16]),
                (collective.allgather, data, (), both),
                (collective.gather, data, (), [-1] if rank else both),
                (collective.scatter, pieces, (), [3, 4] if rank else [1, 2]),
                (collective.reduce_scatter, data, ([1, 3],), [12, 14, 16] if rank else [10]),
                (collective.alltoall, data, (), [2, 3, 12, 13] if rank else [0, 1, 10, 11]),
                (collective.broadcast, data, (), [0, 1, 2, 3]),
            ]:
                await function(source, out := floats([-1] * len(expected), wrap), *more)
                assert values(out) == expected, function
            await collective.broadcast(data, host := np.zeros(4, np.float32), root=1)
            assert host.tolist() == [10, 11, 12, 13]
            with pytest.raises(ValueError, match="C or F contiguous"):
                await collective.allreduce(Tensor(Memory(8), shape=lambda flat: flat[::2]), host)
            await asyncio.to_thread(await_the_others, parent)

    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        join_together(
            [spawn(lambda parent, r: asyncio.run(main(parent, r, port)), rank) for rank in range(2)]
        )


def test_pygloo_finds_out_which_addresses_are_on_the_gpu(spawn, tmp_path):
    def main(parent, rank):
        context, kind = gloo.rendezvous.Context(rank, 2), gloo.GlooDataType_t.glooFloat32
        device = gloo.transport.tcp.CreateDevice(gloo.transport.tcp.attr("localhost"))
        context.connectFullMesh(gloo.rendezvous.FileStore(str(tmp_path)), device)
        data, out, host = floats(of_rank(rank)), floats([0] * 4), of_rank(5)
        source, target = data.memory.address, out.memory.address
        gloo.allreduce(context, source, target, 4, kind)
        assert values(out) == [10, 12, 14, 16]
        gloo.scatter(context, [source, host.ctypes.data], target, 4, kind)
        assert values(out) == of_rank(5 * rank).tolist()
        gloo.broadcast(context, source, target, 4, kind, root=1)
        assert values(out) == [10, 11, 12, 13]
        gloo.broadcast(context, source, host.ctypes.data, 4, kind)
        assert host.tolist() == [0, 1, 2, 3]
        (gloo.recv if rank else gloo.send)(context, source, 2, kind, 1 - rank)
        assert values(data) == ([0, 1, 12, 13] if rank else [0, 1, 2, 3])
        await_the_others(parent)

    join_together([spawn(main, rank) for rank in range(2)])


def test_xoscar_copies_between_gpu_buffers(spawn):
    async def main():
        async with await xoscar.create_actor_pool("127.0.0.1", n_process=0) as pool:
            memory = Memory(LARGE)
            ref = xoscar.buffer_ref(pool.external_address, memory)
            await xoscar.copy_to([on_gpu(pattern(LARGE))], [ref])
            assert holds(memory, pattern(LARGE))

    spawn(lambda parent: asyncio.run(main())).join()


@small_and_large
def test_ucp_endpoints_take_gpu_arrays(spawn, size):
    async def main():
        accepted = asyncio.Queue()
        ucp.register_am_allocator(Memory, "cuda")
        listener = ucp.create_listener(accepted.put)
        client = await ucp.create_endpoint("127.0.0.1", listener.port)
        server = await accepted.get()
        source, into = on_gpu(pattern(2 * size)), Memory(2 * size)
        fortran = Interface(source, shape=(2, size), strides=(1, 2))
        await asyncio.gather(client.send(fortran), server.recv(into))
        assert holds(into, pattern(2 * size))
        made = (await asyncio.gather(client.send_obj(source), server.recv_obj(allocator=Memory)))[1]
        assert holds(made, pattern(2 * size))
        for sent in source, pattern(2 * size):
            await client.am_send(sent)
            message = await server.am_recv()
            assert type(message) is (Memory if sent is source and size == LARGE else bytearray)
            assert holds(message, pattern(2 * size))
        with pytest.raises(ValueError, match="C or F contiguous"):
            await client.send(Interface(source, shape=(size,), strides=(2,)))

    spawn(lambda parent: asyncio.run(main())).join()


def test_ucp_maps_gpu_memory_and_gets_into_it(spawn):
    def main(parent):
        context = ucx_api.UCXContext()
        worker = ucx_api.UCXWorker(context)
        endpoint = ucx_api.UCXEndpoint.create_from_worker_address(
            worker, worker.get_address(), True
        )
        memory, into = on_gpu(pattern(1000)), on_gpu(zeros(1000))
        handle = context.map(memory)
        assert (handle.address, handle.length) == (memory.address, 1000)
        file = ucx_api.UCXIO(handle.address, 1000, endpoint.unpack_rkey(handle.pack_rkey()))
        file.seek(400)
        assert file.readinto(into) == 600
        assert holds(into, np.append(pattern(1000)[400:], zeros(400)))

    spawn(main).join()


def test_ucp_stream_is_received_into_gpu_memory_in_order(spawn):
    def main(parent):
        def note(request, error, name):
            ended.append((name, error and str(error)))

        worker, ended = ucx_api.UCXWorker(ucx_api.UCXContext()), []
        endpoint = ucx_api.UCXEndpoint.create_from_worker_address(
            worker, worker.get_address(), True
        )
        first, second, host = on_gpu(zeros(9000)), on_gpu(zeros(500)), zeros(500)
        ucx_api.stream_send_nb(endpoint, Tensor(on_gpu(pattern(10000))), 10000, lambda *_: None)
        with filled_late(first, pattern(9000, 1)) as stream:
            buffers = [Interface(first, stream), Tensor(second), host]
            for name, (into, size) in enumerate(zip(buffers, [9000, 500, 500], strict=True)):
                ucx_api.stream_recv_nb(endpoint, into, size, note, cb_args=(name,))
            eventually(lambda: (worker.progress(), len(ended))[1] == 3, 30)
        assert ended == [(0, None), (1, None), (2, None)]
        assert holds([first, second, host], pattern(10000))

    spawn(main).join()


@stand_in
def test_ucp_stream_receive_hears_of_a_failed_copy_and_the_next_goes_on(spawn):
    def main(parent):
        os.environ["STAND_IN_LACKS"] = "pinning"
        worker, errors = ucx_api.UCXWorker(ucx_api.UCXContext()), []
        endpoint = ucx_api.UCXEndpoint.create_from_worker_address(
            worker, worker.get_address(), True
        )
        ucx_api.stream_send_nb(endpoint, b"lostkept", 8, lambda *_: None)
        for into in Memory(4), (host := bytearray(4)):
            ucx_api.stream_recv_nb(endpoint, into, 4, lambda _, error: errors.append(error))
        eventually(lambda: (worker.progress(), len(errors))[1] == 2, 30)
        assert "out of memory" in str(errors[0]) and errors[1] is None and host == b"kept"

    spawn(main).join()


@pytest.mark.parametrize("wrap", [Tensor, Both])
def test_ucp_follows_the_stream_of_a_dlpack_array(spawn, wrap):
    async def main():
        accepted = asyncio.Queue()
        listener = ucp.create_listener(accepted.put)
        client = await ucp.create_endpoint("127.0.0.1", listener.port)
        server, source, into = await accepted.get(), on_gpu(zeros(1000)), Memory(1000)
        fortran = Tensor(into, shape=lambda flat: flat.view(np.int16).reshape(20, 25).T)
        with filled_late(source, pattern(1000)) as stream:
            await asyncio.gather(client.send(wrap(source, stream)), server.recv(fortran))
        assert holds(into, pattern(1000))

    spawn(lambda parent: asyncio.run(main())).join()


@pytest.mark.parametrize("wrap", [Interface, Tensor])
def test_starway_takes_vectors_of_bytes_on_the_gpu(spawn, wrap):
    async def main():
        server, client, into = starway.Server(), starway.Client(), Memory(LARGE)
        await client.aconnect_address(server.listen_address())
        received = server.arecv(wrap(into), 0, 0)
        await client.asend(wrap(on_gpu(pattern(LARGE))), 7)
        assert await received == (7, LARGE) and holds(into, pattern(LARGE))
        with pytest.raises(TypeError, match="one dimension of uint8"):
            await client.asend(Interface(into, shape=(4,), typestr="<f4"), 7)
        await client.aclose()
        await server.aclose()

    spawn(lambda parent: asyncio.run(main())).join()


def test_dlslime_allocates_gpu_memory_that_lasts_as_long_as_its_registrations(spawn):
    def is_allocated(address):
        with contextlib.suppress(towline.Error):
            call("cuMemGetAddressRange_v2", byref(c_void_p()), byref(c_size_t()), c_void_p(address))
            return True
        return False

    def main(parent):
        owner, sharer, reader = (dlslime.NVLinkEndpoint(0) for _ in range(3))
        made = owner.allocate_fabric_memory_region(MiB, "kv")
        assert sharer.register_fabric_memory_region(owner.mr_info()["kv"]) == 0
        assert owner.unregister_memory_region(made["handle"]) == 0
        source, result = on_gpu(pattern(MiB)), Memory(MiB)
        reader.register_memory_region(source.address, 0, MiB, "source")
        reader.register_memory_region(result.address, 0, MiB, "result")
        reader.connect(sharer.endpoint_info())
        reader.write([("source", "kv", 0, 0, MiB)])
        reader.read([("result", "kv", 0, 0, MiB)])
        assert holds(result, pattern(MiB))
        assert is_allocated(made["ptr"])
        sharer.unregister_memory_region(0)
        assert not is_allocated(made["ptr"])

        with towline.serve_store() as store, dlslime.PeerAgent(store.url[6:]) as agent:
            with agent.allocate_memory_region("cache", 100) as region:
                assert agent.get_mr_info(agent.alias, "cache")["addr"] == region.ptr
                with pytest.raises(ValueError, match="already registered"):
                    agent.allocate_memory_region("cache", 100)
            assert (agent.list_mem_keys(), is_allocated(region.ptr)) == ([], False)
            region = agent.allocate_memory_region("cache", 100, local_device="cuda:0")
        assert not is_allocated(region.ptr)

    spawn(main).join()


def test_dlslime_finds_out_which_addresses_are_on_the_gpu(spawn):
    def main(parent):
        a, b = dlslime.RDMAEndpoint(), dlslime.RDMAEndpoint()
        a.connect(b.endpoint_info())
        b.connect(a.endpoint_info())
        here, there, result, host = (
            on_gpu(zeros(MiB)),
            Memory(MiB),
            on_gpu(pattern(MiB)),
            zeros(MiB),
        )
        local = a.register_memory_region("kv", here.address, 0, MiB)
        on_host = a.register_memory_region("copy", host.ctypes.data, 0, MiB)
        b.register_memory_region("kv", there.address, 0, MiB)
        remote = a.register_remote_memory_region("kv", b.mr_info()["kv"])
        b.register_memory_region("other", result.address, 0, MiB)
        other = a.register_remote_memory_region("other", b.mr_info()["other"])
        a.write([(local, remote, 0, 0, MiB)]).wait()
        with Stream() as stream:
            stream.copy(here, result)
            written = a.write([(local, remote, 0, 0, MiB)], stream.cuda_stream)
            read = a.read([(on_host, other, 0, 0, MiB)])  # It follows the write, but returns now.
        assert written.wait() == read.wait() == 0
        host[:] = 0
        a.read([(on_host, remote, 0, 0, MiB)]).wait()
        assert holds(host, pattern(MiB))
        received = b.recv((there.address, 0, 100))
        a.send((here.address + 1, 0, 100)).wait()
        received.wait()
        assert holds(there[:100], pattern(101)[1:])
        a.shutdown()
        b.shutdown()

    spawn(main).join()


def bench(*arguments):
    command = [sys.executable, "-m", "towline", "bench", "--device", "cuda", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


@pytest.mark.timeout(300)  # It starts several interpreters in turn.
def test_bench_measures_gpu_memory(tmp_path):
    scenarios = "large-array", "kv-read", "allreduce", "actor"
    run = bench(
        *scenarios, "--sizes", "4MiB", "--seconds", "0.001", "--json", tmp_path / "out.json"
    )
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    ways = {result["scenario"]: result["transports"][-1] for result in results}
    assert ways["large-array"] == ways["kv-read"] == ways["actor"] == ["cuda", "ipc"]
    assert ways["allreduce"] == ["cuda", "staged"]


@stand_in
def test_bench_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("STAND_IN_LACKS", "gpu")
    run = bench("pingpong")
    assert run.returncode == 1 and "finds no GPU" in run.stderr and "Traceback" not in run.stderr


def nixl_run(agent, handle):
    agent.transfer(handle)
    eventually(lambda: agent.check_xfer_state(handle) == "DONE", 60)


@pytest.mark.parametrize("link", ["ipc", "tcp"], indirect=True)
@pytest.mark.parametrize(
    "devices", [[None] * 4, [0] * 4, pytest.param([0, 1, 1, 0], marks=stand_in)], ids=str
)
def test_nixl_moves_blocks_of_many_gpu_registrations_with_one_notification(link, spawn, devices):
    size = MiB // 4

    def own(parent):
        layers = [on_gpu(pattern(2 * size, number)) for number in range(4)]
        owner = nixl.nixl_agent("owner")
        descs = owner.register_memory([(one.address, 2 * size, 0, "") for one in layers], "VRAM")
        parent.tell((owner.get_agent_metadata(), [one.address for one in layers]))
        eventually(lambda: owner.check_remote_xfer_done("agent", b"WRITE"), 60)
        assert owner.update_notifs() == {"agent": [b"READ"]}
        for number, layer in enumerate(layers):
            assert holds(layer, np.tile(pattern(2 * size, number)[size:], 2))
        parent.hear()
        owner.deregister_memory(descs)

    owner, agent = spawn(own), nixl.nixl_agent("agent")
    metadata, addresses = owner.hear()
    mine = [zeros(size) if device is None else on_gpu(zeros(size), device) for device in devices]
    places = [
        (one.ctypes.data, size, 0) if device is None else (one.address, size, device)
        for one, device in zip(mine, devices, strict=True)
    ]
    descs = agent.register_memory(np.array(places), "DRAM" if devices[0] is None else "VRAM")
    agent.add_remote_agent(metadata)
    local = agent.prep_xfer_dlist("", descs.trim())
    runs = np.array([(address, size, 0, size, 2) for address in addresses])
    remote = agent.prep_xfer_dlist("owner", runs, "VRAM")
    order = np.array([2, 0, 3, 1])
    nixl_run(agent, agent.make_prepped_xfer("READ", local, order, remote, 2 * order + 1, "READ"))
    for number, one in enumerate(mine):
        assert holds(one, pattern(2 * size, number)[size:])
    nixl_run(agent, agent.make_prepped_xfer("WRITE", local, order, remote, 2 * order, "WRITE"))
    agent.deregister_memory(descs)
    owner.tell()
    owner.join()
