"""What counts as a buffer, and how the rest is refused."""

import array
import ctypes
import mmap
import pickle
import weakref

import numpy as np
import pytest

import towline
from harness import LARGE, only, pattern, same, small_and_large

pytestmark = only("shm")  # A link sees only addresses and sizes.


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def move(pair):
    def move(source, into=None):
        """Gives the message."""
        return towline.gather([pair[0].send(source), pair[1].recv(into)]).wait()[1]

    return move


@pytest.fixture
def refused(pair):
    def refused(buffer, cure, *, sendable=False):
        for given in (buffer, [bytearray(1), buffer]):
            for start in [pair[1].recv] if sendable else [pair[1].recv, pair[0].send]:
                with pytest.raises(ValueError, match=cure):
                    start(given)
        pair[0].flush().wait()
        assert pair[1].probe() is None
        assert pair[1].stats()["posted_receives"] == 0

    return refused


WRITABLE = {
    "bytearray": bytearray,
    "memoryview": lambda size: memoryview(bytearray(size + 3))[3:],
    "array": lambda size: array.array("i", bytes(size)),
    "ctypes": lambda size: (ctypes.c_int16 * 2 * (size // 4))(),
    "mmap": lambda size: mmap.mmap(-1, size),
    "pickle": lambda size: pickle.PickleBuffer(bytearray(size)),
}


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
def test_buffer_protocol_serves_both_ends(move, make):
    data, into = bytes(pattern(64)), make(64)
    assert move(data, into).data is into
    assert bytes(move(into).data) == data


DTYPES = [
    *(code for code in np.typecodes["All"] if code not in "OSUVMm"),
    *("S5", "U3", "V7", ">i4", "datetime64[ns]", "timedelta64[s]"),
    [("Oh", "u1"), ("when", "datetime64[D]"), ("box", "f4", (2, 3))],
    np.dtype([("flag", "?"), ("inner", [("x", "f8")])], align=True),
]


def test_numpy_arrays_of_every_dtype_keep_their_bytes(move):
    # Twice each, and all twice: towline remembers the last few dtypes.
    for dtype in [np.dtype(dtype) for dtype in DTYPES for _ in range(2)] * 2:
        for shape in [(), (0,), (5,), (2, 1, 3), (3, 0)]:
            data = pattern(dtype.itemsize * int(np.prod(shape))).copy()
            source, into = np.ndarray(shape, dtype, data), np.zeros(shape, dtype)
            assert move(source, into).size == source.nbytes, (dtype, shape)
            assert bytes(move(into).data) == bytes(data), (dtype, shape)


def test_numpy_views_subclasses_and_scalars_give_their_own_bytes(move, tmp_path):
    grid = np.arange(24, dtype=np.int32).reshape(4, 6)
    on_disk = np.memmap(tmp_path / "array", np.int32, "w+", shape=(4, 6))
    move(grid, on_disk)
    assert (on_disk == grid).all()
    for source in (
        *(grid[1:3], grid[2, 1:4], grid[1:2].T, grid.view(np.uint8).ravel()[1:9].view(np.int64)),
        *(on_disk, grid.view(np.recarray), np.broadcast_to(grid, grid.shape)),
        *(np.float32(1.5), np.datetime64("2001-02-03")),
    ):
        assert bytes(move(source).data) == source.tobytes()


def test_arrays_that_are_not_in_c_order_name_the_cure(move, refused):
    grid = np.zeros((4, 6))
    move(grid)
    for buffer in (grid[:, 1:], grid[::-1], grid.T, np.asfortranarray(grid)):
        refused(buffer, r"not C-contiguous.*ascontiguousarray")
        refused(OnlyDLPack(buffer), r"not C-contiguous.*ascontiguousarray")
    refused(memoryview(bytearray(8))[::2], "not C-contiguous")


def test_arrays_of_python_objects_name_the_cure(refused):
    for buffer in (
        np.array([None]),
        np.zeros(1, [("x", "i4"), ("inner", [("thing", "O")])]),
        np.array(["text"], "T"),
        memoryview(np.array([None])),
        (ctypes.py_object * 1)(),
    ):
        refused(buffer, r"Python objects.*astype")


def test_read_only_destinations_name_the_cure(move, refused):
    frozen = np.zeros(4)
    move(frozen)
    frozen.flags.writeable = False
    for buffer in (b"text", memoryview(bytearray(4)).toreadonly(), frozen, OnlyDLPack(frozen)):
        refused(buffer, r"read-only.*writable", sendable=True)
        assert move(buffer).size in (4, 32)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_serves_both_ends_and_hands_its_tensors_back(move, wrap):
    source, into = np.arange(24.0).reshape(4, 6).copy(), np.zeros((4, 6))
    assert move(wrap(source[1:3]), wrap(into[2:])).size == 96
    assert (into[2:] == source[1:3]).all()
    assert not into[:2].any()
    assert move(wrap(source[:0])).size == 0
    watches = weakref.ref(source), weakref.ref(into)
    del source, into
    assert [watch() for watch in watches] == [None, None]


def test_dlpack_that_does_not_deliver_is_refused(refused):
    class Wrong:
        def __dlpack__(self, **options):
            return "no capsule"

    refused(Wrong(), "no tensor")
    refused(OnlyDLPack(np.zeros(2, "datetime64[s]")), "does not share its memory")


@small_and_large
def test_list_may_mix_every_kind_of_buffer(move, size):
    data = pattern(size + 24)
    source = [bytes(data[:5]), b"", data[5:size], OnlyDLPack(data[size:])]
    into = (bytearray(size), np.zeros((0, 3)), np.zeros(1, "M8[s]"), OldDLPack(np.zeros(2)))
    assert move(source, into).data is into
    assert same(move(into).data, data)


def test_empty_list_is_an_empty_buffer(move):
    assert move([], []).size == 0
    with pytest.raises(towline.Truncated):
        move(b"x", [])


def test_refused_list_keeps_none_of_its_pieces(pair):
    piece = bytearray(4)
    with pytest.raises(ValueError, match="read-only"):
        pair[0].recv([piece, b"text"])
    piece.clear()  # A bytearray that is lent out refuses.


@small_and_large
def test_raw_memory_serves_both_ends(move, size):
    source, into = pattern(size), np.zeros(size + 2, np.uint8)
    move(towline.buffer(source.ctypes.data, size), towline.buffer(into.ctypes.data + 1, size))
    assert same(into[1:-1], source)
    assert into[0] == into[-1] == 0


def test_raw_memory_is_not_touched_by_wrapping_it(move):
    with mmap.mmap(-1, 4096) as memory:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert len(towline.buffer(address, 4096, stream=None)) == 4096
    assert move(towline.buffer(0, 0)).size == 0


def test_tensors_of_every_dtype_keep_their_bytes(torch, move):
    names = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64"
    for name in [*names.split(), "float8_e4m3fn", "float8_e5m2", "bits8"]:
        dtype = getattr(torch, name)
        data = pattern(6 * dtype.itemsize)
        source = torch.from_numpy(data.copy()).view(dtype).reshape(2, 3)
        memory = torch.zeros(data.size, dtype=torch.uint8)
        assert move(source, memory.view(dtype)).size == data.size, name
        assert same(memory.numpy(), data), name


def test_tensors_that_require_grad_serve_both_ends(torch, move):
    source = torch.arange(LARGE, dtype=torch.bfloat16, requires_grad=True) * 2
    into = torch.nn.Parameter(torch.zeros(LARGE, dtype=torch.bfloat16))
    assert move(source, into).data is into
    assert torch.equal(into, source)
    assert into.requires_grad


def test_tensor_views_give_their_own_bytes(torch, move):
    grid = torch.arange(24).reshape(4, 6)
    with torch.inference_mode():
        inferred = grid + 1
    for source in (grid[1:3], grid[2, 3], grid[1:2].T, grid[:0], inferred):
        assert bytes(move(source).data) == source.numpy().tobytes()
    assert bytes(move([grid[3], b"!", grid[0]]).data) == b"!".join(grid.numpy()[[3, 0]])


def test_dropped_tensor_lasts_until_it_is_sent(torch, pair):
    pair[0].send(torch.from_numpy(pattern(LARGE)).clone())
    others = [torch.zeros(LARGE, dtype=torch.uint8) for _ in range(4)]
    assert same(pair[1].recv(others[0]).wait().data.numpy(), pattern(LARGE))


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_tensors_whose_memory_is_not_their_values_name_the_cure(torch, refused):
    grid, number = torch.ones(4, 6), torch.ones(1, dtype=torch.complex64)
    for tensor in (grid.T, grid[:, ::2], grid[0].expand(2, 6)):
        refused(tensor, r"contiguous\(\)")
    refused(number.conj(), r"resolve_conj\(\)")
    refused(number.conj().imag, r"resolve_neg\(\)")
    refused(grid.to_sparse(), "dense")
    refused(torch.ones(4, device="meta"), "host memory")
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    refused(freed, "no memory")
    masked = torch.masked.masked_tensor(torch.ones(4), torch.ones(4) > 0)
    for hollow in (masked, torch._efficientzerotensor(4)[1:]):
        refused(hollow, "no memory of its own")


def test_regions_refuse_lazily_conjugated_and_negated_views(torch, node, new_node):
    number = torch.tensor([1 + 2j])
    node.expose("number", number, writable=True)
    region = new_node().connect(node.address).wait().region("number").wait()
    for view in (number.conj(), number.conj().imag, [bytearray(1), number.conj().imag]):
        for use in (lambda view: node.expose("view", view), region.read, region.write):
            with pytest.raises(ValueError, match=r"resolve_(conj|neg)\(\)"):
                use(view)
