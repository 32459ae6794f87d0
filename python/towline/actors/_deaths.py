"""Telling a caller why the process that it called has died.

Only the pool's owner learns how a process ends. A caller asks it while making the PeerLost of a
call, once for each connection that it loses. The owner answers on a callback thread, because its
event loop may be busy, or may be the very one that asks.
"""

import collections
import contextlib
import json
import time
from typing import Any

from towline._core import Error, Message, Node, Peer, Timeout, _ActorCall, _encode
from towline.actors import _routes, _wire
from towline.actors._process import Child

_SERVICE = "towline.actors.deaths/1"
_EXIT_SECONDS = 0.8  # A process closes its sockets a moment before its exit status is known.
_ANSWER_SECONDS = 1.0
_SILENCE_SECONDS = 10.0  # For this long, an owner that did not answer is not asked again.
_REMEMBERED = 256

_silent_until: dict[str, float] = {}


class DeathReports:
    """The owner's side. Each restart at an address is another Child."""

    def __init__(self, node: Node) -> None:
        self._children: list[tuple[str, float, Child]] = []
        node.serve(_SERVICE, self._answer)

    def add(self, address: str, since: float, child: Child) -> None:
        """`child` has listened at `address` from the monotonic time `since`."""
        ended = [entry for entry in self._children if entry[2].has_ended()]
        forgotten = ended[:-_REMEMBERED]
        kept = [entry for entry in self._children if entry not in forgotten]
        self._children = [*kept, (address, since, child)]

    def _answer(self, message: Message) -> bytes:
        if not message.peer.trusted:
            return b""
        port, age = json.loads(bytes(message.data))
        connected_at = time.monotonic() - age
        for address, since, child in reversed(self._children):
            if _port(address) == port and since <= connected_at:
                return f"The process (pid {child.pid}) {child.report(_EXIT_SECONDS)}".encode()
        return b""


class Session:
    """The caller's side: one connection to a process. Its calls have serials from `first` on."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.connected_at = 0.0
        self._owner: str | None = None
        self._owner_query: _ActorCall | None = None
        self._report: str | None = None

    def begin(self, peer: Peer, owner: str | None) -> None:
        """A ref that was made by hand may not know the owner. The process is then asked for it."""
        self.connected_at, self._owner = time.monotonic(), owner
        if owner is None:
            query: Any = _encode((_wire.CALL, 0, _wire.HOST, "pool", (), {}))
            self._owner_query = peer._call_actor(_wire.SERVICE, 0, query, False, None, 0)

    def end(self) -> None:
        if query := self._owner_query:
            with contextlib.suppress(Error):
                self._owner = query.result()
            self._owner_query = None

    def report(self, node: Node, address: str) -> str:
        """Why the process of this session died. It is empty if the owner does not say."""
        if self._report is None:
            self._report = self.ask_owner(node, address, self.connected_at)
        return self._report

    def ask_owner(self, node: Node, address: str, when: float) -> str:
        """Asks about the process that was the last to listen at `address` before `when`."""
        self.end()
        owner, deadline = self._owner, time.monotonic() + _ANSWER_SECONDS
        if not owner or _port(owner) == _port(address):
            return ""
        if time.monotonic() < _silent_until.get(owner, 0):
            return ""
        try:
            peer = node.connect(_routes.find(owner, None), timeout=_ANSWER_SECONDS).wait()
            try:
                now = time.monotonic()
                question = json.dumps([_port(address), now - when]).encode()
                answer = peer.call(_SERVICE, question, timeout=max(0, deadline - now)).wait()
            finally:
                peer.close()
        except Error as error:
            if isinstance(error, Timeout):
                _silent_until[owner] = time.monotonic() + _SILENCE_SECONDS
            return ""
        return str(answer, "utf-8")


class Sessions(collections.deque[Session]):
    """The latest sessions with one address. A call may be awaited long after its own has ended."""

    def __init__(self) -> None:
        super().__init__(maxlen=16)

    def prepare(self, first: int) -> None:
        """Makes the last session one that has yet to connect."""
        if not self or self[-1].connected_at:
            self.append(Session(first))

    def of_call(self, serial: float) -> Session | None:
        earlier = [each for each in list(self) if each.connected_at and each.first <= serial]
        return earlier[-1] if earlier else None


def _port(address: str) -> str:
    """The processes of a pool share a host, which callers may spell in many ways."""
    return address.rpartition(":")[2]
