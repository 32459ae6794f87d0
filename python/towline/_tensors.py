"""How torch's tensors are pickled, so that their memory travels beside the pickle.

A tensor arrives in memory that torch has allocated, at the cost of a copy out of the message: torch
cannot resize a tensor over any other memory, which `out=` and many modules do.
"""

import importlib
import sys
from typing import Any

from towline import _core


class Memory:
    """The bytes of a storage, or of a part of one. Tensors that are tied share one."""

    def __init__(self, storage: Any, start: int, size: int) -> None:
        torch = sys.modules["torch"]
        self.bytes = torch.empty(0, dtype=torch.uint8, device=storage.device)
        if size:
            if start + size > storage.nbytes():
                raise ValueError("a tensor is larger than its storage: was that freed or resized?")
            self.bytes.set_(storage, start, (size,))


class Reducer:
    """For the tensors and storages of one object."""

    def __init__(self) -> None:
        self.memories: dict[tuple[int, int], Memory] = {}

    def reduce(self, torch: Any, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.UntypedStorage or kind is torch.TypedStorage:
            return self._reduce_storage(torch, obj)
        if kind is torch.Tensor and not obj.is_nested:
            if obj.layout == torch.strided and _is_reachable(obj) and not obj.is_quantized:
                return self._reduce_dense(obj)
            if "sparse" in str(obj.layout):
                return _reduce_sparse(torch, obj)
        parameter = torch.nn.Parameter
        if kind is not parameter and kind.__reduce_ex__ is parameter.__reduce_ex__:
            # That would make a plain parameter of it.
            arguments = kind, obj.data, obj.requires_grad
            state = torch._utils._get_obj_state(obj)
            return torch._tensor._rebuild_from_type_v2, (_parameter, kind, arguments, state)
        return NotImplemented

    def _memory(self, storage: Any, start: int, size: int) -> Memory:
        memory = Memory(storage, start, size)
        if not size:
            return memory
        return self.memories.setdefault((storage.data_ptr() + start, size), memory)

    def _reduce_dense(self, tensor: Any) -> Any:
        dense = tensor.detach().resolve_conj().resolve_neg()
        widest_first = sorted(range(dense.dim()), key=dense.stride, reverse=True)
        if dense._is_zerotensor():  # It has no memory.
            dense = dense.clone()
        if not (dense.is_contiguous() or dense.permute(widest_first).is_contiguous()):
            dense = _packed(dense)
        start = dense.storage_offset() * dense.element_size()
        memory = self._memory(dense.untyped_storage(), start, dense.nbytes)
        layout = tensor.dtype, tuple(dense.shape), dense.stride()
        return _dense, (memory, *layout, tensor.requires_grad, vars(tensor))

    def _reduce_storage(self, torch: Any, storage: Any) -> Any:
        """Subclasses, and quantized tensors, pickle theirs. torch's way fails for newer types."""
        typed = type(storage) is torch.TypedStorage
        untyped = storage._untyped_storage if typed else storage
        if not _is_reachable(untyped):
            return NotImplemented
        memory = self._memory(untyped, 0, untyped.nbytes())
        return _storage, (memory, storage.dtype if typed else torch.uint8)


def _packed(tensor: Any) -> Any:
    """A contiguous copy. It goes by integers, since torch cannot copy every type."""
    torch = sys.modules["torch"]
    integer = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), tensor.dtype)
    return tensor.view(integer).contiguous().view(tensor.dtype)


def _reduce_sparse(torch: Any, tensor: Any) -> Any:
    """torch's own way loses `requires_grad`, and keeps each tensor that it makes in a list."""
    plain, options = tensor.detach(), {"size": tuple(tensor.shape)}
    if plain.layout == torch.sparse_coo:
        parts = [plain._indices(), plain._values()]
        options["is_coalesced"] = plain.is_coalesced()
    elif plain.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [plain.crow_indices(), plain.col_indices(), plain.values()]
    else:
        parts = [plain.ccol_indices(), plain.row_indices(), plain.values()]
    return _sparse, (plain.layout, parts, options, tensor.requires_grad, vars(tensor))


def is_torchs(kind: type) -> bool:
    """Whether it is a class of tensors or storages. torch may be absent, or half imported."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "nn"):
        return False
    return issubclass(kind, (torch.Tensor, torch.UntypedStorage, torch.TypedStorage))


def _is_reachable(holder: Any) -> bool:
    return holder.device.type == "cpu" or gpu_of(holder) is not None


def gpu_of(holder: Any) -> int | None:
    on_gpu = holder.device.type == "cuda" and not sys.modules["torch"].version.hip
    return holder.device.index if on_gpu else None


def copy_on_host(flat: Any) -> Any:
    return on_host(_core.buffer(flat.data_ptr(), flat.nbytes))


# What follows runs in the receiver.


def on_host(data: Any) -> Any:
    torch = importlib.import_module("torch")
    flat = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    if len(data):
        _core._copy_to_fresh(_core.buffer(flat.data_ptr(), len(data)), data)
    return flat


def allocate_on_gpu(size: int, gpu: int) -> Any:
    """On the GPU of that number, or for want of one on the current GPU."""
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise _core.Unsupported(
            "the object has a tensor on a GPU, and torch finds none in this process: have the "
            "sender pass tensor.cpu()"
        )
    device = f"cuda:{gpu}" if gpu < torch.cuda.device_count() else "cuda"
    return torch.empty(size, dtype=torch.uint8, device=device)


def _dense(
    flat: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Any:
    tensor = flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, shape, strides)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _sparse(
    layout: Any,
    parts: list[Any],
    options: dict[str, Any],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Any:
    torch = sys.modules["torch"]
    options = {**options, "device": parts[-1].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*parts, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _storage(flat: Any, dtype: Any) -> Any:
    """torch's functions expect a typed one, as torch.load() gives, also for an untyped one."""
    storage = flat.untyped_storage()
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _parameter(kind: type, data: Any, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(kind, data, requires_grad)
