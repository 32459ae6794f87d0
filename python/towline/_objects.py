"""Objects as bytes: a pickle, with the memory of arrays and tensors beside it.

    "tow", the version (1 byte), the number of blocks (4 bytes)
    if there are blocks: the size of the pickle, and of each block (8 bytes each)
    the pickle
    each block, at the next multiple of 64

Numbers are little-endian. Decoding makes views of the blocks, so they are copied by neither side.
Programs go through _core._encode() and _core._decode(), which take a shortcut for small objects of
plain types: the number of blocks is then 2**32 - 1, and marshal's format 4 follows.
"""

import importlib
import operator
import pickle
import struct
import sys
import threading
from types import FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from towline import _core

_MAGIC = b"tow\1"
_NO_BLOCKS = _MAGIC + bytes(4)
_HEADER = len(_NO_BLOCKS)
_ALIGNMENT = 64
_SMALLEST_BLOCK = 4096  # Less than this is quicker to copy into the pickle.
_SMALL_PICKLE = 2048  # A pickler that has made a larger one is slow to clear.

_CHILDS_MAIN = "__mp_main__"  # What multiprocessing calls the main module in a process it spawns.

_dump = pickle.Pickler.dump
_registering = threading.RLock()


class _Chunks(list[Any]):
    write = list.append


