"""The buffers into which in-place methods write their requests and replies."""

import ctypes
import functools
import mmap
import operator
from collections.abc import Callable

from towline.compat.dlslime._agent import PeerAgent

WIRE_VERSION = 3
HEADER_SIZE = 16  # DLSlime's, by which a payload is smaller than its slot.


class Channel:
    """A raw handler's first argument. Programs set its size with `agent._rpc_buffer_size`."""

    def __init__(self, agent: PeerAgent, peer_alias: str | None) -> None:
        self.agent, self.peer_alias = agent, peer_alias
        self.slot_size = int(getattr(agent, "_rpc_buffer_size", 32_000_000))
        self.slot_count = int(getattr(agent, "_rpc_max_inflight", 0) or 16)
        self.size = self.slot_size - HEADER_SIZE
        self._idle: list[mmap.mmap] = []  # There is one for each writer that has run at once.

    @functools.cached_property
    def _scratch(self) -> mmap.mmap:
        return self._new_buffer()

    @property
    def ptr(self) -> int:
        """The address of `size` bytes that a handler may use."""
        return address_of(self._scratch)

    def _fill(self, writer: Callable[[int, int], int]) -> bytes:
        """Calls writer(address, capacity), and returns as many bytes as that says it wrote."""
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = self._new_buffer()
        try:
            count = operator.index(writer(address_of(buffer), self.size))
            if not 0 <= count <= self.size:
                raise RuntimeError(
                    f"an in-place writer returned {count}, but its capacity is {self.size} bytes: "
                    "raise agent._rpc_buffer_size"
                )
            return buffer[:count]
        finally:
            self._idle.append(buffer)

    def _new_buffer(self) -> mmap.mmap:
        return mmap.mmap(-1, self.slot_size, mmap.MAP_PRIVATE)  # Only written pages use memory.


def address_of(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
