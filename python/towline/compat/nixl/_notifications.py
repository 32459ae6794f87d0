"""Notifications, as messages that begin with their sender's name.

A long one goes in parts, each short enough to arrive without a receive. So a sender never waits for
its receiver's program, and a receiver never for a sender that is frozen.
"""

import struct
import threading

import towline
from towline.compat.nixl._types import as_bytes, as_text

PART_SIZE = 32 << 10  # Also the most that an access can carry.

# The tags. An access's notification may arrive between the parts of another.
WHOLE, _PART, _LAST_PART = range(3)

_NAME_SIZE = struct.Struct("<I")


def signature(sender: str) -> bytes:
    """What comes before the text of each notification."""
    name = as_bytes(sender)
    return _NAME_SIZE.pack(len(name)) + name


def send(peer: towline.Peer, signed: bytes) -> None:
    """If the peer is lost meanwhile, towline logs that."""
    if len(signed) <= PART_SIZE:
        peer.send(signed, tag=WHOLE)
        return
    for start in range(0, len(signed), PART_SIZE):
        end = start + PART_SIZE
        peer.send(signed[start:end], tag=_PART if end < len(signed) else _LAST_PART)


class Inbox:
    def __init__(self, node: towline.Node) -> None:
        self._node = node
        self._lock = threading.RLock()
        self._parts: dict[towline.Peer, list[bytes]] = {}

    def take(self, into: dict[str, list[bytes]]) -> None:
        with self._lock:
            departed = [peer for peer in self._parts if not peer.alive]
            # The count keeps a fast sender from holding the caller here.
            for _ in range(1 << 16):
                if not self._node.probe():
                    break
                if signed := self._receive():
                    end = _NAME_SIZE.size + _NAME_SIZE.unpack_from(signed)[0]
                    into.setdefault(as_text(signed[_NAME_SIZE.size : end]), []).append(signed[end:])
            else:
                return
            for peer in departed:
                self._parts.pop(peer, None)

    def _receive(self) -> bytes | None:
        try:
            message = self._node.recv().wait()
        except towline.PeerLost:
            return None
        if message.tag == WHOLE:
            return bytes(message.data)
        self._parts.setdefault(message.peer, []).append(bytes(message.data))
        return b"".join(self._parts.pop(message.peer)) if message.tag == _LAST_PART else None
