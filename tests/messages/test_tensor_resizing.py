"""A torch tensor that an op or a region holds keeps its memory."""

import gc
import weakref

import pytest

import towline
from harness import LARGE, eventually, only, outcome, pattern, same

REFUSED = {"expected_exception": RuntimeError, "match": "not resizable"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def resizable(tensor):
    return tensor.untyped_storage().resizable()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "resize",
    [
        lambda tensor: tensor.resize_(2 * LARGE),
        lambda tensor: tensor[4:].resize_(2 * LARGE),
        lambda tensor: tensor.set_(tensor.untyped_storage(), 0, [2 * LARGE]),
        lambda tensor: __import__("torch").cat([tensor.clone()] * 2, out=tensor),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
    ids=["resize_", "view", "set_", "out", "storage"],
)
def test_resizing_is_refused_during_a_receive_and_works_after_it(torch, pair, resize):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    receive = pair[0].recv(tensor)
    with pytest.raises(**REFUSED):
        resize(tensor)
    pair[1].send(pattern(LARGE))
    receive.wait()
    assert same(tensor.clone().numpy(), pattern(LARGE))
    resize(tensor)
    assert tensor.untyped_storage().nbytes() != LARGE


def test_send_keeps_the_memory_of_a_tensor_that_is_given_other_memory(torch, pair):
    for move in (lambda t: t.set_(torch.zeros_like(t)), torch.Tensor.share_memory_):
        tensor = torch.from_numpy(pattern(LARGE)).clone()
        send = pair[0].send(tensor)
        address = move(tensor).zero_().data_ptr()
        others = [torch.zeros(LARGE, dtype=torch.uint8) for _ in range(4)]
        assert same(pair[1].recv(others[0]).wait().data.numpy(), pattern(LARGE))
        send.wait()
        assert tensor.data_ptr() == address


def test_storage_is_held_until_the_last_of_its_ops_and_regions_ends(torch, node):
    tensor = torch.arange(8)
    first, second = node.recv(tensor[:2]), node.recv([bytearray(1), tensor[2:4]])
    region = node.expose("rest", tensor[4:])
    for end in (lambda: first.cancel() and outcome(first), lambda: region.close().wait()):
        end()
        with pytest.raises(**REFUSED):
            tensor.untyped_storage().resize_(0)
    second.cancel()
    assert outcome(second) is towline.Cancelled
    assert tensor.resize_(1000)[:8].tolist() == list(range(8))


def test_dropped_op_lets_go_of_the_storage_when_it_ends(torch, pair):
    tensor = torch.zeros(4, dtype=torch.uint8)
    pair[0].recv(tensor)
    assert not resizable(tensor)
    pair[1].send(b"\1\2\3\4")
    eventually(lambda: resizable(tensor))
    assert tensor.tolist() == [1, 2, 3, 4]


@only("shm")
def test_holding_leaves_a_tensor_as_it_was(torch, pair):
    fixed, shared = torch.frombuffer(bytearray(8), dtype=torch.uint8), torch.ones(2).share_memory_()
    parameter = torch.nn.Parameter(torch.ones(2))
    square = (parameter * parameter).sum()
    receive = pair[0].recv([fixed, shared, parameter])
    assert shared.is_shared()
    receive.cancel()
    outcome(receive)
    assert (resizable(fixed), shared.is_shared(), resizable(parameter)) == (False, True, True)
    square.backward()
    storage = weakref.ref(parameter.untyped_storage())
    del parameter, square, receive
    gc.collect()
    assert storage() is None


@only("shm")
def test_tensor_that_is_larger_than_its_storage_is_refused(torch, pair):
    tensor = torch.ones(LARGE)
    tensor.untyped_storage().resize_(8)
    for start in (pair[0].send, pair[0].recv):
        with pytest.raises(ValueError, match="no memory for all of it"):
            start(tensor)
