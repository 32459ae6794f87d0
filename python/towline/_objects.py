"""Objects as bytes: a pickle, with the memory of arrays and tensors beside it.

    "tow", the version (1 byte), the number of blocks (4 bytes)
    if there are blocks: the size of the pickle, and of each block (8 bytes each)
    the pickle
    each block of host memory, at the next multiple of 64
    each block of GPU memory, with no gaps: first those whose sizes are multiples of 64

The size of a block of GPU memory has its highest bit set; towline._gpu_arrays tells how those move.
Numbers are little-endian. Arrays arrive as views of the blocks, so neither side copies them.
Programs go through _core._encode() and _core._decode(), which take a shortcut for small objects of
plain types: the number of blocks is then 2**32 - 1, and marshal's format 4 follows.
"""

import pickle
import struct
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from towline import _core, _gpu_arrays, _tensors
from towline._definitions import DefinitionPickler
from towline._gpu_arrays import Block, Part, Tail

_MAGIC = b"tow\1"
_NO_BLOCKS = _MAGIC + bytes(4)
_HEADER = len(_NO_BLOCKS)
_ALIGNMENT = 64
_ON_GPU = 1 << 63
_SMALLEST_BLOCK = 4096  # Less than this is quicker to copy into the pickle.
_SMALL_PICKLE = 2048  # A pickler that has made a larger one is slow to clear.
_LARGE_PICKLE = 4 << 20  # It may hold `bytes` that span huge pages.

_dump = pickle.Pickler.dump

# Blocks that are copies already, by id. Nothing changes them, so unshare() skips them.
_constant: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# Memory that unshare() has used, and that no op holds any more. Below the size at which NumPy asks
# for huge pages, the faults on fresh memory would cost ten times as much as the copy.
_spare: deque[Any] = deque(maxlen=8)
_SPARE_SIZES = range(64 << 10, 4 << 20)


class Snapshot:
    """A copy of `obj` as it is now. Passed to an actor, or returned by one, it arrives as `obj`.

    The arrays in a call's arguments must stay unchanged until the call ends; those in a snapshot
    need not.
    """

    def __init__(self, obj: object) -> None:
        pickler = _pickle(_Pickler(), obj)
        self._body = b"".join(pickler.chunks)
        self._blocks = [_copy(block) for block, _ in pickler.blocks]
        _constant.update({id(block): block for block in self._blocks})


class _Chunks(list[Any]):
    write = list.append


class _Pickler(DefinitionPickler):
    def __init__(
        self, smallest_block: float = _SMALLEST_BLOCK, by_name: dict[type, str] | None = None
    ) -> None:
        self.smallest_block = smallest_block
        self.chunks = _Chunks()
        self.used = False  # For more than Python's plain types.
        blocks: list[tuple[Any, int]] = []
        stand_ins: dict[pickle.PickleBuffer, tuple[Any, int]] = {}
        self.blocks, self.stand_ins = blocks, stand_ins
        self.tensors = _tensors.Reducer()
        self.gpu: int | None = None  # The one that a message's blocks may be on.

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            block = stand_ins.pop(buffer, None) or (raw := buffer.raw(), raw.nbytes)
            if block[1] >= smallest_block:
                blocks.append(block)
            return block[1] < smallest_block

        super().__init__(self.chunks, keep_in_pickle, by_name or {})

    def reducer_override(self, obj: Any) -> Any:
        self.used = True
        kind = type(obj)
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if kind is _tensors.Memory:
            return self._reduce_memory(obj.bytes)
        if kind is Block:
            return _gpu_arrays.filled, (obj.allocate, obj.gpu, self._bytes_of(obj))
        if kind is Snapshot:
            return _load, (obj._body, [self._bytes_of(block) for block in obj._blocks])
        if _tensors.is_torchs(kind):
            return self.tensors.reduce(sys.modules["torch"], obj)
        if _gpu_arrays.is_cupys(kind):
            return _gpu_arrays.reduce_cupy(obj)
        return super().reducer_override(obj)

    def _bytes_of(self, source: Any) -> object:
        """What arrives as writable bytes. Pickle would keep a read-only buffer read-only."""
        size = source.nbytes
        if type(source) is Block:
            if size < self.smallest_block or self.gpu not in (None, source.device):
                source = source.on_host()
                _constant[id(source)] = source
            else:
                self.gpu = source.device
        if size >= self.smallest_block:
            stand_in = pickle.PickleBuffer(bytearray())
            self.stand_ins[stand_in] = source, size
            return stand_in
        if not size:
            return bytearray()
        if hasattr(source, "tobytes"):
            return bytearray(source.tobytes())
        return bytearray(_core.buffer(source.data_ptr(), size))

    def _reduce_memory(self, flat: Any) -> Any:
        if (gpu := _tensors.gpu_of(flat)) is None:
            return _tensors.on_host, (self._bytes_of(flat),)
        return self.reducer_override(Block(flat, _tensors.allocate_on_gpu, gpu))

    def _reduce_array(self, array: Any) -> Any:
        order, flat = "C", array
        if not array.flags.c_contiguous:
            order, flat = ("F", array.T) if array.flags.f_contiguous else ("C", array.copy())
            if order == "C":
                _constant[id(flat)] = flat
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        return type(array), (array.shape, dtype, self._bytes_of(flat), 0, None, order)


