"""Bulk copies into another process's memory or file.

A buffer is exposed as a region, so it fills even while its actor computes. A file takes calls.
"""

import asyncio
import inspect
import mmap
import operator
import pickle
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from towline._core import Error, Node, NotFound, Op, PeerLost, _Bytes
from towline.actors._connection import Connection, connection_to
from towline.actors._ref import Method
from towline.actors._slot import Slot, current
from towline.actors._wire import EXPORTS

BLOCK_SIZE = 4 << 20


class Exports:
    """The buffers and files that a process's actors export. Others call its public methods."""

    def __init__(self, node: Node, address: str, pool: str) -> None:
        self._node, self._place = node, (address, pool)
        self._targets: dict[str, tuple[Any, Slot | None]] = {}  # Regions and files.
        self._regions: set[str] = set()

    def _add(self, key: str, target: object) -> tuple[str, str, str]:
        invocation = current.get(None)
        self._targets[key] = target, invocation.slot if invocation else None
        return *self._place, key

    def _find(self, key: str) -> Any:
        if key not in self._targets:
            raise NotFound(
                f"that ref of {self._place[0]} was closed, or its actor has stopped or restarted: "
                "ask for a new one"
            )
        return self._targets[key][0]

    def _end(self, key: str) -> Op[None] | None:
        target, _ = self._targets.pop(key, (None, None))
        if key not in self._regions:
            return None
        self._regions.remove(key)
        closing: Op[None] = target.close()
        return closing

    def _end_all(self, slot: Slot) -> None:
        for key in [key for key, (_, exporter) in self._targets.items() if exporter is slot]:
            self._end(key)

    def check(self, key: str) -> None:
        self._find(key)

    async def write(self, key: str, block: memoryview) -> None:
        file = self._find(key)
        while block:
            written = await _off_the_loop(file.write, block)
            block = block[len(block) if written is None else written :]

    async def end(self, key: str) -> None:
        if closing := self._end(key):
            await closing


all_exports: list[Exports] = []  # One for each pool that has a part in this process.


@dataclass(frozen=True)
class _Ref:
    _address: str
    _pool: str
    _key: str

    def _connection(self) -> Connection:
        return connection_to(self._address, self._pool)

    def _ask(self, method: str) -> Method:
        return Method(self._connection(), EXPORTS, method)

    def close(self) -> Any:
        """Ends the export, from any process. Awaiting this, which is optional, waits until no
        copy can touch a buffer any more. A file stays open.
        """
        return self._ask("end")(self._key)


class BufferRef(_Ref):
    """Where copy_to() can write, from buffer_ref(). It can be pickled."""


class FileRef(_Ref):
    """Where copy_to() can write, from file_ref(). It can be pickled."""


def _exports() -> Exports:
    if invocation := current.get(None):
        return invocation.slot.host.exports
    if not all_exports:
        raise Error("only a process of a pool can lend: do this in an actor, or after start_pool()")
    return all_exports[-1]


def buffer_ref(buffer: Any) -> BufferRef:
    """Lets others copy into a writable buffer, which is kept until the ref is closed or the calling
    actor stops.
    """
    exports, key = _exports(), secrets.token_hex(16)
    region = exports._node.expose(key, buffer, writable=True)
    exports._regions.add(key)
    return BufferRef(*exports._add(key, region))


def file_ref(file: Any) -> FileRef:
    """Lets others write to a binary file, plain or async, from its current position. It is kept
    until the ref is closed or the calling actor stops.
    """
    if not callable(getattr(file, "write", None)):
        raise TypeError(f"file_ref() needs a file that is open for writing, not {file!r}")
    return FileRef(*_exports()._add(secrets.token_hex(16), file))


async def copy_to(
    sources: Iterable[Any], refs: Iterable[BufferRef | FileRef], *, block_size: int | None = None
) -> None:
    """Copies each source, a buffer or a binary file, to its ref. Returns when all have arrived.

    A buffer is filled from its start, and OutOfBounds if it is too small. Files are read to their
    end and written from their current positions, `block_size` bytes at a time (4 MiB).
    """
    if isinstance(refs, _Ref):
        raise TypeError("copy_to() takes two lists: copy_to([source], [ref])")
    sources, refs = list(sources), list(refs)
    size = BLOCK_SIZE if block_size is None else operator.index(block_size)
    if not all(isinstance(ref, _Ref) for ref in refs):
        raise TypeError(f"refs come from buffer_ref() and file_ref(), unlike {refs!r}")
    if len(sources) != len(refs):
        raise ValueError(
            f"there are {len(sources)} sources for {len(refs)} refs: give one for each"
        )
    if size < 1:
        raise ValueError(f"block_size must be 1 or more, not {size}")
    for source, ref in zip(sources, refs, strict=True):
        await (_fill if isinstance(ref, BufferRef) else _append)(source, ref, size)


async def _fill(source: Any, ref: _Ref, block_size: int) -> None:
    connection = ref._connection()
    await ref._ask("check")(ref._key)
    peer = connection.connected()
    if not peer:
        raise PeerLost(
            f"the process at {connection.address} is lost: ask for a new ref once it is back"
        )
    region = await peer.region(ref._key)
    if not _is_file(source):
        await region.write(source)
        return
    offset = 0
    async for block in _blocks(source, block_size):
        await region.write(block, offset=offset)
        offset += len(block)


async def _append(source: Any, ref: _Ref, block_size: int) -> None:
    """The next block is read while the last is written."""
    write = ref._ask("write")
    writing = ref._ask("check")(ref._key)
    try:
        async for block in _blocks(source, block_size):
            await writing
            writing = write(ref._key, _Block(block))
        await writing
    finally:
        writing.close()


class _Block:
    """Travels uncopied, and arrives as a memoryview."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (pickle.PickleBuffer(self.data),)


def _is_file(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, mmap.mmap)


async def _blocks(source: Any, size: int) -> AsyncIterator[bytes | memoryview]:
    if _is_file(source):
        while block := await _off_the_loop(source.read, size):
            yield block
        return
    pieces: list[Any] = [*map(_Bytes, source if isinstance(source, list | tuple) else [source])]
    for piece in pieces:
        for start in range(0, piece.nbytes, size):
            if piece.on_gpu:
                yield await asyncio.to_thread(piece.fetch, start, size)
            else:
                yield memoryview(piece)[start : start + size]


async def _off_the_loop(method: Callable[[Any], Any], argument: object) -> Any:
    if inspect.iscoroutinefunction(method):
        return await method(argument)
    result = await asyncio.to_thread(method, argument)
    return await result if inspect.isawaitable(result) else result
