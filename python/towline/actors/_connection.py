"""This process's connections to the processes of pools.

A connection belongs to no event loop, so refs work from any thread and outlast a loop. It connects
when it is first used, and again after it has lost its peer; calls made meanwhile wait in order.
"""

import math
import os
import threading
import time
import weakref
from typing import Any, NamedTuple

from towline._core import ConnectError, Node, Peer, PeerLost, Timeout, _ActorCall, _encode
from towline.actors import _routes, _token, _wire
from towline.actors._deaths import Session, Sessions
from towline.actors._wire import SERVICE

_lock = threading.RLock()
_nodes: weakref.WeakValueDictionary[bytes, Node] = weakref.WeakValueDictionary()
_connections: weakref.WeakValueDictionary[tuple[str, bytes], "Connection"] = (
    weakref.WeakValueDictionary()
)


def connection_to(address: str, pool: str | None, token: bytes | None = None) -> "Connection":
    token = token or _token.of_pool(pool or address)
    with _lock:
        connection = _connections.get((address, token))
        if connection is None:
            connection = _connections[address, token] = Connection(address, token)
        connection.pool = pool or connection.pool
        return connection


class _Queued(NamedTuple):
    call: _ActorCall
    tag: int
    request: Any
    tell: bool


class Connection:
    def __init__(self, address: str, token: bytes) -> None:
        self.address, self.token = address, token
        self.pool: str | None = None
        self.peer: Peer | None = None  # Set once the backlog has started on it.
        self._backlog: list[_Queued] = []
        self._sessions = Sessions()

    def send(self, tag: int, request: Any, tell: bool, serial: int) -> _ActorCall:
        peer = self.peer
        if peer is not None and peer.alive:
            return peer._call_actor(SERVICE, tag, request, tell, self, serial)
        with _lock:
            if self.peer is not None and self.peer.alive:
                return self.peer._call_actor(SERVICE, tag, request, tell, self, serial)
            self.peer = None
            call = node_for(self.token)._queue_actor_call(tell, self, serial)
            if not self._backlog:
                self._sessions.prepare(serial)
                threading.Thread(target=self._open, name="towline-connect", daemon=True).start()
            self._backlog.append(_Queued(call, tag, request, tell))
            return call

    def queued_tells(self) -> list[_ActorCall]:
        """The tells that wait for the peer to be connected."""
        with _lock:
            return [queued.call for queued in self._backlog if queued.tell]

    def connected(self) -> Peer | None:
        """The peer, if it lives. It is known here once a call has started on it."""
        with _lock:
            return self.peer if self.peer and self.peer.alive else None

    def _open(self) -> None:
        try:
            peer = self._reach()
        except Exception as error:
            self._fail_backlog(error)
            return
        with _lock:
            for queued in self._backlog:
                try:
                    queued.call._start(peer, SERVICE, queued.tag, queued.request)
                except Exception as error:
                    queued.call._fail(error)
            self._backlog, self.peer = [], peer

    def _fail_backlog(self, error: Exception) -> None:
        """A dropped call logs its failure when it is freed. Held by a frame of the error's
        traceback, it would wait for the garbage collector."""
        with _lock:
            failed, self._backlog = self._backlog, []
            for queued in failed:
                queued.call._fail(error)

    def _reach(self) -> Peer:
        try:
            return self._connect()
        except ConnectError as error:
            if self.pool in (None, self.address):
                if session := self._sessions.of_call(math.inf):
                    node = node_for(self.token)
                    _add_report(error, session.ask_owner(node, self.address, time.monotonic()))
                raise
        question: object = _wire.CALL, 0, _wire.SUPERVISOR, "await_process", (self.address,), {}
        supervisor = connection_to(self.pool, self.pool, self.token)
        supervisor.send(0, _encode(question), False, 0).wait()
        return self._connect()

    def _connect(self) -> Peer:
        node = node_for(self.token)
        try:
            peer = node.connect(
                _routes.find(self.address, self.pool), timeout=node.peer_timeout
            ).wait()
        except Timeout as error:
            if self.pool in (None, self.address):
                raise
            raise PeerLost(f"{error}. If such pauses are normal, raise peer_timeout") from None
        session = self._sessions[-1]
        session.begin(peer, self.pool)
        # The callback also keeps this Connection alive for as long as the peer lasts.
        peer.closed().on_done(lambda _: self._forget(peer, session))
        return peer

    def explain(self, serial: int, error: Exception) -> None:
        """The extension calls this with the new PeerLost of a call, before anyone sees that."""
        if session := self._sessions.of_call(serial):
            _add_report(error, session.report(node_for(self.token), self.address))

    def _forget(self, peer: Peer, session: Session) -> None:
        session.end()
        with _lock:
            if self.peer is peer:
                self.peer = None


def _add_report(error: Exception, report: str) -> None:
    if report:
        error.args = (f"{str(error).rstrip('.')}. {report}",)


def node_for(token: bytes) -> Node:
    """The node that makes this process's calls with that token. It lasts while it has peers."""
    with _lock:
        node = _nodes.get(token)
        if node is None:
            node = _nodes[token] = Node(token=token, allow_anyone=False)
        return node


def all_connections_and_nodes() -> tuple[list[Connection], list[Node]]:
    with _lock:
        return list(_connections.values()), list(_nodes.values())


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _nodes.clear()
    for connection in _connections.values():
        connection.peer, connection._backlog = None, []


os.register_at_fork(after_in_child=_reset_after_fork)