class _Reader:
    """A pickle as a file. The unpickler has it fill each large `bytes`, which it does faster."""

    def __init__(self, body: memoryview | bytes) -> None:
        self._rest = memoryview(body)

    def read(self, size: int) -> Any:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def readinto(self, fresh: memoryview) -> int:
        _core._copy_to_fresh(fresh, self.read(len(fresh)))
        return len(fresh)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("a pickle of protocol 5 has no lines")


def _load(body: memoryview | bytes, blocks: Iterable[Any]) -> Any:
    # From Python 3.15 the unpickler reads a file in small steps, and takes only `bytes` from it.
    if len(body) < _LARGE_PICKLE or sys.version_info >= (3, 15):
        return pickle.loads(body, buffers=blocks)
    return pickle.load(_Reader(body), buffers=blocks)


def _pickle(pickler: _Pickler, obj: object) -> _Pickler:
    """Gives the pickler that succeeded. A class that cannot be pickled, as when it uses
    a global lock, goes by its name, which serves a receiver that has it."""
    while True:
        try:
            _dump(pickler, obj)
            return pickler
        except Exception:
            failures = {each: why for each in pickler.classes if (why := _why_not(each))}
            if not failures:
                raise
        pickler = _Pickler(pickler.smallest_block, pickler.by_name | failures)


def _why_not(cls: type) -> str | None:
    try:
        _dump(_Pickler(), cls)
    except Exception as error:
        return str(error) or repr(error)
    return None


_idle: list[_Pickler] = []


def pickled(obj: object) -> bytes | list[Any]:
    """A list borrows the memory of `obj`; bytes do not."""
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    pickler = _pickle(pickler, obj)
    chunks = pickler.chunks
    if pickler.blocks or len(chunks) > 1:
        return _lay_out(chunks, pickler.blocks)
    whole: bytes = chunks.pop()
    if len(whole) < _SMALL_PICKLE and not pickler.by_name:
        pickler.clear_memo()
        if pickler.used:
            pickler.used = False
            pickler.globals_ref.clear()
            pickler.classes.clear()
            pickler.tensors.memories.clear()
        _idle.append(pickler)
    return _NO_BLOCKS + whole


def snapshot(obj: object) -> bytes:
    """Like pickled(), but copies everything."""
    return b"".join([_NO_BLOCKS, *_pickle(_Pickler(float("inf")), obj).chunks])


def unshare(parts: list[Any]) -> None:
    """Replaces with a copy each part, of what pickled() gave, that the program might change."""
    for index, part in enumerate(parts):
        if type(part) is not bytes and id(part) not in _constant:
            parts[index] = _copy_to_spare(part) if _fits_spare(part) else _copy(part)


def _fits_spare(part: Any) -> bool:
    is_array = type(part).__name__ == "ndarray" or _tensors.is_torchs(type(part))
    return is_array and part.nbytes in _SPARE_SIZES


