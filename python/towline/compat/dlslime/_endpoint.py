"""Endpoints: what those of every transport have in common, and the one for RDMA."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import towline
from towline import Op, Peer, RemoteRegion
from towline.compat._losses import print_loss
from towline.compat.dlslime import _obs
from towline.compat.dlslime._futures import Future, ImmRecvFuture, MessageFuture, ReadWriteFuture
from towline.compat.dlslime._order import Block, Rows, SendQueue, Step, batches, in_order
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

FORMAT = 2  # The version of endpoint_info(), and of links' messages.

Assign: TypeAlias = Iterable[Sequence[Any]]
Chunk: TypeAlias = tuple[int, int, int]
Stream: TypeAlias = int | None
Move: TypeAlias = Callable[..., Op[None]]
Access: TypeAlias = tuple[memoryview, RemoteRegion, list[Block]]


class Endpoint:
    """One end of a link. It sends on the connection that it makes, and receives on the other's."""

    _access_future: type[Future] = ReadWriteFuture

    def _set_up(self, pool: RDMAMemoryPool, host: Host) -> None:
        self._pool, self._host = pool, host
        self._peer: Peer | None = None
        self._down = threading.Event()
        self._lock = threading.Lock()
        self._remote_handles: dict[str, int] = {}
        self._targets: dict[int, str] = {}  # For each remote handle, the region to look up.
        self._found: dict[str, RemoteRegion] = {}
        self._queue = SendQueue()

    def _start_node(self, pool: RDMAMemoryPool) -> None:
        """Sets up an endpoint that belongs to no agent, and so has a node of its own."""
        self._set_up(pool, Host())
        pool._attach(self._host)
        self._accepting = self._host.node.accept()
        self._target: object = None
        self._close = weakref.finalize(
            self, _close_dropped, self._host, self._accepting, self._queue
        )

    def register_remote_memory_region(self, name: str | int, mr_info: Mapping[str, Any]) -> int:
        """Gives a handle for an entry of the peer's mr_info(), also before connect()."""
        if "rkey" not in mr_info or "addr" not in mr_info:
            raise RuntimeError("a remote region is a whole entry of the peer's mr_info()")
        return self._remote_handle(region_name(name), by_key(mr_info["rkey"], mr_info["addr"]))

    def mr_info(self) -> dict[str, dict[str, Any]]:
        return self._pool.mr_info()

    def endpoint_info(self) -> dict[str, Any]:
        """What the other side passes to connect(). Whoever has it can reach the memory."""
        return {"mr_info": self.mr_info(), "towline": FORMAT, "address": self._address()}

    def shutdown(self) -> None:
        """Wakes every waiter with a failure. Afterwards the peer cannot touch the memory."""
        self._queue.drain()
        self._pool._detach(self._host)
        try:
            if self._close.detach():
                _close(self._host, self._accepting)
        finally:
            self._down.set()

    def _address(self) -> str:
        try:
            return self._host.node.address.hex()
        except towline.Error as error:
            raise RuntimeError(f"the endpoint cannot be reached: {error}") from error

    def _dial(self, target: bytes | tuple[str, int]) -> None:
        if self._target not in (None, target):
            raise RuntimeError("the endpoint is connected already: make one for each peer")
        self._peer = self._peer or self._host.node.connect(target).wait()
        self._target = target

    def _connected(self) -> Peer:
        if self._peer is None:
            raise RuntimeError("the endpoint is not connected: call connect() first")
        return self._peer

    def _source(self) -> Peer | towline.Node:
        """Prefers the peer to the node, since only a receive from the peer fails at its loss."""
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
            region = self._found[target] = self._look_up(target)
        return region

    def _look_up(self, target: str) -> RemoteRegion:
        return self._connected().region(target).wait()

    def _by_handles(self, local: int, remote: int) -> tuple[Registration, RemoteRegion]:
        if (entry := self._pool._by_handle.get(local)) is None:
            raise RuntimeError(f"local handle {local!r} is not registered")
        if (target := self._targets.get(remote)) is None:
            raise RuntimeError(f"remote handle {remote!r} is not registered for this peer")
        return entry, self._find(target)

    def _access(
        self, move: Move, assign: Assign, stream: Stream, notification: bytes | None = None
    ) -> Future:
        rows, index = [], operator.index
        for row in assign:
            if len(row) != 5 or isinstance(row[0], str):
                raise TypeError(
                    "an assignment by handles is (local handle, remote handle, remote offset, "
                    f"local offset, length), not {row!r}"
                )
            rows.append(((row[0], row[1]), (index(row[3]), index(row[2]), index(row[4]))))
        return self._submit(move, rows, self._by_handles, stream, notification)

    def _submit(
        self,
        move: Move,
        rows: Rows,
        resolve: Callable[[Any, Any], tuple[Registration, RemoteRegion]],
        stream: Stream,
        notification: bytes | None,
    ) -> Future:
        """Checks every row, and only then queues them."""
        self._connected()
        writes = move is RemoteRegion.write
        parts = in_order(rows, writes=writes)
        steps = []
        for part in parts:
            accesses = []
            for pair, blocks in batches(part):
                try:
                    entry, region = resolve(*pair)
                    _check_ranges(entry, region, blocks)
                    memory = entry.memory(stream=stream)
                except towline.Error as error:
                    return self._access_future(self, error)
                accesses.append((memory, region, blocks))
            notify = notification if part is parts[-1] else None
            start = functools.partial(self._start, move, accesses, notify)
            steps.append(Step(start, fences=bool(accesses) and (writes or part is not parts[-1])))
        self._queue.submit(steps)
        return self._access_future(self, steps[-1], self._queue)

    def _start(self, move: Move, accesses: list[Access], notification: bytes | None) -> Op[Any]:
        if notification and not accesses:
            # A send would overtake reads in flight, but an empty write's notification waits.
            if (busy := self._queue.busy_region()) is None:
                return self._connected().send(notification, space=NOTIFICATIONS)
            accesses = [(memoryview(b""), busy, [(0, 0, 0)])]
        ops: list[Op[None]] = []
        for count, (memory, region, blocks) in enumerate(accesses, 1):
            notify = notification if count == len(accesses) else None  # It follows them all.
            ops.append(move(region, memory, blocks=blocks, notify=notify, space=NOTIFICATIONS))
            self._queue.note_access(ops[-1], region)
            if ops[-1].done() and ops[-1].exception():
                break  # No notification may follow a failure.
        return ops[0] if len(ops) == 1 else towline.gather(ops)


