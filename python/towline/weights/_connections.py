"""A subscriber's connections to ranks and to other replicas."""

import asyncio
import collections

from towline import _core
from towline.weights._ops import ignore

GONE = (_core.NotFound, _core.PeerLost, _core.ConnectError, _core.Timeout)
"""What a source raises when it has died, frozen or withdrawn a version."""


class Connections:
    def __init__(self, node: _core.Node) -> None:
        self.node = node
        self._peers: dict[str, _core.Peer] = {}
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._used: set[str] = set()

    async def to(self, address: str) -> _core.Peer:
        self._used.add(address)
        async with self._locks[address]:
            peer = self._peers.get(address)
            if not (peer and peer.alive):
                timeout = self.node.peer_timeout
                peer = await self.node.connect(bytes.fromhex(address), timeout=timeout)
                self._peers[address] = peer
            return peer

    def close_unused(self) -> None:
        """Closes those that nothing has asked for since the last call."""
        for address in self._locks.keys() - self._used:
            if not self._locks[address].locked():
                del self._locks[address]
                if peer := self._peers.pop(address, None):
                    ignore(peer.close())
        self._used.clear()

    def close(self) -> None:
        self._used.clear()
        self.close_unused()