class _Memory:
    """A tensor's bytes. Tensors that are tied share one, and so arrive tied."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, smallest_block: float = _SMALLEST_BLOCK) -> None:
        self.smallest_block = smallest_block
        self.chunks = _Chunks()
        self.used = False  # For more than Python's plain types.
        blocks: list[tuple[Any, int]] = []
        stand_ins: dict[pickle.PickleBuffer, tuple[Any, int]] = {}
        self.blocks, self.stand_ins = blocks, stand_ins
        self.memories: dict[tuple[int, int], _Memory] = {}
        self.gpu: int | None = None  # The one that a message's blocks may be on.

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            block = stand_ins.pop(buffer, None) or (raw := buffer.raw(), raw.nbytes)
            if block[1] >= smallest_block:
                blocks.append(block)
            return block[1] < smallest_block

        super().__init__(self.chunks, 5, keep_in_pickle)

    def reducer_override(self, obj: Any) -> Any:
        self.used = True
        kind = type(obj)
        if kind is _Memory:
            return self._reduce_memory(obj.tensor)
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch" and _is_plain(obj):
            return self._reduce_tensor(obj)
        reduced = super().reducer_override(obj)
        named = reduced is NotImplemented and isinstance(obj, type | FunctionType)
        return _reduce_from_main(obj) if named and obj.__module__ == _CHILDS_MAIN else reduced

    def _bytes_of(self, source: Any, address: int | None = None) -> object:
        """What arrives as writable bytes. Pickle would keep a read-only buffer read-only."""
        size = source.nbytes
        if size < self.smallest_block:
            return bytearray(source.tobytes() if address is None else _core.buffer(address, size))
        stand_in = pickle.PickleBuffer(bytearray())
        self.stand_ins[stand_in] = source, size
        return stand_in

    def _reduce_memory(self, tensor: Any) -> Any:
        if (gpu := _gpu_of(tensor)) is None:
            return memoryview, (self._bytes_of(tensor, tensor.data_ptr()),)
        if tensor.nbytes < self.smallest_block or self.gpu not in (None, gpu):
            tensor = tensor.cpu()
        else:
            self.gpu = gpu
        return _upload, (self._bytes_of(tensor, tensor.data_ptr()), gpu)

    def _reduce_array(self, array: Any) -> Any:
        order, flat = "C", array
        if not array.flags.c_contiguous:
            order, flat = ("F", array.T) if array.flags.f_contiguous else ("C", array.copy())
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        return type(array), (array.shape, dtype, self._bytes_of(flat), 0, None, order)

    def _reduce_tensor(self, tensor: Any) -> Any:
        dense = tensor.detach().resolve_conj().resolve_neg()
        widest_first = sorted(range(dense.dim()), key=dense.stride, reverse=True)
        if not (dense.is_contiguous() or dense.permute(widest_first).is_contiguous()):
            dense = dense.contiguous()
        flat = dense.as_strided((dense.numel(),), (1,))
        memory = self.memories.setdefault((flat.data_ptr(), flat.nbytes), _Memory(flat))
        layout = tensor.dtype, tuple(dense.shape), dense.stride()
        return _tensor, (memory, *layout, tensor.requires_grad, vars(tensor))


def _is_plain(tensor: Any) -> bool:
    dense = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    reachable = tensor.is_cpu or _gpu_of(tensor) is not None
    return bool(dense and reachable and not tensor.is_quantized and tensor.numel())


def _gpu_of(tensor: Any) -> int | None:
    on_gpu = tensor.is_cuda and not sys.modules["torch"].version.hip
    return tensor.device.index if on_gpu else None


def _upload(memory: memoryview | bytearray, gpu: int) -> Any:
    """The bytes as a tensor on the GPU of that number, or for want of one on the current GPU."""
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise _core.Unsupported(
            "the object has a tensor on a GPU, and torch finds none in this process: have the "
            "sender pass tensor.cpu()"
        )
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    return flat.cuda(gpu if gpu < torch.cuda.device_count() else None)


def _tensor(
    memory: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Any:
    if isinstance(memory, memoryview):
        flat = sys.modules["torch"].frombuffer(memory, dtype=dtype)
    else:
        flat = memory.view(dtype)
    tensor = flat.as_strided(shape, strides).detach().requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _reduce_from_main(obj: Any) -> Any:
    """cloudpickle would send only its name, which a process that runs another script lacks."""
    main = sys.modules[_CHILDS_MAIN]
    value: bytes | str
    with _registering:
        cloudpickle.register_pickle_by_value(main)
        try:
            value = cloudpickle.dumps(obj)
        except Exception as error:
            value = str(error)
        finally:
            cloudpickle.unregister_pickle_by_value(main)
    return _from_main, (getattr(main, "__file__", None), obj.__qualname__, value)


def _from_main(script: str | None, name: str, value: bytes | str) -> Any:
    main = sys.modules["__main__"]
    if script and getattr(main, "__file__", None) == script:
        return operator.attrgetter(name)(main)
    if isinstance(value, str):
        raise pickle.UnpicklingError(f"{name} cannot travel ({value}): define it in a module")
    return pickle.loads(value)


_idle: list[_Pickler] = []


def pickled(obj: object) -> bytes | list[Any]:
    """A list borrows the memory of `obj`; bytes do not."""
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    _dump(pickler, obj)
    chunks = pickler.chunks
    if pickler.blocks or len(chunks) > 1:
        return _lay_out(chunks, pickler.blocks)
    whole: bytes = chunks.pop()
    if len(whole) < _SMALL_PICKLE:
        pickler.clear_memo()
        if pickler.used:
            pickler.used = False
            pickler.globals_ref.clear()
            pickler.memories.clear()
        _idle.append(pickler)
    return _NO_BLOCKS + whole


def snapshot(obj: object) -> bytes:
    """Like pickled(), but copies everything."""
    pickler = _Pickler(float("inf"))
    pickler.dump(obj)
    return b"".join([_NO_BLOCKS, *pickler.chunks])


def _lay_out(chunks: list[Any], blocks: list[tuple[Any, int]]) -> list[Any]:
    if not blocks:
        return [_NO_BLOCKS, *chunks]
    sizes = [sum(memoryview(chunk).nbytes for chunk in chunks), *(size for _, size in blocks)]
    parts = [struct.pack(f"<4sI{len(sizes)}Q", _MAGIC, len(blocks), *sizes), *chunks]
    end = len(parts[0]) + sizes[0]
    for block, size in blocks:
        if gap := -end % _ALIGNMENT:
            parts.append(bytes(gap))
        parts.append(block)
        end += gap + size
    return parts


def unpickled(data: memoryview | bytes) -> Any:
    """Runs whatever code the bytes name: the caller has checked who sent them."""
    if data[:_HEADER] == _NO_BLOCKS:
        return pickle.loads(data[_HEADER:])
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
    blocks = []
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        blocks.append(data[start:end])
    if end != len(data):
        raise _core.Mismatch(f"the object should have {end} bytes, but its message has {len(data)}")
    return pickle.loads(body, buffers=blocks)
