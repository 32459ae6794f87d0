"""send_object() and recv_object(), and whom they trust."""

import asyncio
import collections
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import towline
from harness import LARGE, MiB, eventually, only, outcome, pattern, same

TOKEN = "a token for the tests of objects"


@pytest.fixture
def pair(link, new_node):
    a, b = new_node(token=TOKEN), new_node(token=TOKEN)
    to_a = b.connect(a.listen().address).wait()
    return to_a, a.accept().wait()


def carried(pair, obj):
    sent = pair[0].send_object(obj)
    return towline.gather([sent, pair[1].recv_object()]).wait()[1]


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def read_only(array):
    array.flags.writeable = False
    return array


def test_nested_arrays_arrive_equal_and_writable(pair):
    arrays = [
        array
        for side in (3, 300)
        for grid in [np.arange(side * side).reshape(side, side)]
        for array in (
            grid,
            grid.T,
            grid[::2, 1:],
            read_only(grid.astype(np.float16 if side < 10 else ">f8")),
            grid.astype("datetime64[s]"),
            grid.astype("U7"),
            grid.astype([("x", "i1"), ("y", "f8")]),
            np.broadcast_to(grid[0], grid.shape),
        )
    ]
    arrays += [np.array(7), np.empty((0, 3)), np.array([{}, None]), np.ma.masked_less([1, 2], 2)]
    got = carried(pair, {"deep": [collections.deque(arrays)], "text": "x" * 70_000})
    assert got["text"] == "x" * 70_000
    for theirs, ours in zip(got["deep"][0], arrays, strict=True):
        assert (type(theirs), theirs.dtype, theirs.shape) == (type(ours), ours.dtype, ours.shape)
        assert theirs.tolist() == ours.tolist()
        assert theirs.flags.writeable
        assert theirs.flags.aligned
        assert not np.shares_memory(theirs, ours)
    assert got["deep"][0][9].flags.f_contiguous


@only("shm")
def test_large_arrays_are_copied_by_neither_side(pair):
    arrays = [pattern(8 * MiB), read_only(pattern(8 * MiB, 1)), np.ones((1024, 1024)).T]
    carried(pair, arrays[:1])
    tracemalloc.start()
    try:
        got = carried(pair, {"arrays": arrays})["arrays"]
        assert tracemalloc.get_traced_memory()[1] < 1 * MiB
    finally:
        tracemalloc.stop()
    assert all(np.array_equal(theirs, ours) for theirs, ours in zip(got, arrays, strict=True))
    assert all(array.ctypes.data % 64 == 0 for array in got)


@only("shm")
def test_tensors_keep_their_kind_and_leave_uncopied(pair):
    torch = pytest.importorskip("torch")
    tensors = [
        tensor
        for side in (4, 256)
        for grid in [torch.randn(side, side)]
        for tensor in (
            grid,
            grid.T,
            grid[1:, ::2],
            grid.bfloat16(),
            grid > 0,
            grid.to(torch.complex64).conj(),
            grid.clone().requires_grad_() * 2,
            torch.nn.Parameter(grid.clone()),
            grid[0].expand(side, side),
            grid.reshape(1, 4, -1, 2).contiguous(memory_format=torch.channels_last),
        )
    ]
    tensors += [torch.tensor(3), torch.empty(0, 2), torch.arange(9)[::4][1:2]]
    got = carried(pair, tensors)
    for theirs, ours in zip(got, tensors, strict=True):
        assert (type(theirs), theirs.dtype) == (type(ours), ours.dtype)
        assert theirs.requires_grad == ours.requires_grad
        assert torch.equal(theirs, ours)
    for theirs in got:
        theirs.detach().zero_()
    assert torch.equal(carried(pair, torch.eye(3).to_sparse()).to_dense(), torch.eye(3))

    weight = torch.zeros(512, 512)
    sent = pair[0].send_object({"embedding": weight.detach(), "head": weight.detach()})
    weight.fill_(1)  # Nothing has received it, so only a copy would miss this.
    assert eventually(pair[1].probe).size < 1.1 * weight.nbytes
    tied = pair[1].recv_object().wait()
    sent.wait()
    assert torch.equal(tied["head"], weight)
    assert tied["head"].data_ptr() == tied["embedding"].data_ptr()