def _copy_to_spare(part: Any) -> Any:
    """The memory is reused once the array that this gives is freed, so make no views of that."""
    import numpy

    try:
        memory = _spare.popleft()
    except IndexError:
        memory = ()
    if len(memory) < part.nbytes:
        memory = numpy.empty(part.nbytes, numpy.uint8)
    copy = memory[: part.nbytes]
    address = part.ctypes.data if isinstance(part, numpy.ndarray) else part.data_ptr()
    copy[:] = numpy.frombuffer(_core.buffer(address, part.nbytes), numpy.uint8)
    weakref.finalize(copy, _spare.append, memory).atexit = False
    return copy


def _copy(part: Any) -> Any:
    if type(part) is Block:
        return part.copy()
    if _tensors.is_torchs(type(part)):
        return _tensors.copy_on_host(part)
    import numpy  # Its large arrays have huge pages, which fill several times as fast.

    if isinstance(part, numpy.ndarray):
        return part.copy()
    return numpy.frombuffer(part, numpy.uint8).copy()


def _lay_out(chunks: list[Any], blocks: list[tuple[Any, int]]) -> list[Any]:
    if not blocks:
        return [_NO_BLOCKS, *chunks]
    sizes = [sum(memoryview(chunk).nbytes for chunk in chunks)]
    sizes += [size | _ON_GPU if type(block) is Block else size for block, size in blocks]
    parts = [struct.pack(f"<4sI{len(sizes)}Q", _MAGIC, len(blocks), *sizes), *chunks]
    end = len(parts[0]) + sizes[0]
    for block, size in blocks:
        if type(block) is not Block:
            if gap := -end % _ALIGNMENT:
                parts.append(bytes(gap))
            parts.append(block)
            end += gap + size
    if max(sizes) > _ON_GPU:
        parts += [blocks[index][0] for index in _order_on_gpu(sizes[1:])]
    return parts


def _order_on_gpu(sizes: list[int]) -> list[int]:
    """A gap would be in host memory. This order keeps most blocks aligned without any."""
    indices = [index for index, size in enumerate(sizes) if size & _ON_GPU]
    return sorted(indices, key=lambda index: sizes[index] % _ALIGNMENT != 0)


def _is_whole_blocks(data: memoryview | bytes, tail_size: int) -> bool:
    count = int.from_bytes(data[4:_HEADER], "little")
    if len(data) - tail_size < _HEADER + 8 * (count + 1):
        return False
    sizes = list(struct.unpack_from(f"<{count}Q", data, _HEADER + 8))
    return tail_size in accumulate(sizes[at] - _ON_GPU for at in reversed(_order_on_gpu(sizes)))


def _tail_of(data: memoryview | bytes, held: list[_core._Bytes]) -> Tail | None:
    if not (size := sum(memory.nbytes for memory in held.copy())):
        return None
    tail = Tail(held, data[len(data) - size :])
    if _is_whole_blocks(data, size):
        return tail
    tail.move_to_host()  # It has been sent with send().
    return None


def unpickled(data: memoryview | bytes, held: list[_core._Bytes] | None = None) -> Any:
    """Runs whatever code the bytes name: the caller has checked who sent them.

    `held` has the last bytes, if those have arrived on a GPU.
    """
    tail = _tail_of(data, held) if held else None
    if data[:_HEADER] == _NO_BLOCKS:
        return _load(data[_HEADER:], ())
    count = int.from_bytes(data[4:_HEADER], "little")
    end = _HEADER + 8 * (count + 1)
    if data[:4] != _MAGIC or end > len(data):
        raise _core.Mismatch(
            f"these {len(data)} bytes are no object of this version of towline. Send objects with "
            "send_object(), and give other messages another tag"
        )
    pickle_size, *sizes = struct.unpack_from(f"<{count + 1}Q", data, _HEADER)
    body = data[end : end + pickle_size]
    end += pickle_size
    blocks: list[Any] = [None] * count
    for index, size in enumerate(sizes):
        if size < _ON_GPU:
            start = end + -end % _ALIGNMENT
            end = start + size
            blocks[index] = data[start:end]
    if max(sizes, default=0) >= _ON_GPU:
        head = len(data) - (len(tail.place) if tail else 0)
        for index in _order_on_gpu(sizes):
            start, end = end, end + sizes[index] - _ON_GPU
            blocks[index] = data[start:end]
            if tail and start >= head:
                blocks[index] = Part(tail, start - head, end - start)
    if end != len(data):
        raise _core.Mismatch(f"the object should have {end} bytes, but its message has {len(data)}")
    return _load(body, blocks)