class RDMAEndpoint(Endpoint):
    """The hardware arguments are hints: towline chooses the path."""

    def __init__(
        self,
        device_name: str | RDMAMemoryPool | RDMAContext = "",
        ib_port: int = 1,
        link_type: object = "auto",
        num_qp: int = 1,
        worker: object = None,
        *,
        pool: RDMAMemoryPool | None = None,
        context: RDMAContext | None = None,
    ) -> None:
        if isinstance(device_name, RDMAMemoryPool):
            pool = device_name
        self._start_node(pool or RDMAMemoryPool(RDMAContext()))

    def get_pool(self) -> RDMAMemoryPool:
        return self._pool

    def register_memory_region(
        self,
        name: str | int | None = None,
        data_ptr: int | None = None,
        offset: int = 0,
        length: int | None = None,
        *,
        mr_key: int | None = None,
    ) -> int:
        """Registers `length` bytes at `data_ptr + offset`, under `name` or else `mr_key`."""
        if data_ptr is None or length is None:
            raise TypeError("register_memory_region() takes a name, data_ptr, offset and length")
        name = region_name(mr_key if name is None else name)
        return self._pool.register_memory_region(data_ptr + offset, length, name)

    def connect(self, peer_endpoint_info: Mapping[str, Any]) -> None:
        """Connects, and registers the peer's regions in the order of the peer's handles.

        It needs no call by the other side, and may be repeated for the same peer.
        """
        info = peer_endpoint_info
        if not isinstance(info, Mapping) or info.get("towline") != FORMAT:
            raise RuntimeError(
                "connect() takes the dict from the other side's endpoint_info(), and both sides "
                "must run on this version of towline"
            )
        try:
            self._dial(bytes.fromhex(info["address"]))
        except towline.Error as error:
            raise RuntimeError(f"cannot connect the endpoint: {error}") from error
        regions = info.get("mr_info") or {}
        for name in sorted(regions, key=lambda name: (regions[name]["handle"], name)):
            self.register_remote_memory_region(name, regions[name])

    def read(self, assign: Assign, stream: Stream = None) -> Future:
        """`assign`: (local handle, remote handle, remote offset, local offset, length) tuples."""
        return self._access(RemoteRegion.read, assign, stream)

    def write(self, assign: Assign, stream: Stream = None) -> Future:
        return self._access(RemoteRegion.write, assign, stream)

    def write_with_imm(self, assign: Assign, imm_data: int = 0, stream: Stream = None) -> Future:
        """Writes, and after the data sends a notification for the peer's imm_recv()."""
        if not -(1 << 31) <= (number := operator.index(imm_data)) < 1 << 32:
            raise ValueError(f"imm_data must fit in 32 bits, and {imm_data} does not")
        return self._access(RemoteRegion.write, assign, stream, number.to_bytes(8, signed=True))

    def imm_recv(self, stream: Stream = None) -> ImmRecvFuture:
        return ImmRecvFuture(self, self._source().recv(space=NOTIFICATIONS), self._down)

    def send(self, chunk: Chunk, stream_handler: Stream = None) -> MessageFuture:
        """`chunk` is (ptr, offset, length). As in DLSlime, the offset is ignored."""
        op = self._connected().send(chunk_memory(chunk, stream_handler), space=CHUNKS)
        return MessageFuture(self, op)

    def recv(self, chunk: Chunk, stream_handler: Stream = None) -> MessageFuture:
        op = self._source().recv(chunk_memory(chunk, stream_handler), space=CHUNKS, discard=True)
        return MessageFuture(self, op)

    def process(self) -> int:
        """Gives 0, the number of transfers that it has advanced: the node's thread does that."""
        return 0

    def _submit(
        self,
        move: Move,
        rows: Rows,
        resolve: Callable[[Any, Any], tuple[Registration, RemoteRegion]],
        stream: Stream,
        notification: bytes | None,
    ) -> Future:
        future = super()._submit(move, rows, resolve, stream, notification)
        if _obs.ENABLED:
            op = "write_with_imm" if notification else move.__name__
            last = future._work if isinstance(future._work, Step) else None
            device = self._connected().transports[0][1]
            _obs.record(device, op, [block[2] for _, block in rows], last)
        return future


