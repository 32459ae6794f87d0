"""DLSlime's TCP transport, whose calls differ in detail from those of its RDMA one."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

import towline
from towline import RemoteRegion
from towline.compat.dlslime._endpoint import (
    CHUNKS,
    Assign,
    Chunk,
    Endpoint,
    Move,
    Stream,
    chunk_memory,
)
from towline.compat.dlslime._futures import Future, TcpFuture
from towline.compat.dlslime._pool import RDMAMemoryPool

logger = logging.getLogger("towline")


class TcpMemoryPool:
    """A table of regions. As in DLSlime, no endpoint can be given one."""

    def __init__(self) -> None:
        self._pool = RDMAMemoryPool()
        self._remote_names: list[str] = []

    def register_memory_region(self, addr: int, length: int, name: str) -> int:
        return _register(self._pool, name, addr, length)

    def register_remote_memory_region(
        self, mr_info: Mapping[str, Any], name: str | None = None
    ) -> int:
        name = mr_info.get("name", "") if name is None else name
        if name and name in self._remote_names:
            return self._remote_names.index(name)
        self._remote_names.append(name)
        return len(self._remote_names) - 1

    def get_mr_handle(self, name: str) -> int:
        return self._pool.get_handle(name)

    def mr_info(self) -> dict[str, dict[str, Any]]:
        return self._pool.mr_info()


def _register(pool: RDMAMemoryPool, name: str, address: int, length: int) -> int:
    """Gives -1 for an empty or a known name. A longer region at a known address is a new one."""
    if not isinstance(name, str):
        raise TypeError(f"a memory region's name is a str, not {type(name).__name__}")
    with pool._lock:
        if not name or name in pool._by_name:
            return -1
        known = pool._by_address.get(address)
        if known is not None and pool._by_handle[known].length >= length:
            return pool.register_memory_region(address, length, name)
        return pool._register_once(name, address, 0, length)


class TcpEndpoint(Endpoint):
    """Listens at `ip` and `port`. The settings choose the path, which may be shared memory.

    As in DLSlime, `timeout_ms` has no effect.
    """

    _access_future = TcpFuture

    def __init__(self, ip: str = "0.0.0.0", port: int = 0) -> None:
        self._start_node(RDMAMemoryPool())
        try:
            self._listener = self._host.node.listen((ip, port))
        except (towline.Error, ValueError) as error:
            self.shutdown()
            raise RuntimeError(f"TcpEndpoint: {error}") from error
        self._place = {"host": ip, "port": self._listener.port}

    def register_memory_region(self, name: str, data_ptr: int, offset: int, length: int) -> int:
        return _register(self._pool, name, data_ptr + offset, length)

    def endpoint_info(self) -> dict[str, Any]:
        return {**super().endpoint_info(), **self._place}

    def connect(self, remote_info: Mapping[str, Any]) -> None:
        """Connects, and registers the peer's regions in the order of their names.

        As in DLSlime, a peer that cannot be reached is logged, and is_connected() stays false.
        """
        try:
            if address := remote_info.get("address"):
                self._dial(bytes.fromhex(address))
            else:
                self._dial((remote_info["host"], remote_info["port"]))
        except towline.ConnectError as error:
            logger.warning("cannot connect the TcpEndpoint: %s", error)
            return
        except towline.Error as error:
            raise RuntimeError(f"cannot connect the endpoint: {error}") from error
        for name, info in sorted((remote_info.get("mr_info") or {}).items()):
            self.register_remote_memory_region(name, info)

    def is_connected(self) -> bool:
        return self._peer is not None and not self._down.is_set()

    def send(self, chunk: Chunk, stream: Stream = None, timeout_ms: int = 30_000) -> TcpFuture:
        """Sends `length` bytes at `ptr + offset`. As in DLSlime, no receive takes an empty one."""
        memory = chunk_memory(chunk, stream, with_offset=True)
        if self._peer is None:
            return TcpFuture(self, RuntimeError("the endpoint is not connected"))
        return TcpFuture(self, self._peer.send(memory, space=CHUNKS) if chunk[2] else None)

    def recv(self, chunk: Chunk, stream: Stream = None, exact_size: bool = False) -> TcpFuture:
        memory = chunk_memory(chunk, stream, with_offset=True)
        future = TcpFuture(self, self._source().recv(memory, space=CHUNKS, discard=True))
        future.exact_size = chunk[2] if exact_size else None
        return future

    def read(self, assign: Assign, stream: Stream = None, timeout_ms: int = 30_000) -> Future:
        return self._access(RemoteRegion.read, assign, stream)

    def write(self, assign: Assign, stream: Stream = None, timeout_ms: int = 30_000) -> Future:
        return self._access(RemoteRegion.write, assign, stream)

    def write_with_imm(self, assign: Assign, imm_data: int = 0, stream: Stream = None) -> NoReturn:
        self.imm_recv()

    def imm_recv(self, stream: Stream = None) -> NoReturn:
        raise NotImplementedError("the TCP transport has no immediate data: use send() and recv()")

    def _access(
        self, move: Move, assign: Assign, stream: Stream, notification: bytes | None = None
    ) -> Future:
        if not (rows := list(assign)):
            raise RuntimeError("TcpEndpoint: empty assignment")
        return super()._access(move, rows, stream)
