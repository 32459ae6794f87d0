"""The `towline` backend of torch.distributed, held against Gloo where Gloo can do the same."""

import contextlib
import gc
import importlib.util
import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
from torch_kit import TIMEOUT, Late, await_stop, freeze, nursery

import towline
from harness import Child, descriptors, eventually, within

torch, dist, nn = Late("torch"), Late("torch.distributed"), Late("torch.nn")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ddp/train.py"
SIZE = 3
BRIEF = timedelta(seconds=0.3)
PROMPTLY = TIMEOUT.seconds / 2  # A wait that is shorter did not end at the group's timeout.
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def nurse():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    child = Child(nursery, env=QUIET)
    yield child
    child.finish()


@pytest.fixture
def ranks(nurse):
    def ranks(function, size=SIZE, *, backend="towline", statuses=None):
        env = {name: value for name, value in os.environ.items() if name.startswith("TOWLINE_")}
        nurse.tell((function, size, backend, env))
        ended, results = zip(*nurse.hear(), strict=True)
        assert list(ended) == (statuses or [0] * size)
        return list(results)

    return ranks


def values(rank, *shape, dtype=None):
    """Small whole numbers, whose sums are the same in any order."""
    seeded = torch.Generator().manual_seed(rank)
    return torch.randint(1, 5, shape, generator=seeded).to(dtype or torch.float32)


