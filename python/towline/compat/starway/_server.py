"""A node that clients connect to."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import Any

import towline
from towline.compat.starway._bindings import ServerEndpoint
from towline.compat.starway._outcome import Loop, OnFailure, call_back, check_callable
from towline.compat.starway._worker import Worker, estimate, new_future, start_send


class Server(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()  # Guards the three below.
        self._clients: set[ServerEndpoint] = set()
        self._on_accept: Callable[[ServerEndpoint], object] | None = None
        self._accepting: towline.Op[towline.Peer] | None = None

    def listen(self, addr: str, port: int) -> None:
        self._start(lambda node: node.listen((addr, port)))

    def listen_address(self) -> bytes:
        self._start(lambda node: node.address)
        return self.get_worker_address()

    def _start(self, listen: Callable[[towline.Node], object]) -> None:
        with self._lock:
            if self._started:
                raise RuntimeError("Server: already listening, or closed: make a new Server")
            node = self._new_node()
            try:
                listen(node)
            except (towline.Error, ValueError) as error:
                node.close()
                raise RuntimeError(f"Server: {error}") from error
            self._started, self._node = True, node
            self._accept_next(node)

    def _accept_next(self, node: towline.Node) -> None:
        alive = weakref.ref(self)

        def admit(_: object) -> None:
            if server := alive():
                server._admit(node)

        self._accepting = node.accept()
        self._accepting.on_done(admit)

    def _admit(self, node: towline.Node) -> None:
        """Lists the clients that have arrived. Whichever thread comes first does it."""
        with self._lock:
            while (op := self._accepting) and op.done():
                self._accepting = None
                if op.exception() is None:
                    self._add_client(op)
                    self._accept_next(node)

    def _add_client(self, accepted: towline.Op[towline.Peer]) -> None:
        client = ServerEndpoint._of(accepted.result(), f"client-{len(self._clients)}")
        self._clients.add(client)
        if on_accept := self._on_accept:
            accepted.on_done(lambda _: on_accept(client))

    def _catch_up(self) -> None:
        if node := self._node:
            # A client's connect can end just before our accept does. Reading `peers` takes the
            # node's lock, and so waits until the accept has ended too.
            _ = node.peers
            self._admit(node)

    def set_accept_cb(self, on_accept: Callable[[ServerEndpoint], object]) -> None:
        """`on_accept(ep)` runs on towline's callback thread, for each client from now on."""
        check_callable(on_accept)
        with self._lock:
            self._catch_up()
            self._on_accept = on_accept

    def list_clients(self) -> set[ServerEndpoint]:
        """Every client that has ever connected."""
        with self._lock:
            self._catch_up()
            return set(self._clients)

    def _peer_of(self, client: ServerEndpoint) -> towline.Peer:
        if self._node is None:
            self._running()
        if type(client) is not ServerEndpoint or client not in self._clients:
            raise TypeError(
                f"client_ep must be one of this server's list_clients(), not {client!r}"
            )
        return client._peer

    def asend(
        self, client_ep: ServerEndpoint, buffer: Any, tag: int, loop: Loop = None
    ) -> asyncio.Future[None]:
        future = new_future(loop)
        future.op = start_send(self._peer_of(client_ep), buffer, tag)
        return future

    def send(
        self,
        client_ep: ServerEndpoint,
        buffer: Any,
        tag: int,
        done_callback: Callable[[], object],
        fail_callback: OnFailure,
    ) -> None:
        check_callable(done_callback, fail_callback)
        call_back(start_send(self._peer_of(client_ep), buffer, tag), done_callback, fail_callback)

    def aflush_ep(self, client_ep: ServerEndpoint, loop: Loop = None) -> asyncio.Future[None]:
        future = new_future(loop)
        future.op = self._start_flush(self._peer_of(client_ep))
        return future

    def flush_ep(
        self,
        client_ep: ServerEndpoint,
        done_callback: Callable[[], object],
        fail_callback: OnFailure,
    ) -> None:
        check_callable(done_callback, fail_callback)
        call_back(self._start_flush(self._peer_of(client_ep)), done_callback, fail_callback)

    def evaluate_perf(self, client_ep: ServerEndpoint, msg_size: int) -> float:
        """Roughly how many seconds it takes to send `msg_size` bytes."""
        return estimate(self._peer_of(client_ep), msg_size)