class RDMAWorker:
    """Stands for DLSlime's polling thread. Each node has its own thread, so this holds nothing."""

    def __init__(self, dev_name: str | int = "", id: int = 0, *, socket_id: int = 0) -> None:
        pass

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def add_endpoint(self, endpoint: RDMAEndpoint) -> int:
        return 0


def _check_ranges(entry: Registration, region: RemoteRegion, blocks: list[Block]) -> None:
    here, there = entry.length, region.size
    for local, remote, length in blocks:
        if not (length >= 0 and 0 <= local <= here - length and 0 <= remote <= there - length):
            raise RuntimeError(
                f"{length} bytes at local offset {local} and remote offset {remote} are out of "
                f"range: the local region {entry.name!r} has {here} bytes, the remote one {there}"
            )


def chunk_memory(chunk: Chunk, stream: Stream, *, with_offset: bool = False) -> memoryview:
    if len(chunk) != 3:
        raise TypeError(f"a chunk is one tuple (ptr, offset, length), not {chunk!r}")
    return towline.buffer(chunk[0] + (chunk[1] if with_offset else 0), chunk[2], stream=stream)


def _close(host: Host, accepting: Op[Peer]) -> None:
    try:
        host.close()
    finally:
        with contextlib.suppress(towline.Error):
            accepting.wait()  # A failure that nobody reads would be logged.


def _close_dropped(host: Host, accepting: Op[Peer], queue: SendQueue) -> None:
    queue.drain()  # At exit this also runs for an endpoint that is still in use.
    try:
        _close(host, accepting)
    except RuntimeError as error:
        print_loss(error)
