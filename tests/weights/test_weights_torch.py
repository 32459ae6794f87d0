"""torch's tensors, types and DTensors. One child imports torch, and runs each check."""

import itertools

import pytest

import towline
from harness import Child, require_modules
from towline import weights

pytestmark = pytest.mark.timeout(360)  # Importing torch is slow on a busy machine.


def serve_checks(parent):
    import torch

    torch.set_num_threads(1)
    for number in itertools.count():
        check = parent.hear()
        with towline.Node(transports="tcp") as node, towline.Node(transports="tcp") as other:
            store = towline.open_store("memory://")
            check(torch, node.join(store), weights.Subscriber(other.join(store), "m"))
        parent.tell(number)


@pytest.fixture(scope="module")
def children():
    require_modules("torch")
    started = []
    yield started
    for child in started:
        child.finish()


def in_child(check):
    def test(children):
        if not children or children[-1].status(0) is not None:
            children.append(Child(serve_checks))
        children[-1].tell(check)
        children[-1].hear()

    return test


def same_bits_or_both_nan(torch, a, b):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return ((a.view(integer) == b.view(integer)) | (a.float().isnan() & b.float().isnan())).all()


@in_child
def test_every_cast_gives_what_torch_gives(torch, trainer, subscriber):
    """The sources are all values of the short types, and float32's near each rounding boundary."""
    short = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]
    state = {
        str(dtype): torch.arange(256**dtype.itemsize)
        .to(torch.int8 if dtype.itemsize == 1 else torch.int16)
        .view(dtype)
        for dtype in short
    }
    upper = torch.arange(1 << 16)[:, None] << 16
    lower = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    state["float32"] = (upper | lower).to(torch.int32).view(torch.float32)
    state["float64"] = state["float32"].double()
    weights.Publisher(trainer, "m").publish(state, version=1).wait()
    for dtype in *short, torch.float32, torch.float64:
        mine = {name: torch.empty_like(tensor, dtype=dtype) for name, tensor in state.items()}
        subscriber.pull(mine).wait()
        for name, tensor in state.items():
            assert same_bits_or_both_nan(torch, mine[name], tensor.to(dtype)), (name, dtype)


@in_child
def test_module_with_tied_weights_buffers_and_other_layouts_arrives(torch, trainer, subscriber):
    def make(seed):
        torch.manual_seed(seed)
        parts = [torch.nn.Embedding(50, 8), torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm1d(8)]
        module = torch.nn.ModuleList([*parts, torch.nn.Linear(8, 50)])
        module[3].weight = module[0].weight
        module[2](torch.randn(4, 8))
        module.register_buffer("mask", torch.rand(5) < 0.5)
        module.register_buffer("none", torch.empty(0, 3))
        return module

    trained, mine = make(1).to(memory_format=torch.channels_last), make(2).bfloat16()
    state = trained.state_dict(keep_vars=True)
    phases = torch.randn(4, dtype=torch.complex64)
    weights.Publisher(trainer, "m").publish(state | {"conj": phases.conj()}, version=1).wait()
    subscriber.pull(mine.state_dict() | {"conj": (got := torch.empty_like(phases))}).wait()
    assert torch.equal(got, phases.conj())
    for name, tensor in mine.state_dict().items():
        assert torch.equal(tensor, state[name].to(tensor.dtype)), name
    assert subscriber.manifest().wait()["2.num_batches_tracked"] == ((), "int64")


@in_child
def test_tensor_is_held_only_while_it_is_copied_or_served(torch, trainer, subscriber):
    trained, mine = torch.ones(1000), torch.zeros(1000)
    pull = subscriber.pull({"w": mine})
    with pytest.raises(RuntimeError, match="not resizable"):
        mine.untyped_storage().resize_(0)
    publisher = weights.Publisher(trainer, "m")
    publisher.publish({"w": trained}, version=1).wait()
    trained.untyped_storage().resize_(0)
    pull.wait()
    subscriber.close().wait()
    assert mine.sum() == 1000
    mine.untyped_storage().resize_(0)
    for tensor, error, text in [
        (trained, ValueError, "no memory"),
        (torch.empty(3, device="meta"), ValueError, "meta device"),
        (torch.eye(3).to_sparse(), TypeError, "sparse"),
    ]:
        with pytest.raises(error, match=f"cannot use 'bad': .*{text}"):
            publisher.publish({"good": (good := torch.ones(3)), "bad": tensor}, version=2)
        good.untyped_storage().resize_(0)


@in_child
def test_dtensors_of_any_placements_are_published_and_filled(torch, trainer, subscriber):
    """This process is each of six ranks in turn, on torch's backend that sends nothing."""
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, distribute_tensor
    from torch.distributed.tensor import Replicate as R
    from torch.distributed.tensor import Shard as S
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    strided = _StridedShard(0, split_factor=3)
    layouts = [[R(), R()], [S(0), R()], [S(1), S(0)], [S(0), S(0)], [R(), S(1)], [strided, S(0)]]
    wholes = {f"{n} {rows}": torch.randn(rows, 7) for n in range(6) for rows in (1, 5, 12, 17)}

    def on_each_rank(shift):
        for rank in range(6):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=6)
            mesh = DeviceMesh("cpu", torch.arange(6).view(2, 3))
            yield (
                rank,
                mesh,
                {
                    name: distribute_tensor(
                        whole.clone(), mesh, layouts[(int(name[0]) + shift) % 6], src_data_rank=None
                    )
                    for name, whole in wholes.items()
                },
            )
            dist.destroy_process_group()

    for rank, mesh, state in on_each_rank(0):
        publisher = weights.Publisher(trainer, "m", rank=rank, size=6)
        publisher.publish(state, version=1).wait()
        for placements, text in ([Partial(), R()], "final values"), ([strided, R()], "one box"):
            bad = DTensor.from_local(torch.ones(6), mesh, placements, shape=(12,), stride=(1,))
            with pytest.raises(ValueError, match=text):
                publisher.publish({"bad": bad}, version=2)
    subscriber.pull(mine := {name: torch.empty_like(each) for name, each in wholes.items()}).wait()
    assert all(torch.equal(mine[name], whole) for name, whole in wholes.items())
    for _, _, state in on_each_rank(1):
        values = {name: dtensor.to_local().clone() for name, dtensor in state.items()}
        for dtensor in state.values():
            dtensor.to_local().zero_()
        subscriber.pull(state).wait()
        for name, dtensor in state.items():
            assert torch.equal(dtensor.to_local(), values[name]), name
