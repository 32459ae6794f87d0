"""The tensor transport: by itself between processes, and under a real Ray that has only loopback.

Importing torch and Ray takes seconds, so the tests without a cluster fork from one process.
"""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
import traceback
from pathlib import Path

import cloudpickle
import pytest
from torch_kit import Late, freeze

import towline
from harness import Child, MiB, eventually, only, require_modules
from harness.ray_cluster import settings_for_ray

torch, ray = Late("torch"), Late("ray")
transport = Late("towline.ray._transport")
forks = multiprocessing.get_context("fork")


def nursery(parent):
    """Hears a function, runs it in a child of its own, and tells the exit status."""
    import towline.ray._transport  # noqa: F401

    def run(function, env):
        os.environ.update(env)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            raise SystemExit(1) from None

    while True:
        (child := forks.Process(target=run, args=parent.hear())).start()
        child.join()
        parent.tell(child.exitcode)


@pytest.fixture(scope="module")
def nurse():
    require_modules("ray", "torch")
    child = Child(nursery, env={"OMP_NUM_THREADS": "1"})
    yield child
    child.finish()


@pytest.fixture
def run(nurse, link):
    def run(function):
        nurse.tell((function, {"TOWLINE_TRANSPORTS": link}))
        assert nurse.hear() == 0

    return run


def offer(source, name, tensors):
    return pickle.loads(pickle.dumps(source.extract_tensor_transport_metadata(name, tensors)))


def take(receiver, name, metadata, targets=None, timeout=-1, transfer=None):
    transfer = transfer or receiver.get_communicator_metadata(None, None)
    fetch = receiver.fetch_multiple_tensors(name, metadata, transfer, targets)
    return receiver.wait_fetch_complete(fetch, timeout)


def assert_same(got, sent):
    for received, tensor in zip(got, sent, strict=True):
        assert (received.dtype, received.shape) == (tensor.dtype, tensor.shape)
        assert received.tolist() == tensor.tolist()


def random_view(rng, storages):
    dtype = rng.choice([torch.uint8, torch.int16, torch.int64, torch.complex128])
    whole = rng.choice(storages).view(dtype)
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 5]) for _ in range(rng.randrange(4))]
    tensor = whole[rng.randrange(len(whole) - 125) :][: torch.Size(shape).numel()].view(shape)
    if not shape:
        return tensor
    return rng.choice(
        [
            tensor,
            tensor.transpose(0, -1),
            tensor[..., ::2],
            tensor.expand(2, *shape),
            tensor.conj(),
        ]
    )


def test_random_views_arrive_in_new_tensors_and_in_given_ones(run):
    def body():
        source, receiver = transport.Transport(), transport.Transport()
        for seed in range(150):
            rng = random.Random(seed)
            torch.manual_seed(seed)
            storages = [torch.randint(1, 64, [4096], dtype=torch.uint8) for _ in range(3)]
            sent = [random_view(rng, storages) for _ in range(rng.choice([0, 1, 2, 20]))]
            metadata = offer(source, str(seed), sent)
            assert metadata.tensor_meta == [(tensor.shape, tensor.dtype) for tensor in sent]
            assert_same(take(receiver, str(seed), metadata), sent)
            targets = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in sent]
            got = take(receiver, str(seed), metadata, targets)
            assert list(map(id, got)) == list(map(id, targets))
            assert_same(targets, sent)

    run(body)


def test_tensors_keep_their_strides_and_ties_and_only_used_bytes_move(run):
    def body():
        source, receiver = transport.Transport(), transport.Transport()
        large, weight = torch.rand(64, 1024), torch.rand(4, 8, requires_grad=True)
        tiny = torch.rand(6).to(torch.float8_e4m3fn)[::2]
        sent = [large[1], large[60], large[:, 7], weight, weight.detach().T, tiny]
        got = take(receiver, "x", offer(source, "x", sent))
        assert_same(got, sent)
        assert receiver.node.stats()["region_bytes_read"] == 2 * 4096 + 256 + 128 + 3
        assert [tensor.requires_grad for tensor in got] == [False] * 3 + [True, False, False]
        assert (got[4].stride(), got[4].data_ptr()) == ((1, 8), got[3].data_ptr())
        assert got[0].untyped_storage() is not got[3].untyped_storage()
        got[3].sum().backward()
        assert got[3].grad.sum() == 32
        assert len(got[2].resize_(1000)) == 1000

    run(body)


