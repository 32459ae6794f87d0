"""torch, CuPy and JAX on a real GPU. The stand-in driver cannot serve them."""

import asyncio

import numpy as np
import pytest

import towline
from harness import only, small_and_large
from towline import actors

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
    weights = torch.randn(300, 200, device="cuda")
    tensors = [weights, weights.T, weights[::2], weights[0, :3].bfloat16(), torch.ones(2000)]
    sent = pair[0].send_object(tensors)
    received = pair[1].recv_object().wait()
    sent.wait()
    for theirs, ours in zip(tensors, received, strict=True):
        assert ours.device == theirs.device and torch.equal(ours, theirs)
    assert received[0].data_ptr() == received[1].data_ptr()


class Doubler(actors.Actor):
    def double(self, tensor):
        assert tensor.is_cuda
        return tensor * 2


def test_actor_takes_and_gives_gpu_tensors(torch, link):
    async def main():
        tensor = torch.randn(1 << 20, device="cuda")
        async with await actors.start_pool(processes=1) as pool:
            doubled = await (await pool.spawn(Doubler)).double(tensor)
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
