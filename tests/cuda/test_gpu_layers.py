"""GPU memory in actors, the compatibility layers and `towline bench`."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest
from gpu_kit import Interface, Memory, Stream, holds, on_gpu, stand_in, zeros

from harness import LARGE, MiB, pattern, small_and_large
from towline import actors
from towline.compat import dlslime, starway, ucp, xoscar
from towline.compat.ucp._libs import ucx_api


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
        with pytest.raises(ValueError, match="received into host memory"):
            ucx_api.stream_recv_nb(endpoint, into, 8, print)

    spawn(main).join()


def test_starway_takes_vectors_of_bytes_on_the_gpu(spawn):
    async def main():
        server, client, into = starway.Server(), starway.Client(), Memory(LARGE)
        await client.aconnect_address(server.listen_address())
        received = server.arecv(into, 0, 0)
        await client.asend(on_gpu(pattern(LARGE)), 7)
        assert await received == (7, LARGE) and holds(into, pattern(LARGE))
        with pytest.raises(TypeError, match="one dimension of uint8"):
            await client.asend(Interface(into, shape=(4,), typestr="<f4"), 7)
        await client.aclose()
        await server.aclose()

    spawn(lambda parent: asyncio.run(main())).join()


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
        a.write([(local, remote, 0, 0, MiB)]).wait()
        with Stream() as stream:
            stream.copy(here, result)
            written = a.write([(local, remote, 0, 0, MiB)], stream.cuda_stream)
            a.read([(on_host, remote, 0, 0, MiB)]).wait()
        written.wait()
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
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_bench_measures_gpu_memory(tmp_path):
    scenarios = "large-array", "kv-read", "allreduce"
    run = bench(
        *scenarios, "--sizes", "4MiB", "--seconds", "0.001", "--json", tmp_path / "out.json"
    )
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    ways = {result["scenario"]: result["transports"][-1] for result in results}
    assert ways["large-array"] == ways["kv-read"] == ["cuda", "ipc"]
    assert ways["allreduce"] == ["cuda", "staged"]


@stand_in
def test_bench_without_a_gpu_says_so(monkeypatch):
    monkeypatch.setenv("STAND_IN_LACKS", "gpu")
    run = bench("pingpong")
    assert run.returncode == 1 and "finds no GPU" in run.stderr and "Traceback" not in run.stderr
