"""A node with one peer."""

import asyncio
import operator
import threading
import time
from collections.abc import Callable
from typing import Any

import towline
from towline.compat.starway._outcome import (
    Loop,
    OnFailure,
    call_back,
    call_in,
    check_callable,
    failure,
)
from towline.compat.starway._worker import Worker, estimate, new_future, start_send

# Programs race a server that is still starting. towline's own `retry` would put one limit on both
# that wait and the handshake, which may need much longer.
RETRY_SECONDS = 2.0
RETRY_PAUSE = 0.02


def _dial(node: towline.Node, target: tuple[str, int] | bytes) -> towline.Peer:
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        last_try = isinstance(target, bytes) or time.monotonic() > deadline
        try:
            return node.connect(target).wait()
        except towline.ConnectError:
            if last_try:
                raise
        time.sleep(RETRY_PAUSE)


def _resolve(future: asyncio.Future[None], error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(failure(error))
    else:
        future.set_result(None)


class Client(Worker):
    _peer: towline.Peer  # From when it is running.

    def aconnect(self, addr: str, port: int, loop: Loop = None) -> asyncio.Future[None]:
        if not isinstance(addr, str):
            raise TypeError(f'addr must be a string such as "127.0.0.1", not {addr!r}')
        return self._connect((addr, operator.index(port)), loop)

    def aconnect_address(self, remote_address: bytes, loop: Loop = None) -> asyncio.Future[None]:
        return self._connect(bytes(memoryview(remote_address)), loop)

    def _connect(self, target: tuple[str, int] | bytes, loop: Loop) -> asyncio.Future[None]:
        if self._started:
            raise RuntimeError("Client: already connected, or tried to: make a new Client")
        future: asyncio.Future[None] = (loop or asyncio.get_running_loop()).create_future()
        node = self._new_node()
        self._started = True

        def connect() -> None:
            try:
                self._peer = _dial(node, target)
            except Exception as error:
                node.close()
                call_in(future.get_loop(), _resolve, future, error)
            else:
                self._node = node
                call_in(future.get_loop(), _resolve, future, None)

        threading.Thread(target=connect, name="starway-connect", daemon=True).start()
        return future

    def _server(self) -> towline.Peer:
        if self._node is None:
            self._running()
        return self._peer

    def asend(self, buffer: Any, tag: int, loop: Loop = None) -> asyncio.Future[None]:
        future = new_future(loop)
        future.op = start_send(self._server(), buffer, tag)
        return future

    def send(
        self, buffer: Any, tag: int, done_callback: Callable[[], object], fail_callback: OnFailure
    ) -> None:
        check_callable(done_callback, fail_callback)
        call_back(start_send(self._server(), buffer, tag), done_callback, fail_callback)

    def evaluate_perf(self, msg_size: int) -> float:
        """Roughly how many seconds it takes to send `msg_size` bytes."""
        return estimate(self._server(), msg_size)