def spelled(value):
    """Tensors, also in lists, as plain values that can be compared."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    return value and [spelled(item) for item in value]


def assert_equal(actual, expected):
    assert spelled(actual) == spelled(expected)


def dense(tensor):
    return tensor


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def reductions(rank, lay_out, run):
    for dtype in (torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.double):
        bits = [] if dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
        for op in ["SUM", "PRODUCT", "MIN", "MAX", *bits]:
            tensor = lay_out(values(rank, 5, dtype=dtype))
            run(dist.all_reduce, tensor, getattr(dist.ReduceOp, op))
            yield tensor
    large, empty, scalar = values(rank, 10, 1001), values(rank, 0), values(rank)
    for tensor in (large, empty, scalar, values(rank, 2) * (1 + 2j), values(rank, 9) > 3):
        run(dist.all_reduce, tensor := lay_out(tensor))
        yield tensor
    run(dist.reduce, tensor := lay_out(values(rank, 4, 2)), 1, dist.ReduceOp.MAX)
    yield tensor if rank == 1 else None
    parts = [lay_out(values(rank + i, 2, 2)) for i in range(SIZE)]
    run(dist.reduce_scatter, out := lay_out(torch.empty(2, 2)), parts)
    yield out
    whole = lay_out(values(rank, 2 * SIZE, 2))
    run(dist.reduce_scatter_tensor, out := lay_out(torch.empty(2, 2)), whole, dist.ReduceOp.MIN)
    yield out


def movements(rank, lay_out, run):
    for dtype in (torch.float32, torch.bool, torch.complex64):

        def full(*shape, seed=0, dtype=dtype):
            return lay_out((values(rank + seed, *shape) - 1).to(dtype))

        def several():
            return [full(2, 3, seed=seed) for seed in range(SIZE)]

        run(dist.broadcast, out := full(2, 3), 2)
        yield out
        run(dist.all_gather, out := several(), full(2, 3))
        yield out
        run(dist.all_gather_into_tensor, out := full(2 * SIZE, 3), full(2, 3))
        yield out
        if not dtype.is_complex:  # Gloo cannot.
            run(dist.gather, full(2, 3), out := several() if rank == 1 else None, 1)
            yield out
        run(dist.scatter, out := full(2, 3), several() if rank == 2 else None, 2)
        yield out
        run(dist.all_to_all_single, out := full(SIZE, 2), full(SIZE, 2, seed=7))
        yield out
        out, rows = full(rank * SIZE, 2), list(range(SIZE))
        run(dist.all_to_all_single, out, full(sum(rows), 2, seed=7), [rank] * SIZE, rows)
        yield out


def coalesced(rank, lay_out, run):
    def pair():
        return [lay_out(values(rank, 2, 3)), lay_out(values(rank + 1, SIZE))]

    run(dist.all_reduce_coalesced, out := pair(), dist.ReduceOp.MAX)
    yield out
    run(dist.all_gather_coalesced, out := [pair() for _ in range(SIZE)], pair())
    yield out
    with dist._coalescing_manager():
        for tensor in (out := pair()):
            dist.all_reduce(tensor)
    yield out
    out = [lay_out(torch.empty(2 * SIZE, 3)), lay_out(torch.empty(SIZE * SIZE))]
    with dist._coalescing_manager():
        for whole, part in zip(out, pair(), strict=True):
            dist.all_gather_into_tensor(whole, part)
    yield out
    with dist._coalescing_manager():
        for part, whole in zip(parts := pair(), out, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    yield parts


def blocking(collective, *args):
    collective(*args)


def waited(collective, *args):
    collective(*args, async_op=True).wait()


def polled(collective, *args):
    work = collective(*args, async_op=True)
    eventually(work.is_completed if isinstance(work, dist.Work) else work.done, PROMPTLY)


def through_future(collective, *args):
    work = collective(*args, async_op=True)
    (work.get_future() if isinstance(work, dist.Work) else work).wait()


def before_barrier(collective, *args):
    collective(*args, async_op=True)
    dist.barrier()


@pytest.mark.parametrize("cases", [reductions, movements, coalesced])
def test_collectives_give_what_gloo_gives(ranks, cases, monkeypatch):
    def results(backend, ways):
        def body(rank):
            warnings.simplefilter("ignore", FutureWarning)
            return [[spelled(result) for result in cases(rank, *way)] for way in ways]

        return ranks(body, backend=backend)

    later = [(strided, run) for run in (waited, polled, through_future, before_barrier)]
    expected = results("gloo", [(dense, blocking)])
    for transport, ways in [("shm", [(dense, blocking), *later]), ("tcp", [(dense, waited)])]:
        monkeypatch.setenv("TOWLINE_TRANSPORTS", transport)
        assert results("towline", ways) == [result * len(ways) for result in expected]


def test_lists_may_be_uneven_and_any_dtype_moves(ranks):
    def body(rank):
        def uneven(value):
            return [torch.full([length], float(value(length))) for length in range(SIZE)]

        dist.all_gather(out := uneven(lambda _: -1), uneven(lambda _: rank)[rank])
        assert_equal(out, uneven(lambda sender: sender))
        dist.reduce_scatter(out := torch.empty(rank), uneven(lambda _: rank), dist.ReduceOp.AVG)
        assert out.tolist() == [1] * rank
        dist.all_to_all(out := [torch.empty(rank) for _ in range(SIZE)], uneven(lambda _: rank))
        assert [part.tolist() for part in out] == [[sender] * rank for sender in range(SIZE)]
        dist.broadcast(out := torch.tensor(rank).to(torch.float8_e5m2), 2)
        assert out.item() == 2

    ranks(body)


def test_parameters_inference_tensors_and_lazy_views_are_filled(ranks):
    def body(rank):
        dist.broadcast(parameter := nn.Parameter(torch.full([2, 3], float(rank)).T), 1)
        assert parameter.tolist() == [[1, 1]] * 3
        with torch.inference_mode():
            inferred = strided(torch.ones(2))
            future = dist.all_reduce(inferred, async_op=True).get_future()
        assert future.wait()[0].tolist() == [2, 2]
        dist.reduce(out := torch.tensor([1j]).conj(), 0)
        assert out.item() == (-1j if rank else -2j)

    ranks(body, 2)


def test_groups_own_methods_take_bare_tensors_and_roots(ranks):
    def body(rank):
        group, mine = dist.group.WORLD, torch.tensor([rank])
        group.allgather(out := [mine.clone(), mine.clone()], mine).wait()
        group.broadcast(mine, 1).wait()
        group.allreduce(out[1], dist.ReduceOp.PRODUCT).wait()
        return [tensor.item() for tensor in [mine, *out]]

    assert ranks(body, 2) == [[1, 0, 1]] * 2


def test_object_collectives(ranks):
    def body(rank):
        dist.all_gather_object(out := [None] * SIZE, {"text": "x" * rank})
        assert out == [{"text": "x" * sender} for sender in range(SIZE)]
        dist.broadcast_object_list(out := [rank, str(rank)], 2)
        assert out == [2, "2"]
        dist.gather_object([rank], out := [None] * SIZE if rank == 1 else None, 1)
        assert out == ([[0], [1], [2]] if rank == 1 else None)
        dist.scatter_object_list(out := [None], ["", "a", "aa"] if rank == 0 else None, 0)
        assert out == ["a" * rank]
        if rank == 2:
            dist.send_object_list([b"hello", None], 0)
        elif rank == 0:
            assert dist.recv_object_list(out := [0, 0], 2) == 2
            assert out == [b"hello", None]

    ranks(body)


def test_sends_match_by_rank_and_tag(ranks, link):
    def body(rank):
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        sends = [dist.isend(values(rank + tag, 10_000), after, tag=tag) for tag in (1, 2)]
        for tag, sender, lay_out in [(2, before, strided), (1, None, dense)]:
            out = lay_out(torch.empty(10_000))
            assert dist.recv(out, sender, tag=tag) == before
            assert_equal(out, values(before + tag, 10_000))
        batch = [dist.P2POp(dist.isend, strided(values(rank, 7)), before)]
        batch += [dist.P2POp(dist.irecv, out := torch.empty(7), after)]
        assert all(work.wait() for work in sends + dist.batch_isend_irecv(batch))
        assert_equal(out, values(after, 7))

    ranks(body)


def test_subgroups_run_side_by_side_and_end_one_by_one(ranks):
    def body(rank):
        lists = [[0, 1], [1, 2], [2], [0, 1, 2]]
        groups = [(members, dist.new_group(members, group_desc="some")) for members in lists]
        groups = [(members, group) for members, group in groups if rank in members]
        tensors = [torch.tensor([rank]) for _ in groups]
        pairs = list(zip(tensors, groups, strict=True))[:: -1 if rank % 2 else 1]
        for work in [dist.all_reduce(t, group=group, async_op=True) for t, (_, group) in pairs]:
            work.wait()
        for tensor, (members, group) in zip(tensors, groups, strict=True):
            assert (tensor.item(), dist.get_backend(group)) == (sum(members), "towline")
            assert (group.name(), group.group_desc) == ("towline", "some")
            dist.broadcast(out := torch.tensor([rank]), members[-1], group)
            assert out.item() == members[-1]
            dist.destroy_process_group(group)
        dist.barrier(dist.new_group(backend="gloo"))
        dist.barrier()

    ranks(body)


def test_destroying_ends_what_was_started_and_leaves_nothing_open(ranks, tmp_path):
    def body(rank):
        counts = []
        for _ in range(3):
            store = dist.FileStore(str(tmp_path / "store"))
            dist.init_process_group("towline", store=store, rank=rank, world_size=2)
            dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
            dist.destroy_process_group()
            assert tensor.unique().tolist() == [2]
            counts.append(descriptors())
        eventually(lambda: descriptors() <= counts[1], PROMPTLY)

    ranks(body, 2, backend=None)


def test_functional_collectives_and_device_meshes_reach_it_from_cpp(ranks):
    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

        mesh, whole = init_device_mesh("cpu", (2,)), values(0, 4, 6)
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        assert_equal(rows.redistribute(placements=[Shard(1)]).full_tensor(), whole)
        parts = DTensor.from_local(whole, mesh, [Partial()])
        for placement in (Replicate(), Shard(0)):
            assert_equal(parts.redistribute(placements=[placement]).full_tensor(), 2 * whole)
        wrapper = parts.redistribute(placements=[Replicate()], async_op=True).to_local()
        dist.all_reduce(wrapper)
        assert_equal(wrapper, 4 * whole)

    ranks(body, 2)


def test_functional_gather_into_a_given_tensor_serves_towline_and_gloo_side_by_side(ranks):
    def body(rank):
        ops = torch.ops._c10d_functional

        def gathered(tensor, name):
            out = tensor.new_zeros(2 * len(tensor))
            mine = out.chunk(2)[rank].copy_(tensor)  # As in the graphs that merge gathers.
            return ops.wait_tensor(ops.all_gather_into_tensor_out(mine, 2, name, out=out)) + 1

        for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
            for function in (gathered, torch.compile(gathered, backend="eager")):
                result = function(values(rank, 3), group.group_name)
                assert_equal(result, torch.cat([values(0, 3), values(1, 3)]) + 1)
        assert torch._C._distributed_c10d._get_work_registry_size() == 0

    ranks(body, 2)


@pytest.mark.parametrize("size", [2, 3])
def test_example_has_gloos_losses(ranks, size):
    def losses(rank):
        return runpy.run_path(EXAMPLE)["train"](steps=12, width=32)

    ours, gloos = ranks(losses, size), ranks(losses, size, backend="gloo")
    assert ours == [ours[0]] * size
    assert ours[0] == (gloos[0] if size == 2 else pytest.approx(gloos[0], rel=1e-4))
    assert ours[0][-1] < ours[0][0]


def test_ddp_with_sparse_and_unused_parameters_hooks_and_uneven_inputs(ranks):
    def gradients(rank):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        torch.manual_seed(rank)
        sparse = nn.parallel.DistributedDataParallel(nn.Embedding(9, 2, sparse=True))
        sparse(torch.arange(rank, 3 + 2 * rank)).sum().backward()
        assert sparse.module.weight.grad.is_sparse
        (layer := nn.Linear(3, 2)).unused = nn.Parameter(torch.ones(1))
        model = nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
        model.register_comm_hook(None, fp16_compress_hook)
        with model.join():
            for _ in range(1 + rank):
                model(values(rank, 4, 3)).sum().backward()
        return spelled([sparse.module.weight.grad.to_dense(), layer.weight.grad, layer.unused.grad])

    assert ranks(gradients, 2) == ranks(gradients, 2, backend="gloo")


def test_callback_of_a_future_may_wait_for_another(ranks):
    """As PowerSGD's hook for DDP does."""

    def body(rank):
        def again(future):
            dist.send(torch.ones(1), 1)
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        tensor = torch.ones(1)
        if rank == 0:
            future = dist.all_reduce(tensor, async_op=True).get_future().then(again)
            dist.send(torch.ones(1), 1)
            return future.wait().item()
        for _ in range(2):
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(tensor)
        return tensor.item()

    assert ranks(body, 2) == [4, 4]


