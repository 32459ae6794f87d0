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
    """None for memory that cannot be sliced, such as a GPU allocation, and so has only bytes."""
    if not (hasattr(buffer, "__getitem__") and hasattr(buffer, "__len__")):
        return None
    length = len(buffer)
    if hasattr(buffer, "dtype"):
        if hasattr(buffer, "is_contiguous"):
            plain = buffer.is_contiguous() and not (buffer.is_conj() or buffer.is_neg())
        else:
            plain = buffer.flags.c_contiguous and not (
                buffer.dtype.hasobject or hasattr(buffer, "mask")
            )
        row = str(buffer.dtype).removeprefix("torch."), tuple(buffer.shape[1:])
        return Layout(length, row if plain else None)
    with contextlib.suppress(TypeError), memoryview(buffer) as view:
        if view.c_contiguous and view.shape:
            return Layout(length, (f"buffer of {view.format}", view.shape[1:]))
    return Layout(length, None)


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
