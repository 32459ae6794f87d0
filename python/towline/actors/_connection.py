"""This process's connections to the processes of pools.

A connection belongs to no event loop, so refs work from any thread and outlast a loop. It connects
when it is first used, and again after it has lost its peer; calls made meanwhile wait in order.
"""

import os
import threading
import weakref
from concurrent.futures import Future
from typing import Any

from towline._core import ConnectError, Node, Peer, _ActorCall, _encode
from towline.actors import _token, _wire
from towline.actors._early import Call, EarlyCall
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


class Connection:
    def __init__(self, address: str, token: bytes) -> None:
        self.address, self.token = address, token
        self.pool: str | None = None
        self.peer: Peer | None = None  # Set once nothing waits for it.
        self._backlog: list[tuple[Future[_ActorCall], tuple[Any, ...]]] = []

    def send(self, tag: int, request: Any, tell: bool, serial: int) -> Call:
        peer = self.peer
        if peer is not None and peer.alive:
            return peer._call_actor(SERVICE, tag, request, tell, self, serial)
        with _lock:
            if self.peer is not None and self.peer.alive:
                return self.peer._call_actor(SERVICE, tag, request, tell, self, serial)
            self.peer = None
            if not self._backlog:
                threading.Thread(target=self._open, name="towline-connect", daemon=True).start()
            started: Future[_ActorCall] = Future()
            self._backlog.append((started, (tag, request, tell, self, serial)))
            return EarlyCall(self, serial, started)

    def waiting_tells(self) -> list[Future[_ActorCall]]:
        """Those that wait for the connection."""
        with _lock:
            return [started for started, (_, _, tell, *_) in self._backlog if tell]

    def connected(self) -> Peer | None:
        """The peer, if it lives. It is known here once a call has started on it."""
        with _lock:
            return self.peer if self.peer and self.peer.alive else None

    def _open(self) -> None:
        outcome: Peer | Exception
        try:
            outcome = self._reach()
        except Exception as error:
            outcome = error
        with _lock:
            for entry in self._backlog:
                _start(outcome, *entry)
            self._backlog = []
            if isinstance(outcome, Peer):
                self.peer = outcome

    def _reach(self) -> Peer:
        try:
            return self._connect()
        except ConnectError:
            if self.pool in (None, self.address):
                raise
        question: object = _wire.CALL, 0, _wire.SUPERVISOR, "await_process", (self.address,), {}
        supervisor = connection_to(self.pool, self.pool, self.token)
        supervisor.send(0, _encode(question), False, 0)._wait()
        return self._connect()

    def _connect(self) -> Peer:
        peer = node_for(self.token).connect(self.address).wait()
        # The callback also keeps this Connection alive for as long as the peer lasts.
        peer.closed().on_done(lambda _: self._forget(peer))
        return peer

    def _forget(self, peer: Peer) -> None:
        with _lock:
            if self.peer is peer:
                self.peer = None


def _start(to: Peer | Exception, started: Future[_ActorCall], arguments: tuple[Any, ...]) -> None:
    if not started.set_running_or_notify_cancel():
        return
    if isinstance(to, Exception):
        started.set_exception(to)
        return
    try:
        started.set_result(to._call_actor(SERVICE, *arguments))
    except Exception as error:
        started.set_exception(error)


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
