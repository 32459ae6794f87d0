"""NIXL's listen thread: metadata that is sent to, or fetched from, a host and a port.

It has a node of its own, since a listener may come before the back end and has other settings. A
connection by host and port needs the token, so strangers get no metadata and can give none.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

import towline
from towline.compat.nixl._backend import Backend, log_failure
from towline.compat.nixl._connection import Connection
from towline.compat.nixl._types import as_bytes, as_text, nixlInvalidParamError, nixlNotFoundError

_CALL = "nixl metadata"
_FETCH, _LOAD, _INVALIDATE = b"F", b"L", b"I"


class Exchange:
    def __init__(self, backend: Future[Backend]) -> None:
        self._backend = backend
        self._node: towline.Node | None = None
        self._connections: dict[tuple[str, int], Connection] = {}
        self._lock = threading.RLock()

    def listen(self, port: int) -> None:
        self._node = node = towline.Node()
        try:
            node.serve(_CALL, self._answer)
            node.listen(f":{port}")
        except (towline.Error, OSError) as error:
            self.close()
            raise RuntimeError(f"Failed to bind metadata listener socket: {error}") from None
        except BaseException:
            self.close()
            raise

    def _answer(self, message: towline.Message) -> bytes:
        assert self._node
        backend = self._backend.result(self._node.peer_timeout)
        request, argument = bytes(message.data[:1]), bytes(message.data[1:])
        if request == _FETCH:
            return backend.metadata()
        if request == _LOAD:
            backend.load(argument)
        else:
            backend.remove(as_text(argument))
        return b""

    def _ask(
        self, host: str, port: int, request: bytes, use: Callable[[bytes], object] = len
    ) -> None:
        """Like NIXL, it does not wait. Requests to one listener keep their order."""
        host = host.strip()
        if not host and os.environ.get("NIXL_ETCD_ENDPOINTS", "").strip():
            raise nixlNotFoundError(
                "towline has no plug-in for etcd: give the host and port of an agent's listen "
                "thread, or pass get_agent_metadata() to add_remote_agent()"
            )
        if not host:
            raise nixlInvalidParamError("give the host and port of an agent's listen thread")
        with self._lock:
            self._node = self._node or towline.Node()
            self._connections = {
                place: one for place, one in self._connections.items() if one.busy or not one.lost
            }
            if (host, port) not in self._connections or self._connections[host, port].lost:
                self._connections[host, port] = Connection(self._node, (host, port), retry=True)
            connection = self._connections[host, port]

        def job() -> None:
            use(bytes(connection.peer().call(_CALL, request).wait()))

        what = f"the exchange of metadata with port {port} of {host!r} failed"
        log_failure(what, connection.run(job, waits=True))

    def fetch(self, backend: Backend, host: str, port: int) -> None:
        self._ask(host, port, _FETCH, backend.load)

    def send(self, metadata: bytes, host: str, port: int) -> None:
        self._ask(host, port, _LOAD + metadata)

    def invalidate(self, name: str, host: str, port: int) -> None:
        self._ask(host, port, _INVALIDATE + as_bytes(name))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.drain()
        if self._node:
            with contextlib.suppress(towline.Error):  # Each call's failure has been logged.
                self._node.close().wait()