def test_destroying_waits_for_callbacks_which_would_abort_an_exit(ranks):
    def body(rank):
        def slow(_):
            begun.set()
            time.sleep(0.2)
            ended.set()

        pytest.MonkeyPatch().setattr("towline._torch.lifetime.CALLBACK_TIMEOUT", PROMPTLY)
        begun, ended = threading.Event(), threading.Event()
        if rank == 0:
            dist.barrier(async_op=True).get_future().then(slow)
            dist.send(torch.ones(1), 1)
            begun.wait()
        else:
            dist.recv(torch.ones(1), 0)
            dist.barrier()
        dist.destroy_process_group()
        return ended.is_set()

    assert ranks(body, 2) == [True, False]


@pytest.mark.parametrize("fresh", [True, False], ids=["interpreter", "multiprocessing"])
def test_exit_waits_while_bytes_cross_a_slow_link(nurse, network, spawn, tmp_path, capfd, fresh):
    def body(parent, rank):
        dist.init_process_group("towline", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.barrier()
        tensors = [values(seed if rank == 0 else 0, 8000) for seed in range(24)]
        for tensor in tensors[:12]:
            dist.broadcast(tensor, 0)
        for tensor in tensors[12:]:
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        return all(tensor.equal(values(seed, 8000)) for seed, tensor in enumerate(tensors))

    gc.collect()  # What earlier tests have left may print a loss.
    capfd.readouterr()
    env = {**QUIET, "GLOO_SOCKET_IFNAME": "eth0"}
    children = [
        spawn(body, rank, host=host, env=env, fresh=fresh)
        for rank, host in enumerate(network.slow_hosts())
    ]
    assert [child.join() for child in children] == [True, True]
    assert "towline" not in capfd.readouterr().err


def send_to_a_frozen_rank(rank):
    """Rank 1 dies without having seen rank 0's last message."""
    pid = torch.tensor([os.getpid()])
    if rank == 1:
        dist.send(pid, 0)
        signal.pause()
    dist.recv(pid, 1)
    freeze(pid.item())
    dist.send(torch.ones(1), 1)
    os.kill(pid.item(), signal.SIGKILL)


def test_destroying_raises_once_if_a_send_may_be_lost(ranks, link):
    def body(rank):
        send_to_a_frozen_rank(rank)
        with pytest.raises(dist.DistBackendError, match="may lack the last messages"):
            dist.destroy_process_group()
        dist.destroy_process_group()
        return dist.is_initialized()

    assert ranks(body, 2, statuses=[0, -signal.SIGKILL]) == [False, None]


def test_exit_reports_a_send_that_may_be_lost(ranks, link, tmp_path):
    def body(rank):
        send_to_a_frozen_rank(rank)
        os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT), 2)
        dist.is_initialized = lambda: False  # So the rank ends without destroying its group.

    ranks(body, 2, statuses=[0, -signal.SIGKILL])
    assert "may lack the last messages" in (tmp_path / "errors").read_text()