def test_large_tensors_and_many_storages_arrive_each_time_that_they_are_offered(run):
    def body():
        source, receiver = transport.Transport(), transport.Transport()
        sent = [torch.rand(3 * MiB + 1), *(torch.rand(n) for n in range(1000))]
        for name in "xyz":  # The second moves the large one into huge pages, during its read.
            sent[0] += 1
            got = take(receiver, name, offer(source, name, sent))
            assert all(torch.equal(a, b) for a, b in zip(got, sent, strict=True))

    run(body)


def test_object_is_held_until_it_is_dropped_and_a_retry_changes_nothing(run):
    def body():
        source, receiver, tensor = transport.Transport(), transport.Transport(), torch.ones(4)
        metadata = offer(source, "x", [tensor])
        offer(source, "x", [tensor])
        assert_same(take(receiver, "x", metadata), [tensor])
        with pytest.raises(RuntimeError, match="resiz"):
            tensor.untyped_storage().resize_(0)
        source.garbage_collect("x", metadata, [tensor])
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ray.exceptions.RayDirectTransportError, match="could not read"):
            take(receiver, "x", metadata)

    run(body)


def test_tensors_without_plain_memory_are_refused_with_a_cure(run):
    def body():
        (freed := torch.ones(4)).untyped_storage().resize_(0)
        for tensor, cure in [
            (torch.ones(2).to_sparse(), "its dense parts"),
            (torch.ones(2, device="meta"), r"tensor\.cpu\(\)"),
            (freed, "freed or resized"),
        ]:
            with pytest.raises(ValueError, match=cure):
                offer(transport.Transport(), "x", [torch.ones(1), tensor])

    run(body)


class Source:
    """A process that offers the object "x"."""

    def __enter__(self):
        def serve():
            source = transport.Transport()
            theirs.send_bytes(cloudpickle.dumps(offer(source, "x", [torch.ones(4 * MiB)])))
            signal.pause()

        ours, theirs = forks.Pipe()
        self.process = forks.Process(target=serve)
        self.process.start()
        self.metadata = pickle.loads(ours.recv_bytes())
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()


@pytest.mark.parametrize("connected", [False, True])
def test_dead_source_is_an_error(run, connected):
    def body():
        with Source() as source:
            receiver = transport.Transport()
            if connected:
                take(receiver, "x", source.metadata)
        with pytest.raises(ray.exceptions.RayDirectTransportError, match="must keep running"):
            take(receiver, "x", source.metadata)

    run(body)


@pytest.mark.parametrize("connected", [False, True])
def test_frozen_source_is_an_error_after_peer_timeout(run, connected):
    def body():
        with Source() as source:
            os.environ["TOWLINE_PEER_TIMEOUT"] = "0.3"
            receiver, failure = transport.Transport(), ray.exceptions.RayDirectTransportError
            if connected:
                with contextlib.suppress(failure):  # A busy machine may freeze it for that long.
                    take(receiver, "x", source.metadata)
            freeze(source.process.pid)
            start = time.monotonic()
            with pytest.raises(failure, match="must keep running"):
                take(receiver, "x", source.metadata)
            assert time.monotonic() - start < 25  # A connect's own timeout is 30 s.

    run(body)


def test_source_that_dies_during_the_read_is_an_error(run):
    def body():
        with Source() as source:
            allocate = source.metadata.layout.allocate
            source.metadata.layout.allocate = lambda: source.__exit__() or allocate()
            with pytest.raises(ray.exceptions.RayDirectTransportError, match="must keep running"):
                take(transport.Transport(), "x", source.metadata)

    run(body)


@only("tcp")  # On one host, a frozen source's memory can still be read.
def test_read_from_a_source_that_freezes_can_be_aborted(run):
    def body():
        os.environ["TOWLINE_PEER_TIMEOUT"] = "600"
        with Source() as source:
            receiver, layout = transport.Transport(), source.metadata.layout
            transfer, allocate = receiver.get_communicator_metadata(None, None), layout.allocate
            aborting = threading.Timer(0.05, receiver.abort_transport, ["x", transfer])
            layout.allocate = lambda: freeze(source.process.pid) or aborting.start() or allocate()
            with pytest.raises(ray.exceptions.RayDirectTransportError, match="aborted"):
                take(receiver, "x", source.metadata, transfer=transfer)
            assert not receiver.node.stats()["pending"][1:]  # One op waits for readers.

    run(body)


