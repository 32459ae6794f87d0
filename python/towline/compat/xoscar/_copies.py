"""copy_to(), for buffers and files.

Over sockets, xoscar assigns `target[:len(source)] = source`, which may convert the elements, grow
a bytearray or fail. Where that assignment would only copy bytes, towline copies them directly.
Otherwise the target's process makes the same assignment. For ucx:// and nixl:// addresses, xoscar
always copies bytes.
"""

import contextlib
from typing import Any, NamedTuple

from towline import actors

from . import _addresses

_BLOCK_ROWS = 4 << 20  # xoscar's `block_size` counts along the first axis.


class Layout(NamedTuple):
    """A buffer's length, and its element type and row shape, which are None if it is strided."""

    length: int
    row: tuple[str, tuple[int, ...]] | None


def _layout(buffer: Any) -> Layout | None:
    """None for memory that has only bytes, such as a GPU allocation."""
    if hasattr(buffer, "dtype"):
        row = str(buffer.dtype).removeprefix("torch."), tuple(buffer.shape[1:])
        return Layout(len(buffer), row if _is_plain(buffer) else None)
    if hasattr(buffer, "__cuda_array_interface__") or not hasattr(buffer, "__getitem__"):
        return None
    with contextlib.suppress(TypeError), memoryview(buffer) as view:
        if view.c_contiguous:
            return Layout(len(view), (f"buffer of {view.format}", (view.shape or ())[1:]))
    return Layout(len(buffer), None)


def _is_plain(array: Any) -> bool:
    """Whether the array's memory holds its elements in order, and nothing else is needed."""
    if hasattr(array, "is_contiguous"):
        return bool(array.is_contiguous() and not (array.is_conj() or array.is_neg()))
    interface = getattr(array, "__cuda_array_interface__", None)
    interface = interface or getattr(array, "__array_interface__", None)
    if not interface or hasattr(array, "mask") or getattr(array.dtype, "hasobject", False):
        return False
    return interface.get("strides") is None


def takes_bytes(target: Any, source: Layout | None) -> bool:
    """Whether copying a source's bytes into `target` does what xoscar would."""
    if source is None or (own := _layout(target)) is None:
        return True
    return source.row is not None and source.row == own.row and source.length <= own.length


async def copy(sources: list[Any], refs: list[Any], block_size: int | None, files: bool) -> None:
    address = refs[0].address
    if token := _addresses.token():  # This makes it the token of the refs that export() gives.
        await actors.connect(_addresses.endpoint(address), token=token)
    only_bytes = files or _addresses.scheme_of(address) in ("ucx", "nixl")
    layouts = [None if only_bytes else _layout(source) for source in sources]
    agent = _addresses.native(address, _addresses.agent_name(address))
    rows = block_size or _BLOCK_ROWS
    async with contextlib.aclosing(agent.export.stream(refs, layouts)) as exporting:
        async for exports in exporting:
            for source, ref, exported in zip(sources, refs, exports, strict=True):
                if exported:
                    await actors.copy_to([source], [exported], block_size=block_size)
                    continue
                for start in range(0, len(source), rows):
                    await agent.assign(ref, start, _picklable(source[start : start + rows]))


def _picklable(block: Any) -> Any:
    return _View(block) if isinstance(block, memoryview) else block


class _View(NamedTuple):
    """Arrives as a memoryview of the same format and shape. A memoryview cannot be pickled."""

    view: memoryview

    def __reduce__(self) -> tuple[Any, ...]:
        return _cast, (self.view.tobytes(), self.view.format, self.view.shape)


def _cast(data: bytes, code: Any, shape: Any) -> Any:
    return memoryview(data).cast(code, shape)