def test_example_runs_under_towline_run(nurse):
    command = [Path(sys.executable).with_name("towline"), "run", "-n2", sys.executable, EXAMPLE]
    done = subprocess.run([*command, "--steps=21", "--width=32"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    first, last = map(float, re.findall(r"\[0\] step \d+: loss (\S+)", done.stdout))
    assert last < first
    assert "21 steps on towline" in done.stdout


def test_dead_rank_is_named_by_a_collective_a_future_a_receive_and_ddp(ranks, link):
    def body(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        groups = [dist.new_group() for _ in range(3)]
        dist.barrier()
        if rank == 2:
            for other in range(2):
                dist.recv(torch.empty(1), other)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send(torch.empty(1), 2)
        with within(PROMPTLY):
            with pytest.raises(dist.DistBackendError, match=r"PeerLost.*rank 2") as failure:
                dist.all_reduce(torch.ones(1), group=groups[0])
            assert isinstance(failure.value.__cause__, towline.PeerLost)
            work = dist.all_gather([torch.ones(1)] * SIZE, torch.ones(1), groups[1], async_op=True)
            with pytest.raises(RuntimeError, match=r"PeerLost.*rank 2"):
                work.get_future().wait()
            assert (work.is_completed(), work.is_success()) == (True, False)
            with pytest.raises(RuntimeError, match=r"PeerLost.*rank 2"):
                dist.recv(torch.ones(1), 2, groups[2])
            with pytest.raises(RuntimeError, match=r"PeerLost.*rank 2"):
                model(torch.ones(2)).sum().backward()

    ranks(body, statuses=[0, 0, -signal.SIGKILL])


def test_mismatched_rank_is_named_with_its_groups_members(ranks):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank:
            with pytest.raises(RuntimeError, match=r"Mismatch.*rank 1.*group of \[1, 2\]") as error:
                dist.all_reduce(torch.ones(1234 * rank), group=group)
            assert "2468" in str(error.value)
        dist.barrier()

    ranks(body)


def test_timeouts_name_the_late_rank(ranks):
    def body(rank):
        group = dist.new_group()
        group.set_timeout(BRIEF)
        if rank == 0:
            with (
                within(PROMPTLY, at_least=0.3),
                pytest.raises(RuntimeError, match=r"Timed out.*rank 1"),
            ):
                dist.recv(torch.ones(1), 1, group)
            with (
                within(PROMPTLY, at_least=0.3),
                pytest.raises(RuntimeError, match=r"Timed out.*rank 1"),
            ):
                dist.all_reduce(torch.ones(1), group=group)
        group = dist.new_group()
        if rank == 0:
            with (
                within(PROMPTLY, at_least=0.3),
                pytest.raises(RuntimeError, match=r"Timed out.*rank 1"),
            ):
                dist.barrier(group, timeout=BRIEF)
        dist.barrier()
        if rank == 0:
            with (
                within(PROMPTLY, at_least=0.3),
                pytest.raises(RuntimeError, match=r"Timed out.*rank 1"),
            ):
                dist.new_group(timeout=BRIEF)

    ranks(body, 2)


def test_collective_and_idle_receive_outlast_a_timeout(ranks):
    def body(rank):
        group = dist.new_group()
        group.set_timeout(BRIEF)
        tensor, letter = torch.ones(1), torch.tensor([rank])
        if rank == 0:
            receive = dist.irecv(letter, 1, group)
            work = dist.all_reduce(tensor, async_op=True)
            with pytest.raises(RuntimeError, match="Timed out"):
                work.wait(2 * BRIEF)
            assert not (work.is_completed() or receive.is_completed())
            dist.send(torch.ones(1), 1)
            assert work.wait() and receive.wait(TIMEOUT)
        else:
            dist.recv(torch.ones(1), 0)
            dist.isend(letter, 0, group).wait(TIMEOUT)
            dist.all_reduce(tensor)
        assert (tensor.item(), letter.item()) == (2, 1)

    ranks(body, 2)


def test_wrong_arguments_name_the_cure_and_leave_the_group_working(ranks):
    def body(rank):
        one = torch.ones(1)
        with pytest.raises(ValueError, match="give one for each of 2 ranks"):
            dist.all_gather([one], one)
        with pytest.raises(ValueError, match="3 rows cannot be split evenly"):
            dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))
        with pytest.raises(ValueError, match=r"2 rows cannot be split \[2, 2\]"):
            dist.all_to_all_single(torch.ones(2), torch.ones(2), [2, 2], [2, 2])
        with pytest.raises(ValueError, match="use one of SUM, AVG"):
            dist.all_reduce(one, dist._make_nccl_premul_sum(2.0))
        with pytest.raises(TypeError, match="convert the tensor to float32"):
            dist.all_reduce(one.to(torch.float8_e5m2))
        with pytest.raises(ValueError, match=r"use tensor.clone\(\)"):
            dist.all_reduce(one.expand(2))
        with pytest.raises(ValueError, match=r"use tensor.clone\(\)"):
            dist.all_gather([one.expand(2)] * 2, torch.ones(2), async_op=True)
        with pytest.raises(ValueError, match="sends itself 1 elements, and has room for 2"):
            dist.all_to_all_single(torch.ones(4), strided(torch.ones(2)), async_op=True)
        (freed := torch.ones(4)).untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no memory for all of it"):
            dist.all_reduce(freed)
        with pytest.raises(TypeError, match="cannot combine several tensors"):
            dist.group.WORLD.allreduce([one.to(torch.uint32)] * 2)
        dist.all_reduce(one)
        assert one.item() == 2

    ranks(body, 2)


def behind_a_late_rank(rank, start):
    """Rank 0 has called all that start() calls before rank 1 calls any."""
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    started = start()
    if rank == 0:
        dist.send(torch.ones(1), 1)
    return started


@pytest.mark.parametrize("layouts", [(dense, strided), (strided, dense), (strided, strided)])
def test_each_collective_sees_what_the_one_before_it_wrote(ranks, link, layouts):
    def chain(run):
        def new(*shape):
            return next(turns)(values(dist.get_rank(), *shape))

        turns = itertools.cycle(layouts)
        run(dist.all_reduce, a := new(2, 3))
        run(dist.all_reduce, a)
        run(dist.all_gather, b := [new(2, 3), new(2, 3)], a)
        run(dist.all_gather_into_tensor, c := new(4, 3), b[1])
        run(dist.all_to_all_single, d := new(4, 3), c)
        run(dist.reduce_scatter_tensor, e := new(2, 3), d)
        run(dist.reduce_scatter, f := new(2, 3), [e, a])
        run(dist.all_to_all, g := [new(2, 3), new(2, 3)], [f, e])
        run(dist.all_reduce_coalesced, g)
        root = dist.get_rank() == 0
        run(dist.gather, g[1], h := [new(2, 3), new(2, 3)] if root else None, 0)
        run(dist.scatter, i := new(2, 3), h, 0)
        run(dist.reduce, i, 1)
        run(dist.broadcast, i, 1)
        return [a, b, c, d, e, f, g, h, i]

    def body(rank):
        def start(collective, *args):
            collective(*args, async_op=True)

        warnings.simplefilter("ignore", FutureWarning)
        overlapped = behind_a_late_rank(rank, lambda: chain(start))
        dist.barrier()
        assert_equal(overlapped, chain(blocking))

    ranks(body, 2)


def test_sparse_sums_take_their_turn_and_compare_shapes(ranks, link):
    def body(rank):
        tensor = torch.tensor([[rank, 0.0], [0, 0], [0, 1]]).to_sparse(1)
        works = behind_a_late_rank(
            rank, lambda: [dist.all_reduce(tensor, async_op=True) for _ in range(2)]
        )
        works[1].wait()
        assert tensor.to_dense().tolist() == [[2, 0], [0, 0], [0, 4]]
        for shape, dimensions in [((2 + rank, 2), 2), ((2, 2), 1 + rank)]:
            with pytest.raises(RuntimeError, match=r"Mismatch.*sparse"):
                dist.all_reduce(torch.ones(shape).to_sparse(dimensions), group=dist.new_group())

    ranks(body, 2)


def test_tensors_may_be_resized_once_a_later_collective_has_ended(ranks, link):
    def body(rank):
        tensors = [torch.ones(4), strided(torch.ones(4)), torch.ones(4)]
        for tensor in tensors:

            def start(tensor=tensor):
                work = dist.all_reduce(tensor, async_op=True)
                if rank == 0:
                    with pytest.raises(RuntimeError, match="not resizable"):
                        tensor.untyped_storage().resize_(0)
                return work

            work = behind_a_late_rank(rank, start)
            dist.barrier()
            assert tensor.tolist() == [2] * 4
            tensor.untyped_storage().resize_(0)
            assert work.wait()

    ranks(body, 2)


def test_wait_tensor_covers_plain_calls_where_torch_promises_that(ranks):
    def body(rank):
        from torch.distributed import _functional_collectives as functional

        total, letter = torch.ones(1), torch.tensor([rank])
        with functional.allow_inflight_collective_as_graph_input_ctx():
            if rank == 1:
                time.sleep(0.2)  # Rank 0 has to wait.
            dist.all_reduce(total, async_op=True)
            assert functional.wait_tensor(total).item() == 2
            if rank == 1:
                time.sleep(0.2)
                dist.send(letter, 0)
            else:
                dist.irecv(letter, 1)
            assert functional.wait_tensor(letter).item() == 1

    ranks(body, 2)


def unwritable():
    class Unwritable(torch.Tensor):
        def copy_(self, other):
            raise OSError("no room")

    return torch.ones(2).as_subclass(Unwritable)


def test_copy_that_fails_in_the_background_fails_its_work_and_all_later_ones(ranks, link):
    def body(rank):
        tensors = [torch.ones(2) if rank else unwritable(), torch.ones(2)]
        works = behind_a_late_rank(
            rank, lambda: [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        )
        if rank == 1:
            works[0].wait()
            with within(PROMPTLY), pytest.raises(RuntimeError, match=r"PeerClosed.*rank 0"):
                works[1].wait()
            return
        eventually(works[0].is_completed, PROMPTLY)
        assert not works[0].is_success()
        for wait in (works[0].wait, works[0].get_future().wait, works[1].wait, dist.barrier):
            with pytest.raises(RuntimeError, match="no room"):
                wait()

    ranks(body, 2)


def test_copy_that_fails_after_a_receive_reaches_the_caller(ranks, link):
    def body(rank):
        if rank == 1:
            return behind_a_late_rank(rank, lambda: dist.send(torch.ones(2), 0))
        work = behind_a_late_rank(rank, lambda: dist.irecv(unwritable(), 1))
        for wait in (work.get_future().wait, work.wait):
            with pytest.raises(RuntimeError, match="no room"):
                wait()
        return None

    ranks(body, 2)


def test_timeout_includes_the_wait_for_earlier_collectives(ranks):
    def body(rank):
        group = dist.new_group()
        if rank == 0:
            dist.all_reduce(strided(torch.ones(2)), group=group, async_op=True)
            with within(PROMPTLY, at_least=0.3), pytest.raises(RuntimeError, match="Timed out"):
                dist.barrier(group, timeout=BRIEF)
        dist.barrier()
        if rank == 1:
            dist.all_reduce(torch.ones(2), group=group)
            with pytest.raises(RuntimeError, match="PeerClosed"):
                dist.barrier(group)

    ranks(body, 2)


def test_callback_that_waits_holds_up_only_those_of_its_own_group(ranks, link):
    def body(rank):
        def start():
            first, second, third = [
                dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
                for group in (None, None, other)
            ]
            return [
                first.then(lambda _: order.append(released.wait(PROMPTLY))),
                second.then(lambda _: order.append("second")),
                third.then(lambda _: released.set()),
            ]

        other, order, released = dist.new_group(), [], threading.Event()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            for group in (None, None, other):
                dist.all_reduce(torch.ones(1), group=group)
        else:
            torch.futures.wait_all(behind_a_late_rank(rank, start))
            assert order == [True, "second"]

    ranks(body, 2)


def mismatched_calls():
    def new(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype)

    def two(*shape, **dtype):
        return [new(*shape, **dtype), new(*shape, **dtype)]

    group, me = dist.group.WORLD, dist.get_rank()
    e4m3, e5m2 = {"dtype": torch.float8_e4m3fn}, {"dtype": torch.float8_e5m2}
    for parts in (two(3, 2), two(6), [new(2, 3), new(3, 2)], two(2, 3, dtype=torch.int32)):
        yield dist.all_gather, parts, new(2, 3)
        yield dist.all_gather_coalesced, [[part] for part in parts], [new(2, 3)]
        yield dist.gather, new(2, 3), parts, me
        yield dist.scatter, new(2, 3), parts, me
        yield dist.all_to_all, parts, two(2, 3)
    for parts in (two(3, 2), two(6), [new(2, 3)] * 3):
        yield dist.reduce_scatter, new(2, 3), parts
    for whole in (new(12), new(6, 2), new(2, 6), new(6, 3), new(4, 3, dtype=torch.int32)):
        yield dist.all_gather_into_tensor, whole, new(2, 3)
        yield dist.reduce_scatter_tensor, new(2, 3), whole
    yield dist.all_gather_into_tensor, new(4, **e5m2), new(2, **e4m3)
    yield dist.all_to_all_single, new(2, dtype=torch.int32), new(2)
    yield dist.all_reduce, new(2), dist.ReduceOp.BAND
    yield dist.all_reduce, new(2, 2).to_sparse_csr()
    yield dist.broadcast, new(2).to_sparse(), 0
    yield group.broadcast, new(2), 2


@pytest.mark.parametrize("backend", ["gloo", "towline"])
def test_mismatches_within_a_call_are_refused_as_gloo_refuses_them(ranks, backend):
    def body(rank):
        warnings.simplefilter("ignore")
        accepted = []
        for number, (collective, *args) in enumerate(mismatched_calls()):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                collective(*args)
                accepted.append((number, collective.__name__))
        dist.barrier()
        return accepted

    assert ranks(body, 2, backend=backend) == [[], []]


def test_ranks_compare_types_that_only_move_and_the_shapes_of_uneven_lists(ranks, link):
    def body(rank):
        tensor = torch.ones(2).to([torch.float8_e4m3fn, torch.float8_e5m2][rank])
        with pytest.raises(RuntimeError, match=r"Mismatch.*float8"):
            dist.all_gather([tensor.clone(), tensor.clone()], tensor, dist.new_group())
        parts = [torch.ones(1), torch.ones([(2, 3), (3, 2)][rank])]
        with pytest.raises(RuntimeError, match=r"Mismatch.*\(3, 2\)"):
            dist.all_gather(parts, parts[rank].clone(), dist.new_group())
        dist.all_gather_into_tensor(stacked := torch.empty(2, 1), torch.tensor([float(rank)]))
        assert stacked.tolist() == [[0], [1]]

    ranks(body, 2)


def test_fully_sharded_model_frees_its_parameters_and_has_gloos_gradients(ranks):
    def gradients(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            model(values(rank, 3, 4)).sum().backward()
        return spelled([parameter.grad.full_tensor() for parameter in model.parameters()])

    assert ranks(gradients, 2) == ranks(gradients, 2, backend="gloo")


def test_device_id_is_accepted(ranks):
    def body(rank):
        group = dist.new_group(device_id=torch.device("cuda", 0))
        dist.all_reduce(one := torch.ones(1), group=group)
        return one.item()

    assert ranks(body, 2) == [2, 2]


def test_being_installed_changes_nothing_for_gloo(ranks):
    def body(rank):
        dist.Backend._plugins.pop("FAKE", None)  # torch._dynamo adds it.
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        return dist.group.WORLD.name()

    assert ranks(body, 1, backend=None) == ["gloo"]


def test_compiled_ddp_under_autocast_has_gloos_gradients(ranks):
    def gradients(rank):
        def compiled(function):
            ours = dist.get_backend() == "towline"
            return torch.compile(function, backend="eager") if ours else function

        def reduced(tensor):
            dist.all_reduce(tensor := tensor + 1, async_op=True).wait()
            dist.all_reduce(tensor)
            return tensor * 2

        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model = compiled(nn.parallel.DistributedDataParallel(layers))
        for _ in range(3):
            with torch.autocast("cpu"):
                model(values(rank, 3, 4)).square().sum().backward()
        with torch.autocast("cpu"):
            dist.all_gather(halves := [torch.empty(2).half() for _ in "ab"], values(rank, 2).half())
        total = compiled(reduced)(values(rank, 2))
        return spelled([parameter.grad for parameter in layers.parameters()] + [halves, total])

    assert ranks(gradients, 2) == ranks(gradients, 2, backend="gloo")


def test_meta_and_fake_tensors_make_a_dry_run(ranks):
    def body(rank):
        from torch._subclasses import FakeTensorMode

        warnings.simplefilter("ignore", FutureWarning)
        if rank == 0:  # The other rank takes no part, so a real collective would not end.
            for mode in torch.device("meta"), FakeTensorMode():
                with mode:
                    one, two = torch.ones(1), torch.ones(2)
                dist.all_reduce(one)
                assert dist.broadcast(one, 1, async_op=True).get_future().wait()[0] is one
                dist.all_gather([one, one], one)
                dist.all_gather_into_tensor(two, one)
                dist.reduce_scatter_tensor(one, two)
                dist.all_to_all_single(two, two)
                dist.send(one, 1)
                dist.recv(one, 1)
                with pytest.raises(TypeError, match="pass only one kind"):
                    dist.all_gather_into_tensor(torch.ones(2), one)
            with FakeTensorMode():
                dist.barrier()
        dist.all_reduce(real := torch.ones(1))
        return real.item()

    assert ranks(body, 2) == [2, 2]


def test_overloads_of_the_groups_methods_give_what_gloo_gives(ranks):
    def results(rank):
        def new(seed=0):
            made.append(values(rank + seed, 2))
            return made[-1]

        def two():
            return [new(1), new(2)]

        group, made, soon, top = dist.group.WORLD, [], TIMEOUT * 0.9, dist.ReduceOp.MAX
        first = group._get_sequence_number_for_group()
        group.allreduce(new(), op=top).wait()
        group.allreduce([new()], top, soon).wait()
        group.allreduce(tensor=new(), timeout=soon).wait()
        assert group._get_sequence_number_for_group() == first + 3
        group.broadcast(new(), root=1).wait()
        group.broadcast(new(), 1, soon).wait()
        group.reduce(reduced := values(rank, 2), 1, top, soon).wait()
        group.allgather(input_tensor=new(), output_tensors=two(), timeout=soon).wait()
        group.gather(two() if rank else [], new(), root=1).wait()
        group.scatter(new(), two() if rank else [], 1, soon).wait()
        group.reduce_scatter(new(), two(), op=top).wait()
        group.alltoall_base(new(), new(3), [], [], soon).wait()
        group.alltoall_base(new(), new(3), input_split_sizes=[], output_split_sizes=[]).wait()
        group.barrier(timeout=soon).wait()
        group.barrier().wait()
        sent = group.send([new()], dstRank=0, tag=1) if rank else group.recv([new()], 1, tag=1)
        sent.wait()
        with pytest.raises(TypeError):
            group.allreduce(new(), operator=top)
        dist.distributed_c10d._set_pg_timeout(soon)
        assert group._get_backend(torch.device("cpu")).options._timeout == soon
        return spelled([*made, reduced if rank else None])

    assert ranks(results, 2) == ranks(results, 2, backend="gloo")


def test_several_tensors_from_each_rank_give_what_gloo_gives(ranks):
    def results(rank):
        def several(lay_out=dense, dtype=None):
            made.append([lay_out(values(rank + seed, 2, 3, dtype=dtype)) for seed in (0, 5, 9)])
            return made[-1]

        group, made = dist.group.WORLD, []
        # Gloo ignores the strides of an output, so only towline is given such ones.
        lay_out = strided if dist.get_backend() == "towline" else dense
        for name in ("SUM", "PRODUCT", "MIN", "MAX", "AVG"):
            group.allreduce(several(lay_out), getattr(dist.ReduceOp, name)).wait()
        if lay_out is dense:  # Gloo divides only the first tensor.
            made[-1] = made[-1][:1] * 3
        for name in ("BAND", "BOR", "BXOR"):
            group.allreduce(several(dtype=torch.int32), getattr(dist.ReduceOp, name)).wait()
        group.allreduce(sparse := [tensor.to_sparse() for tensor in several()]).wait()
        made.append([tensor.to_dense() for tensor in sparse])
        options = dist.distributed_c10d.BroadcastOptions()
        options.rootRank, options.rootTensor = 1, 2
        group.broadcast(several(), options).wait()
        group.broadcast(several(lay_out), options).wait()
        group.allgather([several(lay_out) + several() for _ in range(3)], several()).wait()
        for wrong in [], [torch.ones(1), torch.ones(2)], [torch.ones(1), torch.ones(1).double()]:
            with pytest.raises((ValueError, RuntimeError)):
                group.allreduce(wrong)
        for call in group.allgather, group.gather:
            with pytest.raises((ValueError, RuntimeError)):
                call([[torch.ones(1)] * 2] * 2, [torch.ones(1)] * 2)
        return spelled(made)

    assert ranks(results, 2) == ranks(results, 2, backend="gloo")


def call_every_operator(rank, group):
    def new(seed=0, length=2):
        made.append(values(rank + seed, length))
        return made[-1]

    def two():
        return [new(1), new(2)]

    def wait(result):
        (result[-1] if isinstance(result, tuple) else result).wait()

    ops, made, boxed, add = torch.ops.c10d, [], group.boxed(), torch.classes.c10d.ReduceOp()
    (returned,), work = ops.allreduce_([new()], boxed, add, None)
    assert dist.Work.unbox(work).get_future().wait()[0] is returned is made[-1]
    wait(ops.allreduce_coalesced_(two(), boxed, add))
    wait(ops.broadcast_(two(), boxed, 1, 1, False, 60_000))
    wait(ops.reduce_([new() if rank else values(0, 2)], boxed, add, 1, 0))
    wait(ops.allgather_([two()], [new()], boxed))
    wait(ops._allgather_base_(new(length=4), new(), boxed))
    wait(ops.allgather_coalesced_([two(), two()], two(), boxed))
    wait(ops.allgather_into_tensor_coalesced_([new(length=4)], [new()], boxed))
    wait(ops.gather_([two()] if rank else [], [new()], boxed, 1))
    wait(ops.scatter_([new()], [two()] if rank else [], boxed, 1))
    wait(ops.reduce_scatter_([new()], [[values(rank, 2), values(7, 2)]], boxed, add))
    wait(ops._reduce_scatter_base_(new(), new(length=4), boxed, add))
    wait(ops.reduce_scatter_tensor_coalesced_([new()], [new(length=4)], boxed, add))
    wait(ops.alltoall_(two(), two(), boxed))
    wait(ops.alltoall_base_(new(), new(3), boxed, [], []))
    wait(ops.barrier(torch.ones(1), boxed, []))
    ops.monitored_barrier_(torch.ones(1), boxed, [], 60_000, True)
    wait(ops.send([new()], boxed, 0, 4) if rank else ops.recv_([new()], boxed, 1, 4))
    wait(ops.recv_any_source_([new()], boxed, 5) if rank else ops.send([new(8)], boxed, 1, 5))
    return spelled(made)


def test_operators_of_c10d_serve_towline_and_gloo_side_by_side(ranks):
    def body(rank):
        ours = call_every_operator(rank, dist.group.WORLD)
        assert ours == call_every_operator(rank, dist.new_group(backend="gloo"))
        add, boxed = torch.classes.c10d.ReduceOp(), dist.group.WORLD.boxed()
        _, work = torch.ops.c10d.allreduce_([torch.ones(1 + rank)], boxed, add, None)
        with pytest.raises(RuntimeError, match="Mismatch"):
            work.wait()

    ranks(body, 2)


def test_unboxed_work_of_an_operator_tells_whether_and_how_it_has_ended(ranks):
    def body(rank):
        add, total = torch.classes.c10d.ReduceOp(), torch.ones(1)
        for group in dist.group.WORLD, dist.new_group(backend="gloo"):

            def start(group=group):
                box = torch.ops.c10d.allreduce_([total], group.boxed(), add, None)[1]
                box = dist.Work.unbox(box).boxed()
                gc.collect()  # Only the box holds the work now.
                assert rank == 1 or not dist.Work.unbox(box).is_completed()
                return dist.Work.unbox(box)

            work = behind_a_late_rank(rank, start)
            eventually(work.is_completed, PROMPTLY)
        assert total.item() == 4
        boxed = dist.group.WORLD.boxed()
        work = dist.Work.unbox(
            torch.ops.c10d.allreduce_([torch.ones(1 + rank)], boxed, add, None)[1]
        )
        eventually(work.is_completed, PROMPTLY)
        assert not work.is_success()

    ranks(body, 2)


def test_dispatch_modes_see_the_collectives_that_they_see_on_gloo(ranks):
    def results(rank):
        from torch.fx.experimental.proxy_tensor import make_fx

        def step(tensor):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
            dist.group.WORLD.broadcast(tensor, 1).wait()
            dist.all_gather(both := [tensor + 1, tensor + 2], tensor)
            dist.barrier()
            dist.send(tensor, 0) if rank else dist.recv(both[0])
            dist.recv(both[1], 0) if rank else dist.send(tensor, 1)
            return both

        graph = make_fx(step)(traced := values(rank, 3))
        if dist.get_backend() == "towline":  # Gloo's graph does not wait for its collectives.
            summing = make_fx(lambda tensor: dist.all_reduce(tensor))(torch.ones(1))
            summing(total := torch.tensor([rank + 1.0]))
            assert total.item() == 3
        calls = [str(node.target) for node in graph.graph.nodes if "c10d" in str(node.target)]
        return spelled(traced), calls

    ours = ranks(results, 2)
    assert [len(calls) for _, calls in ours] == [6, 6]
    assert ours == ranks(results, 2, backend="gloo")


def test_groups_split_and_merge(ranks, tmp_path):
    def results(rank):
        whole, total = dist.group.WORLD, torch.tensor([rank + 1])
        for wrong in [], [0, 0], [SIZE]:
            with pytest.raises(ValueError, match="give distinct ranks"):
                whole.split_group(wrong)
        assert whole.split_group([(rank + 1) % SIZE]) is None
        part = whole.split_group([2, 0] if rank != 1 else [1], group_name=f"part{rank % 2}")
        part.allreduce(total).wait()
        merged = part.merge_remote_group(dist.FileStore(str(tmp_path / "store")), SIZE)
        merged.allreduce(everyone := torch.tensor([merged.rank()])).wait()
        return part.rank(), part.size(), part.group_name, total.item(), everyone.item()

    assert ranks(results) == [(0, 2, "part0", 4, 3), (0, 1, "part1", 2, 3), (1, 2, "part0", 4, 3)]


def test_collective_between_forward_and_backward_does_not_upset_autograd(ranks):
    def body(rank):
        conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        loss = conv(torch.ones(1, 2, 3, 3, requires_grad=True)).sum()
        dist.all_reduce(conv.weight.detach())
        loss.backward()

    ranks(body, 2)


def test_rank_sends_to_itself(ranks):
    def body(rank):
        sends = [dist.isend(strided(values(seed, 3)), 0, tag=1) for seed in range(2)]
        with pytest.raises(RuntimeError, match=r"Timed out.*start both"):
            dist.irecv(torch.ones(3), 0, tag=2).wait(timedelta(milliseconds=1))
        for seed, lay_out in enumerate([dense, strided]):
            dist.irecv(out := lay_out(torch.zeros(4)), 0, tag=1).wait()
            assert out.tolist() == [*values(seed, 3).tolist(), 0]
        batch = [dist.P2POp(dist.irecv, out := torch.tensor(0), 0, tag=2)]
        batch += [dist.P2POp(dist.isend, torch.tensor(7), 0, tag=2)]
        assert all(work.wait() for work in sends + dist.batch_isend_irecv(batch))
        assert out.item() == 7
        for work in dist.isend(torch.ones(2), 0), dist.irecv(torch.ones(1), 0):
            with pytest.raises(RuntimeError, match="pass a larger one"):
                work.wait()

    ranks(body, 1)


def test_monitored_barrier_names_all_missing_ranks(ranks, link):
    def body(rank):
        dist.monitored_barrier()
        if rank:
            dist.recv(torch.ones(1), 0)
        with pytest.raises(RuntimeError, match="Timed out: Ranks 1, 2 failed to pass monitoredBar"):
            dist.monitored_barrier(timeout=BRIEF, wait_all_ranks=True)
        for other in range(1, SIZE) if rank == 0 else []:
            dist.send(torch.ones(1), other)
        dist.monitored_barrier(dist.group.WORLD, TIMEOUT)
        dist.monitored_barrier(dist.new_group(backend="gloo"))

    ranks(body)


def frozen(rank):
    """Stops rank 1, and returns its process id to rank 0."""
    dist.broadcast(pid := torch.tensor([os.getpid()]), 1)
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["past the barrier"])  # Until then, rank 0 may need this rank's threads.
        signal.raise_signal(signal.SIGSTOP)
    else:
        store.set("past the barrier", "")
        await_stop(pid.item())
    return pid.item()


def test_rank_may_pause_for_less_than_its_groups_timeout(ranks, tmp_path):
    """A pause beyond a node's default would take too long, so the nodes' settings are checked."""

    def body(rank):
        def recorded(**options):
            tolerated.append(options["peer_timeout"])
            return node(**options)

        tolerated, node, towline.Node = [], towline.Node, recorded
        dist.init_process_group(
            "towline", f"file://{tmp_path}/store", timedelta(minutes=1), 2, rank
        )
        for minutes in (1, 60, 5):
            group = dist.new_group(timeout=timedelta(minutes=minutes))
        pid = frozen(rank)
        if rank == 0:
            threading.Timer(0.2, os.kill, [pid, signal.SIGCONT]).start()
        dist.barrier(group)
        return tolerated

    assert ranks(body, 2, backend=None) == [[70, 3610]] * 2


@pytest.mark.parametrize("destroys", [True, False], ids=["destroy", "exit"])
def test_leaving_after_a_timeout_does_not_wait_for_the_frozen_rank(ranks, link, destroys):
    def body(rank):
        from towline._torch import lifetime

        lifetime.GRACE = 0.2
        pid = frozen(rank)
        dist.group.WORLD.set_timeout(BRIEF)
        with pytest.raises(RuntimeError, match=r"Timed out.*rank 1") as failure:
            dist.all_reduce(torch.ones(1))
        with within(PROMPTLY):
            dist.destroy_process_group() if destroys else lifetime._leave_all()
        os.kill(pid, signal.SIGKILL)
        return str(failure.value)

    text, _ = ranks(body, 2, statuses=[0, -signal.SIGKILL])
    assert "destroy_process_group()" in text
    assert "shrink" not in text


def test_giving_up_on_a_frozen_rank_reports_that_a_send_may_be_lost(ranks):
    def body(rank):
        from towline._torch import lifetime

        lifetime.GRACE = 0.2
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)  # This connects the two.
        pid = frozen(rank)
        dist.send(torch.ones(1), 1)
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.irecv(torch.ones(1), 1).wait(BRIEF)
        with within(PROMPTLY), pytest.raises(RuntimeError, match="may lack the last messages"):
            dist.destroy_process_group()
        os.kill(pid, signal.SIGKILL)

    ranks(body, 2, statuses=[0, -signal.SIGKILL])


def test_backend_string_that_mixes_towline_with_another_is_refused(ranks):
    def body(rank):
        for backend in "cpu:gloo,cuda:towline", "cpu:towline,cuda:gloo":
            with pytest.raises(ValueError, match="make a second group"):
                dist.new_group(backend=backend)
        dist.barrier(dist.new_group(backend="cpu:towline,cuda:towline"))

    ranks(body, 2)


def test_no_rank_is_refused_while_another_still_makes_the_other_backend(ranks):
    def body(rank):
        store = dist.group.WORLD.get_group_store()

        def linger(_):
            with pytest.raises(RuntimeError, match="timeout"):
                store.wait(["refused"], BRIEF)
            store.set("lingered", "")

        if rank == 0:  # It is torch's last call on the new Gloo group.
            dist.ProcessGroupGloo._set_sequence_number_for_group = linger
        with pytest.raises(ValueError, match="make a second group"):
            dist.new_group(backend="cpu:gloo,cuda:towline")
        store.set("refused", "")
        dist.barrier()
        return store.check(["lingered"])

    assert ranks(body, 2) == [True, True]


def test_dlslimes_backend_pairs_sends_with_receives_in_order(ranks, tmp_path):
    def body(rank):
        from towline.compat.dlslime import _slime_torch  # noqa: F401

        meeting = {"init_method": f"file://{tmp_path}/store", "rank": rank, "world_size": 2}
        dist.init_process_group("cpu:dlslime", **meeting)
        got = [torch.zeros(3) for _ in range(2)]
        ops = [dist.P2POp(dist.isend, values(rank + n, 3), 1 - rank, tag=n) for n in range(2)]
        ops += [dist.P2POp(dist.irecv, got[n], 1 - rank, tag=1 - n) for n in range(2)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert_equal(got, [values(1 - rank + n, 3) for n in range(2)])
        with pytest.raises(ValueError, match="cannot share"):
            dist.new_group(backend="cpu:dlslime,cuda:gloo")

    ranks(body, 2, backend=None)


def test_dtensor_is_refused_with_advice_to_pass_its_shard(ranks):
    def body(rank):
        from torch.distributed.tensor import distribute_tensor, init_device_mesh

        weight = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))
        with towline.Node(interfaces="lo") as node, pytest.raises(ValueError, match="to_local"):
            node.expose("weight", weight)

    ranks(body, 1)


def test_profiler_has_an_event_for_each_call_and_for_waits(ranks):
    def profile(rank):
        tensor = torch.ones(8)
        dist.barrier()
        with torch.profiler.profile() as events:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            dist.all_gather([torch.empty(8), torch.empty(8)], tensor)
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.barrier()
        return {e.key: e.count for e in events.key_averages() if e.key.startswith("towline:")}

    for counts, transfer in zip(ranks(profile, 2), ["towline:send", "towline:recv"], strict=True):
        assert counts.pop("towline:wait") >= 2
        assert counts == {"towline:all_reduce": 2, "towline:all_gather": 1, transfer: 1}