@only("shm")
def test_gpu_tensors_are_put_back_on_their_gpus(pair, monkeypatch):
    """Tensors on the host play the part: a list says which are on which GPU."""
    torch = pytest.importorskip("torch")
    large, small, elsewhere = torch.randn(64, 64), torch.ones(3).bfloat16(), torch.randn(64, 64)
    gpus = {large.data_ptr(): 1, small.data_ptr(): 1, elsewhere.data_ptr(): 7}
    uploads = []
    monkeypatch.setattr("towline._tensors.gpu_of", lambda tensor: gpus.get(tensor.data_ptr()))
    with pytest.raises(towline.Unsupported, match="finds none in this process"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        pair[0].send_object(small).wait()
        pair[1].recv_object().wait()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    empty = torch.empty

    def allocate(size, *, dtype, device):
        if str(device) != "cpu":
            uploads.append(device)
        return empty(size, dtype=dtype)

    monkeypatch.setattr(torch, "empty", allocate)
    tensors = [large, large.T, small, elsewhere, torch.randn(64, 64)]
    got = carried(pair, tensors)
    assert all(map(torch.equal, got, tensors)) and got[2].dtype == torch.bfloat16
    assert uploads == ["cuda:1", "cuda:1", "cuda"] and got[0].data_ptr() == got[1].data_ptr()


def test_small_objects_keep_their_types_and_shared_parts(pair):
    shared, loop = [1.5, None], []
    loop.append(loop)
    plain = {"a": shared, (1, True): shared, "text": "\udc80 é", b"big": -(10**40)}
    odd = [bytearray(b"x"), np.float64(2), np.uint8([1]), collections.OrderedDict(a=1), loop]
    for obj in plain, *odd, *([each] for each in odd):
        assert repr(carried(pair, obj)) == repr(obj)
    got = carried(pair, plain)
    assert got["a"] is got[1, True]


def test_any_object_is_the_result_of_an_ordinary_op(pair):
    sender, receiver = pair
    objects = [(1, 2), (), None, KeyError("k"), StopIteration(5), bytearray(LARGE), bytes(LARGE)]

    async def by_hand(op):
        steps = op.__await__()
        await asyncio.wait([op])
        with pytest.raises(StopIteration) as stop:
            while True:
                next(steps)
        return stop.value.value

    async def main():
        for obj in objects:
            for wait in lambda op: op, by_hand:
                sent = sender.send_object(obj, tag=3)
                assert repr(await wait(receiver.recv_object(tag=3))) == repr(obj)
                await sent
        sender.send_object(lambda x: x + len(objects), tag=2)
        sender.send_object("first", tag=1)
        assert await receiver.recv_object(tag=1) == "first"
        assert (await receiver.recv_object())(1) == 8
        with pytest.raises(towline.Timeout):
            await receiver.recv_object(timeout=0.01)

    asyncio.run(main())


@only("shm")
def test_a_receive_that_is_cancelled_too_late_puts_its_object_back(pair):
    sender, receiver = pair
    late = receiver.recv_object()
    sender.send_object({"array": pattern(LARGE)}).wait()
    eventually(late.done)
    assert late.cancel(None)
    assert same(receiver.recv_object().wait()["array"], pattern(LARGE))


@only("shm")
def test_what_cannot_be_pickled_or_unpickled_fails_only_its_op(pair):
    sender, receiver = pair
    with pytest.raises(TypeError, match="pickle"):
        sender.send_object([np.ones(5000), (n for n in ())])

    async def main():
        for wrap in lambda op: op, asyncio.gather, lambda op: asyncio.gather(towline.gather([op])):
            sender.send_object(Unreadable())
            op = receiver.recv_object()
            with pytest.raises(ValueError, match="not a number"):
                await wrap(op)
            assert isinstance(op.exception(), ValueError)

    asyncio.run(main())
    for junk in b"", pickle.dumps(1), b"tow\2" + bytes(9), b"tow\1\xff" + bytes(20):
        sender.send(junk)
        with pytest.raises(towline.Mismatch, match="send_object"):
            receiver.recv_object().wait()
    assert carried(pair, "fine") == "fine"


@pytest.mark.parametrize("by_address", [False, True], ids=["listener", "address"])
@pytest.mark.parametrize(
    ("callers", "callees"), [(None, None), (TOKEN, None), (TOKEN, TOKEN)], ids=str
)
def test_only_a_token_or_the_same_user_earns_trust(
    link, new_node, tmp_path, monkeypatch, callers, callees, by_address
):
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)
    callee, caller = (new_node(token=token, allow_anyone=True) for token in (callees, callers))
    out = caller.connect(callee.address if by_address else callee.listen().address)
    ends = out.wait(), callee.accept().wait()
    trusted = callers == callees and (link == "shm" or callees is not None)
    for number, (sender, receiver) in enumerate([ends, ends[::-1]]):
        trap = tmp_path / str(number)
        sender.send_object(Trap(trap))
        assert receiver.trusted == trusted
        assert outcome(receiver.recv_object()) is (None if trusted else towline.AuthError)
        assert trap.exists() == trusted
        assert trusted or receiver.recv().wait().size


def as_another_user(parent, address):
    with towline.Node() as node:
        os.setuid(12345)
        peer = node.connect(address).wait()
        parent.tell((peer.transports[0][0], peer.trusted))
        parent.hear()


@only("shm")
def test_another_user_on_this_host_is_not_trusted(node, spawn):
    if os.geteuid():
        pytest.skip("needs the right to change users")
    child = spawn(as_another_user, node.address)
    assert child.hear() == ("shm", False)
    with pytest.raises(towline.AuthError, match="same token"):
        node.accept().wait().recv_object().wait()


def test_large_bytes_and_text_arrive_whole_among_small_objects(pair):
    data = pattern(5 * MiB).tobytes()
    obj = [data, list(range(50_000)), bytearray(data[1:]), "é" * MiB, data[7:], np.ones(9999)]
    got = carried(pair, obj)
    assert got[:-1] == obj[:-1] and got[-1].sum() == 9999
    assert [*map(type, got)] == [*map(type, obj)]


class Redefined:
    def answer(self):
        return "first"

    earlier = answer

    def answer(self):
        return "second"


def test_bound_method_arrives_as_itself_though_another_has_its_name(pair):
    methods = carried(pair, [Redefined().earlier, Redefined().answer])
    assert [method() for method in methods] == ["first", "second"]