@pytest.mark.parametrize("connected", [False, True])
def test_wait_for_a_frozen_source_ends_at_a_timeout_or_an_abort_and_harms_no_other(run, connected):
    def body():
        os.environ["TOWLINE_PEER_TIMEOUT"] = "600"
        with Source() as source:
            receiver, failure = transport.Transport(), ray.exceptions.RayDirectTransportError
            if connected:
                take(receiver, "x", source.metadata)
            freeze(source.process.pid)
            with pytest.raises(TimeoutError):
                take(receiver, "x", source.metadata, timeout=0.05)
            for delay in 0, 0.05:  # Before the transfer has begun, and usually during it.
                transfer = receiver.get_communicator_metadata(None, None)
                aborting = threading.Timer(delay, receiver.abort_transport, ["x", transfer])
                aborting.start()
                aborting.join(None if delay == 0 else 0)
                with pytest.raises(failure, match="aborted"):
                    take(receiver, "x", source.metadata, transfer=transfer)
            os.kill(source.process.pid, signal.SIGCONT)
            assert take(receiver, "x", source.metadata)[0].sum() == 4 * MiB

    run(body)


def use_a_cluster(_parent):
    from ray._private import ray_constants
    from ray.experimental import set_target_for_ref, wait_tensor_freed

    towline.ray.register()
    towline.ray.register()

    @ray.remote
    class Actor:
        def __init__(self):
            towline.ray.register()  # For its restart.
            self.tensor = torch.arange(12.0).view(3, 4)

        @ray.method(tensor_transport="towline")
        def give(self):
            return {"rows": list(self.tensor), "whole": self.tensor, "text": "hello"}

        def put(self):
            return [ray.put(self.tensor, _tensor_transport="towline")]

        def total(self, given):
            return sum(row.sum().item() for row in given["rows"]), given["text"]

        def resize_once_freed(self):
            wait_tensor_freed(self.tensor, 100)
            self.tensor.resize_(4, 4).fill_(1)

        def pid(self):
            return os.getpid()

    ray.init(num_cpus=2, include_dashboard=False)
    try:
        source, receiver = Actor.options(max_restarts=1).remote(), Actor.remote()
        ref = source.give.remote()
        assert ray.get(receiver.total.remote(ref)) == (66, "hello")
        assert ray.get(ref)["whole"].sum() == 66
        del ref
        ray.get(source.resize_once_freed.remote())
        [put], target = ray.get(source.put.remote()), torch.zeros(4, 4)
        set_target_for_ref(put, [target])
        assert ray.get(put) is target
        assert target.sum() == 16

        ref, pid = source.give.remote(), ray.get(source.pid.remote())
        ray.wait([ref])
        freeze(pid)
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.1)
        with pytest.MonkeyPatch.context() as patch:  # The driver's limit, after which it aborts.
            patch.setattr(ray_constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 0.1)
            result = receiver.total.remote(ref)
        with pytest.raises(ray.exceptions.RayError, match="Ray has aborted"):
            ray.get(result)
        os.kill(pid, signal.SIGCONT)
        assert ray.get(receiver.total.remote(ref)) == (16, "hello")

        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{pid}/fd/0").exists(), 60)
        with pytest.raises(ray.exceptions.RayError, match="must keep running"):
            ray.get(receiver.total.remote(ref))
        assert ray.get(source.pid.options(max_task_retries=-1).remote()) != pid
        assert ray.get(receiver.total.remote(source.give.remote())) == (66, "hello")
    finally:
        ray.shutdown()


@pytest.mark.timeout(400)
def test_actors_move_and_free_tensors_and_outlive_a_frozen_and_a_dead_source(spawn, network):
    require_modules("ray", "torch")
    with tempfile.TemporaryDirectory() as home:
        env = settings_for_ray(home) | {"TOWLINE_PEER_TIMEOUT": "600"}
        spawn(use_a_cluster, fresh=True, host=network.host(), env=env).join()
