"""Memory that a context offers to peers: one region in each of its workers' nodes."""

import contextlib
import operator
import secrets
import struct
import weakref
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

import towline
from towline.compat.ucp._libs.arr import Array, _bytes, _memory
from towline.compat.ucp._libs.exceptions import UCXCloseError, UCXError

if TYPE_CHECKING:
    from towline.compat.ucp._libs._worker import UCXContext, UCXWorker

_Regions: TypeAlias = "weakref.WeakKeyDictionary[UCXWorker, towline.Region]"

_KEY = struct.Struct("<4sQ16s")  # The format's version, the memory's address and its name.
_VERSION = b"rky1"


class PackedRemoteKey(bytes):
    """What a peer passes to its endpoint's unpack_rkey()."""

    @classmethod
    def from_buffer(cls, buffer: Any) -> Self:
        return cls(memoryview(buffer))

    @property
    def length(self) -> int:
        return len(self)

    def _unpack(self) -> tuple[int, str]:
        if len(self) != _KEY.size or not self.startswith(_VERSION):
            raise UCXError("these bytes are no packed rkey: pass all that pack_rkey() gave")
        _, address, name = _KEY.unpack(self)
        return address, name.hex()


class UCXMemoryHandle:
    """Made by alloc() or map(). Peers reach the memory until it is closed or collected."""

    def __init__(self, context: "UCXContext", buffer: Any) -> None:
        if not context.initialized:
            raise UCXCloseError("the context is closed: make a new one")
        self._memory = _bytes(_memory(buffer))
        self.address, self.length = Array(self._memory).ptr, self._memory.nbytes
        self._name = secrets.token_bytes(16)
        self._context = context
        self._regions: _Regions = weakref.WeakKeyDictionary()
        self._unmap = weakref.finalize(self, _withdraw, self._regions)
        context._mappings.add(self)
        for worker in list(context._workers):
            self._offer(worker)

    @classmethod
    def alloc(cls, ctx: "UCXContext", size: int) -> Self:
        return cls(ctx, np.zeros(operator.index(size), np.uint8))

    @classmethod
    def map(cls, ctx: "UCXContext", buffer: Any) -> Self:
        """A read-only buffer can only be read by peers, too."""
        return cls(ctx, buffer)

    @property
    def initialized(self) -> bool:
        return self._unmap.alive and self._context.initialized

    def pack_rkey(self) -> PackedRemoteKey:
        if not self.initialized:
            raise UCXCloseError("the memory handle is closed: map the memory again")
        return PackedRemoteKey(_KEY.pack(_VERSION, self.address, self._name))

    def close(self) -> None:
        """Returns once no peer can touch the memory."""
        for closing in self._unmap() or ():
            closing.wait()

    def _offer(self, worker: "UCXWorker") -> None:
        if self._unmap.alive and worker.initialized:
            self._regions[worker] = worker._state.node.expose(
                self._name.hex(), self._memory, writable=not self._memory.readonly
            )


def _withdraw(regions: _Regions) -> list[towline.Op[None]]:
    with contextlib.suppress(towline.Closed):  # A forked child may not use its parent's nodes.
        return [region.close() for region in regions.values()]
    return []
