"""torch, CuPy and JAX on a real GPU. The stand-in driver cannot serve them."""

import asyncio
import secrets

import numpy as np
import pytest

import towline
from harness import only, small_and_large
from towline import actors, weights

pytestmark = only("ipc")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@small_and_large
def test_torch_tensors_follow_the_current_stream(torch, pair, size):
    source = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    into = torch.zeros_like(source).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        source.fill_(3)
        sent = pair[0].send(source)
    towline.gather([sent, pair[1].recv(into)]).wait()
    assert bool((into == 3).all())


@small_and_large
def test_cupy_arrays_follow_the_current_stream(pair, size):
    cupy = pytest.importorskip("cupy")
    source, into = cupy.zeros(size, np.float32), cupy.zeros(size, np.float32)
    square = cupy.ones((8192, 8192), np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        source += (square @ square)[0, 0]
        sent = pair[0].send(source)
    towline.gather([sent, pair[1].recv(into)]).wait()
    assert bool((into == 8192).all())


def test_jax_arrays_are_sent(pair, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    array = pytest.importorskip("jax.numpy").arange(1000, dtype=np.int32) * 2
    pair[0].send(array).wait()
    assert bytes(pair[1].recv().wait().data) == (np.arange(1000, dtype=np.int32) * 2).tobytes()


def test_object_gives_tensors_back_on_the_gpu(torch, pair):
    table = torch.randn(300, 200, device="cuda")
    tensors = [table, table.T, table[::2], table[0, :3].bfloat16(), torch.ones(2000)]
    sent = pair[0].send_object(tensors)
    received = pair[1].recv_object().wait()
    sent.wait()
    for theirs, ours in zip(tensors, received, strict=True):
        assert ours.device == theirs.device and torch.equal(ours, theirs)
    assert received[0].data_ptr() == received[1].data_ptr()


def gpu_bytes_of(side):
    return [side.node.stats()[f"gpu_{path}_bytes"] for path in ("ipc", "staged")]


def torch_model():
    import torch

    table = torch.arange(1 << 20, device="cuda").reshape(1024, -1).float()
    return {
        "weights": table,
        "tied": table,
        "strided": table[::2, 1:].bfloat16()[:, ::3],
        "parameter": torch.nn.Parameter(table + 1),
        "flags": table.flatten()[:5001] > 7,
        "small": table[0, :3],
        "empty": table[:0],
        "host": torch.ones(5000),
    }


def cupy_model():
    import cupy

    table = cupy.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    views = {"fortran": table.T, "strided": table[::-2, 1::3], "empty": table[:0]}
    return {"weights": table, "tied": table, "scalar": table[3, 4], **views}


def same(ours, theirs):
    traits = "device", "dtype", "shape", "requires_grad"
    return (
        type(ours) is type(theirs)
        and all(getattr(ours, name, None) == getattr(theirs, name, None) for name in traits)
        and bool((ours == theirs).all())
    )


@pytest.mark.parametrize(
    ("library", "allocator"), [("torch", ""), ("torch", "expandable_segments:True"), ("cupy", "")]
)
def test_object_goes_from_gpu_to_gpu(link, neighbours, library, allocator):
    pytest.importorskip(library)
    model = torch_model if library == "torch" else cupy_model

    def receive(side):
        received = side.peer.recv_object().wait()
        assert [name for name, value in model().items() if not same(received[name], value)] == []
        assert received["tied"] is received["weights"]
        return gpu_bytes_of(side)

    first, second = neighbours(*[{"PYTORCH_CUDA_ALLOC_CONF": allocator}] * 2)
    first.start(lambda side: side.peer.send_object(model()).wait())
    moved, staged = second.run(receive)
    first.hear()
    assert moved >= 8 << 20 and staged == 0


def test_object_follows_the_current_stream_on_both_sides(torch, pair):
    source = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        sent = pair[0].send_object(source.fill_(3))
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = torch.zeros_like(source)
        torch.cuda._sleep(600_000_000)
        earlier.fill_(5)
        del earlier  # The object gets this memory, while the stream has yet to write it.
        received = pair[1].recv_object().wait()
    sent.wait()
    torch.cuda.synchronize()
    assert bool((received == 3).all())


def test_jax_array_in_an_object_arrives_as_one(link, neighbours):
    pytest.importorskip("jax")
    values = np.arange(1 << 16, dtype=np.int32)

    def receive(side):
        assert same(side.peer.recv_object().wait(), array_of("jax", values))

    first, second = neighbours(*[{"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}] * 2)
    first.start(lambda side: side.peer.send_object(array_of("jax", values)).wait())
    second.run(receive)
    first.hear()


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_receiver_without_a_gpu_says_so_and_goes_on(link, neighbours, library):
    pytest.importorskip(library)

    def send(side):
        side.peer.send_object(array_of(library, np.ones(1 << 20, np.float32))).wait()
        side.peer.send_object("next").wait()

    def receive(side):
        with pytest.raises(towline.Unsupported, match="none in this process"):
            side.peer.recv_object().wait()
        return side.peer.recv_object().wait()

    first, second = neighbours(None, {"CUDA_VISIBLE_DEVICES": "-1"})
    first.start(send)
    assert second.run(receive) == "next"
    first.hear()


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_weights_go_from_gpu_to_gpu(link, neighbours, library):
    pytest.importorskip(library)
    values = np.arange(1 << 22, dtype=np.float32).reshape(2048, -1)

    def publish(side, url):
        side.publisher = weights.Publisher(side.node.join(url), "m")
        side.publisher.publish({"w": array_of(library, values)}, version=1).wait()

    def pull(side, url):
        half = array_of(library, np.zeros((2048, 1024), np.float32))
        subscriber = weights.Subscriber(side.node.join(url), "m")
        subscriber.pull({"w": weights.Shard(half, (0, 1024), values.shape)}).wait()
        assert same(half, array_of(library, values[:, 1024:].copy()))
        return gpu_bytes_of(side)

    trainer, replica = neighbours()
    with towline.serve_store() as store:
        trainer.run(publish, store.url)
        assert replica.run(pull, store.url) == [values.nbytes // 2, 0]
        for side in trainer, replica:
            side.run(lambda side: side.node.close().wait())


class Doubler(actors.Actor):
    def double(self, tensor):
        assert tensor.is_cuda
        return tensor * 2

    def gpu_bytes(self):
        from towline.actors._slot import current

        stats = current.get().slot.host.node.stats()
        return stats["gpu_ipc_bytes"], stats["gpu_staged_bytes"]


def test_actor_takes_and_gives_gpu_tensors(torch, link):
    async def main():
        tensor = torch.randn(1 << 20, device="cuda")
        async with await actors.start_pool(processes=1, token=secrets.token_hex()) as pool:
            doubler = await pool.spawn(Doubler)
            doubled = await doubler.double(tensor)
            assert await doubler.gpu_bytes() == (2 * tensor.nbytes, 0)
        assert torch.equal(doubled, tensor * 2)

    asyncio.run(main())


def test_allreduce_takes_a_gpu_tensor(torch, link):
    tensor = torch.randn(1000, dtype=torch.bfloat16, device="cuda")
    with towline.Group(towline.open_store("memory://"), 0, 1) as group:
        group.allreduce(tensor, out := torch.empty_like(tensor)).wait()
    assert torch.equal(out, tensor)


def array_of(library, values):
    if library == "torch":
        return pytest.importorskip("torch").from_numpy(values).cuda()
    return pytest.importorskip("cupy" if library == "cupy" else "jax.numpy").asarray(values)


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [("torch", "torch"), ("torch", "cupy"), ("cupy", "torch"), ("jax", "torch")],
)
def test_arrays_pass_between_two_processes_on_the_gpu(
    link, neighbours, sender, receiver, allocator
):
    pytest.importorskip(sender), pytest.importorskip(receiver)
    size = 8 << 20

    def receive(side):
        into = array_of(receiver, np.zeros(size, np.int32))
        side.peer.recv(into).wait()
        assert bool((into == array_of(receiver, np.arange(size, dtype=np.int32))).all())
        return side.node.stats()["gpu_ipc_bytes"]

    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    first, second = neighbours(env, env)
    first.start(
        lambda side: side.peer.send(array_of(sender, np.arange(size, dtype=np.int32))).wait()
    )
    assert second.run(receive) == 4 * size
    first.hear()


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_owner_launches_kernels_while_a_neighbour_reads_with_one_copy(
    torch, link, neighbours, allocator
):
    size, reads = 16 << 20, 200

    def compute(side):
        side.node.expose("kv", array_of("torch", np.arange(size, dtype=np.int32)))
        square, done = array_of("torch", np.eye(512, dtype=np.float32)), side.peer.recv()
        while not done.done():
            square = square @ square

    def read(side):
        kv = side.peer.region("kv", wait=True).wait()
        into = array_of("torch", np.zeros(size, np.int32))
        for _ in range(reads):
            kv.read(into).wait()
        side.peer.send(b"").wait()
        assert bool((into == array_of("torch", np.arange(size, dtype=np.int32))).all())
        return side.node.stats()["one_sided_bytes"]

    owner, reader = neighbours({"PYTORCH_CUDA_ALLOC_CONF": allocator})
    owner.start(compute)
    assert reader.run(read) > 4 * size * reads / 2
    owner.hear()


def test_node_answers_while_another_thread_waits_in_the_driver(torch, link, neighbours):
    """To free GPU memory waits for the long kernel, and may hold the driver's lock meanwhile."""

    def free_during_a_kernel(side):
        import torch

        side.node.expose("host", np.zeros(8, np.uint8), writable=True)
        side.node.expose("kv", torch.arange(1 << 20, dtype=torch.int32, device="cuda"))
        spare = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        torch.cuda._sleep(20_000_000_000)  # Cycles, which take 7 s or more.
        del spare
        side.parent.tell()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()

    def ask(side):
        into, host = np.zeros(1 << 20, np.int32), side.peer.region("host").wait(3)
        read = side.peer.region("kv").wait(3).read(into)
        for _ in range(1000):
            host.fetch_add(0, 1).wait(3)
        read.wait()
        assert np.array_equal(into, np.arange(1 << 20))

    owner, other = neighbours()
    owner.run(free_during_a_kernel)
    other.run(ask)
    owner.hear()
