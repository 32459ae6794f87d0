"""A tensor that has travelled is like any other."""

import pytest

import towline

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on its newer types.

SIDES = 0, 4, 128  # Empty, in the pickle, and beside it.


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


@pytest.fixture
def carried(link, new_node):
    a, b = new_node(token="tensors"), new_node(token="tensors")
    out = b.connect(a.listen().address).wait()
    into = a.accept().wait()
    return lambda obj: towline.gather([out.send_object(obj), into.recv_object()]).wait()[1]


def test_tensors_of_every_type_arrive_whole_and_can_be_resized(carried):
    types = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    for dtype in (each for each in types if not str(each).startswith("torch.q")):
        for side in SIDES:
            raw = torch.randint(2, (side, side, dtype.itemsize), dtype=torch.uint8)
            grid = raw.view(dtype)
            for pick in lambda t: t, lambda t: t[1:, ::2], lambda t: t.transpose(0, 1):
                got = carried(pick(grid))
                assert (got.dtype, got.shape) == (dtype, pick(grid).shape)
                assert torch.equal(got.view(torch.uint8), pick(raw)), dtype
                got.untyped_storage().resize_(got.nbytes + 64)


@pytest.mark.parametrize("side", SIDES)
def test_views_with_a_meaning_arrive_with_their_values(carried, side):
    grid = torch.randn(side, side, dtype=torch.complex64)
    for tensor in grid.conj(), grid.conj().imag, grid[:1].expand(3, -1, -1), grid.sum():
        got = carried(tensor)
        assert torch.equal(got, tensor)
        assert torch.add(torch.ones(999, 99, dtype=got.dtype), 1, out=got.resize_(0)).all()


@pytest.mark.parametrize("side", SIDES)
def test_sparse_and_quantized_tensors_keep_their_form(carried, side):
    grid = torch.randn(side, side).relu()
    sparse = [grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_csc()]
    sparse += [grid.to_sparse().requires_grad_(), grid.to_sparse_bsr((2, 2))]
    for got, tensor in zip(carried(sparse), sparse, strict=True):
        assert (got.layout, got.requires_grad) == (tensor.layout, tensor.requires_grad)
        assert torch.equal(got.to_dense(), grid)
    scales, zeros = torch.rand(side) + 0.1, torch.zeros(side, dtype=torch.long)
    for tensor in (
        torch.quantize_per_tensor(grid, 0.1, 3, torch.quint8),
        torch.quantize_per_channel(grid, scales, zeros, 0, torch.qint8),
    ):
        got = carried(tensor)
        assert (got.dtype, got.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert torch.equal(got.int_repr(), tensor.int_repr())
        assert not side or torch.equal(got.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_subclasses_keep_their_class_and_attributes(carried, side, dtype):
    for make in lambda t: t.as_subclass(Tagged), Weight, torch.nn.Parameter:
        tensor = make(torch.randn(side, side).to(dtype))
        tensor.note = "kept"
        got = carried(tensor)
        assert (type(got), got.note, got.dtype) == (type(tensor), "kept", dtype)
        assert got.requires_grad == tensor.requires_grad
        assert got.float().tolist() == tensor.float().tolist()
        assert got.untyped_storage().resizable()


def test_a_module_trains_and_keeps_its_tied_weights(carried):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model[1].weight = model[0].weight
    got, batch = carried(model), torch.randn(2, 64)
    for each in model, got:
        each(batch).sum().backward()
    assert got[1].weight is got[0].weight
    assert torch.equal(got[0].weight.grad, model[0].weight.grad)
