"""One end of a link: reads, writes, notifications and sends."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import towline
from towline import Op, Peer, RemoteRegion
from towline.compat._losses import print_loss
from towline.compat.dlslime._futures import ImmRecvFuture, MessageFuture, ReadWriteFuture
from towline.compat.dlslime._order import Block, InFlight, Rows, batches, ends_with_flag
from towline.compat.dlslime._pool import (
    Host,
    RDMAContext,
    RDMAMemoryPool,
    Registration,
    by_key,
    region_name,
)

# The spaces of a link's messages.
CHUNKS, NOTIFICATIONS, CONTROL, REQUESTS, REPLIES = range(5)

FORMAT = 1  # Of endpoint_info(), and of what links carry.

Assign: TypeAlias = Iterable[Sequence[Any]]
Chunk: TypeAlias = tuple[int, int, int]
Stream: TypeAlias = int | None


class RDMAEndpoint:
    """A node of its own. It sends on the connection that it makes, and receives on the other's.

    The hardware arguments are hints: towline chooses the path.
    """

    def __init__(
        self,
        device_name: str | RDMAMemoryPool | RDMAContext = "",
        ib_port: int = 1,
        link_type: object = "RoCE",
        num_qp: int = 1,
        worker: object = None,
        *,
        pool: RDMAMemoryPool | None = None,
        context: RDMAContext | None = None,
    ) -> None:
        if isinstance(device_name, RDMAMemoryPool):
            pool = device_name
        self._set_up(pool or RDMAMemoryPool(), Host())
        self._pool._attach(self._host)
        self._accepting = self._host.node.accept()
        self._called: str | None = None
        self._close = weakref.finalize(self, _close_dropped, self._host, self._accepting)

    def _set_up(self, pool: RDMAMemoryPool, host: Host) -> None:
        self._pool, self._host = pool, host
        self._peer: Peer | None = None
        self._down = threading.Event()
        self._lock = threading.Lock()
        self._remote_handles: dict[str, int] = {}
        self._targets: dict[int, str] = {}  # For each remote handle, the region to look up.
        self._found: dict[str, RemoteRegion] = {}
        self._in_flight = InFlight()

    def register_memory_region(
        self, name: str | int, data_ptr: int, offset: int, length: int
    ) -> int:
        """Registers `length` bytes at `data_ptr + offset`."""
        return self._pool.register_memory_region(data_ptr + offset, length, region_name(name))

    def register_remote_memory_region(self, name: str | int, info: Mapping[str, Any]) -> int:
        """Gives a handle for an entry of the peer's mr_info(), also before connect()."""
        return self._remote_handle(region_name(name), by_key(operator.index(info["rkey"])))

    def mr_info(self) -> dict[str, dict[str, Any]]:
        return self._pool.mr_info()

    def endpoint_info(self) -> dict[str, Any]:
        """What the other side passes to connect(). Whoever has it can reach the memory."""
        try:
            address = self._host.node.address.hex()
        except towline.Error as error:
            raise RuntimeError(f"the endpoint cannot be reached: {error}") from error
        return {"mr_info": self.mr_info(), "towline": FORMAT, "address": address}

    def connect(self, peer_endpoint_info: Mapping[str, Any]) -> None:
        """Needs no call by the other side. A repeat with the same peer does nothing."""
        info = peer_endpoint_info
        if not isinstance(info, Mapping) or info.get("towline") != FORMAT:
            raise RuntimeError(
                "connect() takes the dict from the other side's endpoint_info(), and both sides "
                "must run on this version of towline"
            )
        if self._called not in (None, info["address"]):
            raise RuntimeError("the endpoint is connected already: make one for each peer")
        try:
            self._peer = (
                self._peer or self._host.node.connect(bytes.fromhex(info["address"])).wait()
            )
        except towline.Error as error:
            raise RuntimeError(f"cannot connect the endpoint: {error}") from error
        self._called = info["address"]

    def read(self, assign: Assign, stream: Stream = None) -> ReadWriteFuture:
        """`assign`: (local handle, remote handle, remote offset, local offset, length) tuples."""
        return self._access(RemoteRegion.read, assign, stream)

    def write(self, assign: Assign, stream: Stream = None) -> ReadWriteFuture:
        return self._access(RemoteRegion.write, assign, stream)

    def write_with_imm(
        self, assign: Assign, imm_data: int = 0, stream: Stream = None
    ) -> ReadWriteFuture:
        """A write, and after its data a notification for the peer's imm_recv()."""
        if not -(1 << 31) <= (number := operator.index(imm_data)) < 1 << 32:
            raise ValueError(f"imm_data must fit in 32 bits, and {imm_data} does not")
        return self._access(RemoteRegion.write, assign, stream, number.to_bytes(8, signed=True))

    def imm_recv(self, stream: Stream = None) -> ImmRecvFuture:
        return ImmRecvFuture(self, self._source().recv(space=NOTIFICATIONS), self._down)

    def send(self, chunk: Chunk, stream_handler: Stream = None) -> MessageFuture:
        """`chunk` is (ptr, offset, length). As in DLSlime, the offset is ignored."""
        op = self._connected().send(_memory(chunk, stream_handler), space=CHUNKS)
        return MessageFuture(self, op)

    def recv(self, chunk: Chunk, stream_handler: Stream = None) -> MessageFuture:
        op = self._source().recv(_memory(chunk, stream_handler), space=CHUNKS, discard=True)
        return MessageFuture(self, op)

    def shutdown(self) -> None:
        """Wakes every waiter with a failure. Afterwards the peer cannot touch the memory."""
        self._pool._detach(self._host)
        try:
            if self._close.detach():
                _close(self._host, self._accepting)
        finally:
            self._down.set()

    def _connected(self) -> Peer:
        if self._peer is None:
            raise RuntimeError("the endpoint is not connected: call connect() first")
        return self._peer

    def _source(self) -> Peer | towline.Node:
        """The peer if it has come, since only a receive from it ends with its loss."""
        if self._accepting.done() and self._accepting.exception() is None:
            return self._accepting.result()
        return self._host.node

    def _remote_handle(self, name: str, target: str) -> int:
        with self._lock:
            handle = self._remote_handles.setdefault(name, len(self._remote_handles))
            if (before := self._targets.get(handle, target)) != target:
                self._found.pop(before, None)
            self._targets[handle] = target
        return handle

    def _find(self, target: str) -> RemoteRegion:
        if (region := self._found.get(target)) is None:
            region = self._found[target] = self._connected().region(target).wait()
        return region

    def _by_handles(self, local: int, remote: int) -> tuple[Registration, RemoteRegion]:
        if (entry := self._pool._by_handle.get(local)) is None:
            raise RuntimeError(f"local handle {local!r} is not registered")
        if (target := self._targets.get(remote)) is None:
            raise RuntimeError(f"remote handle {remote!r} is not registered for this peer")
        return entry, self._find(target)

    def _access(
        self,
        move: Callable[..., Op[None]],
        assign: Assign,
        stream: Stream,
        notification: bytes | None = None,
    ) -> ReadWriteFuture:
        rows = []
        for row in assign:
            if len(row) != 5 or isinstance(row[0], str):
                raise TypeError(
                    "an assignment by handles is (local handle, remote handle, remote offset, "
                    f"local offset, length), not {row!r}"
                )
            rows.append(((row[0], row[1]), (row[3], row[2], row[4])))
        return self._start(move, rows, self._by_handles, stream, notification)

    def _start(
        self,
        move: Callable[..., Op[None]],
        rows: Rows,
        resolve: Callable[[Any, Any], tuple[Registration, RemoteRegion]],
        stream: Stream,
        notification: bytes | None,
    ) -> ReadWriteFuture:
        """All rows are checked before any moves."""
        peer, writes = self._connected(), move is RemoteRegion.write
        flagged = writes and ends_with_flag(rows)
        parts = batches(rows[:-1]) + batches(rows[-1:]) if flagged else batches(rows)
        ops: list[Op[None]] = []
        try:
            accesses = [(*resolve(*pair), blocks) for pair, blocks in parts]
            for entry, region, blocks in accesses:
                _check_ranges(entry, region, blocks)
            for count, (entry, region, blocks) in enumerate(accesses, 1):
                memory = towline.buffer(entry.address, entry.length, stream=stream)
                last = count == len(accesses)
                if count == 1:
                    self._in_flight.wait_for_writes()
                elif last and flagged:
                    towline.gather(ops).wait()
                notify = notification if last else None  # It follows the earlier ones too.
                ops.append(move(region, memory, blocks=blocks, notify=notify, space=NOTIFICATIONS))
                self._in_flight.add(ops[-1], region, writes=writes)
                if ops[-1].done() and ops[-1].exception():
                    break  # No notification may follow.
        except towline.Error as error:
            return ReadWriteFuture(self, error)
        if notification and not ops:
            ops.append(self._notify(peer, notification))
        return ReadWriteFuture(self, ops[0] if len(ops) == 1 else towline.gather(ops))

    def _notify(self, peer: Peer, notification: bytes) -> Op[None]:
        """A send would overtake accesses in flight, but an empty write's notification waits."""
        if (region := self._in_flight.busy_region()) is None:
            return peer.send(notification, space=NOTIFICATIONS)
        op = region.write(b"", notify=notification, space=NOTIFICATIONS)
        self._in_flight.add(op, region, writes=False)
        return op


def _check_ranges(entry: Registration, region: RemoteRegion, blocks: list[Block]) -> None:
    here, there = entry.length, region.size
    for local, remote, length in blocks:
        if not (length >= 0 and 0 <= local <= here - length and 0 <= remote <= there - length):
            raise RuntimeError(
                f"{length} bytes at local offset {local} and remote offset {remote} are out of "
                f"range: the local region {entry.name!r} has {here} bytes, the remote one {there}"
            )


def _memory(chunk: Chunk, stream: Stream) -> memoryview:
    if len(chunk) != 3:
        raise TypeError(f"a chunk is one tuple (ptr, offset, length), not {chunk!r}")
    return towline.buffer(chunk[0], chunk[2], stream=stream)


def _close(host: Host, accepting: Op[Peer]) -> None:
    try:
        host.close()
    finally:
        with contextlib.suppress(towline.Error):
            accepting.wait()  # Or its failure would be logged.


def _close_dropped(host: Host, accepting: Op[Peer]) -> None:
    try:
        _close(host, accepting)
    except RuntimeError as error:
        print_loss(error)
