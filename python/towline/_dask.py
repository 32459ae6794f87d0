"""Dask's comm backend for towline:// addresses. Dask finds it through an entry point.

A message of Dask's is a list of frames. It travels as a head, and then each large frame by itself,
out of the sender's memory and into memory of its own, so that Dask can free one array of many.

    the version and the number of frames (4 bytes each), the size of each frame (8 bytes each),
    and then the small frames

As over tcp://, a write ends once the message is queued, and borrows its frames until they have
gone. A large one goes when it is read, or when its writer closes: the other side then reads ahead.

Dask unpickles what it reads, so a peer that is not trusted gets no comm.
"""

import asyncio
import atexit
import contextlib
import functools
import logging
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import towline

try:
    from distributed.client import _close_global_client
    from distributed.comm import core
    from distributed.comm.addressing import parse_host_port, unparse_host_port
    from distributed.comm.tcp import BaseTCPBackend
    from distributed.comm.utils import from_frames, to_frames
    from distributed.deploy.spec import close_clusters
except ImportError as error:
    raise ImportError("towline:// needs Dask: pip install 'towline[dask]'") from error

SCHEME = "towline://"
VERSION = 1
HEAD, FRAME, CLOSING = 0, 1, 2  # Tags.
LARGE = 32 << 10  # From this size on, a frame is not copied into the head.
READ_AHEAD = 64 << 20  # The most bytes that a comm takes from a closing writer before a read.
UNTRUSTED = (
    "Dask runs what a peer sends, so it must be trusted, which allow_anyone does not make it. "
    "Set the same TOWLINE_TOKEN for the scheduler, the workers and the clients"
)
WILDCARDS = ("", "0.0.0.0", "::")

logger = logging.getLogger("towline")

# Dask loads this module late, so its own handlers would run after towline has closed every node.
# They must not run in a forked child, where they would close the parent's clusters.
atexit.register(close_clusters)
atexit.register(_close_global_client)


def send_frames(peer: towline.Peer, frames: Sequence[Any]) -> towline.Op[list[None]]:
    sizes = [memoryview(frame).nbytes for frame in frames]
    head = [struct.pack(f"<II{len(sizes)}Q", VERSION, len(sizes), *sizes)]
    large: list[Any] = []
    for frame, size in zip(frames, sizes, strict=True):
        (head if size < LARGE else large).append(frame)
    sends = [peer.send(b"".join(head), tag=HEAD)]
    return towline.gather(sends + [peer.send(frame, tag=FRAME) for frame in large])


class Inbox:
    """A peer's messages. Once the peer is closing, they are received before they are asked for, as
    a socket's buffer would take them. That needs no event loop."""

    def __init__(self, peer: towline.Peer) -> None:
        self._peer = peer
        self._lock = threading.Lock()  # Receives of one tag must be posted in order.
        self._early: dict[int, deque[tuple[towline.Op[towline.Message], int]]] = {
            HEAD: deque(),
            FRAME: deque(),
        }
        self._room = 0  # In bytes. There is none until the peer is closing.
        peer.recv(tag=CLOSING).on_done(self._on_closing)

    def receive(self, tag: int) -> towline.Op[towline.Message]:
        with self._lock:
            if self._early[tag]:
                op, size = self._early[tag].popleft()
                self._room += size
            else:
                op = self._peer.recv(tag=tag)
            self._read_ahead()
        return op

    def is_empty(self) -> bool:
        with self._lock:
            return not self._early[HEAD] and self._peer.probe(tag=HEAD) is None

    def _on_closing(self, notice: towline.Op[towline.Message]) -> None:
        if notice.exception() is None:
            with self._lock, contextlib.suppress(towline.Closed):
                self._room = READ_AHEAD
                self._read_ahead()

    def _read_ahead(self) -> None:
        for tag, early in self._early.items():
            while self._room and (found := self._peer.probe(tag=tag)) and found.size <= self._room:
                early.append((op := self._peer.recv(tag=tag), found.size))
                op.on_done(towline.Op.exception)  # The read reports a failure, if there is a read.
                self._room -= found.size


async def receive_frames(inbox: Inbox) -> list[Any]:
    head = (await inbox.receive(HEAD)).data
    version, count = struct.unpack_from("<II", head)
    if version != VERSION:
        raise towline.Mismatch(
            f"the peer's Dask backend has version {version}, and ours {VERSION}: install the same "
            "towline on both sides"
        )
    frames: list[Any] = []
    receives = {}
    end = 8 + 8 * count
    for index, size in enumerate(struct.unpack_from(f"<{count}Q", head, 8)):
        if size < LARGE:
            frames.append(bytearray(head[end : end + size]))
            end += size
        else:
            frames.append(None)
            receives[index] = inbox.receive(FRAME)
    if receives:
        for index, message in zip(receives, await towline.gather(receives.values()), strict=True):
            frames[index] = message.data
    return frames


def let_go(peer: towline.Peer, writes: Sequence[towline.Op[Any]] = ()) -> None:
    """Like closing a socket: nothing waits, and what was written can still be read."""
    with contextlib.suppress(towline.Closed):  # At exit, or in a forked child.
        last = [peer.send(b"", tag=CLOSING), peer.flush(keep=True)] if writes else []
        for op in (*writes, *last, peer.close()):
            op.on_done(towline.Op.exception)


async def discard_messages(peer: towline.Peer) -> None:
    with contextlib.suppress(towline.Error):
        while True:
            await peer.recv()


class Comm(core.Comm):
    def __init__(self, peer: towline.Peer, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._peer, self._inbox = peer, Inbox(peer)
        self._local_addr = f"{SCHEME}{peer.local_address}"  # Dask's connect() reads these two.
        self._peer_addr = f"{SCHEME}{peer.remote_address}"
        self._writes: deque[towline.Op[Any]] = deque()  # Those not yet seen to have ended.
        self._let_go = weakref.finalize(self, let_go, peer, self._writes)
        self._let_go.atexit = False
        self._failed = False  # A read or a write has raised.
        self._closing = False

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        return {"transports": self._peer.transports}

    async def read(self, deserializers: object = None) -> Any:
        self._refuse_if_closing()
        with self._whole_or_closed():
            frames = await receive_frames(self._inbox)
        self._refuse_if_closing()  # close() may have discarded some of the message's frames.
        try:
            return await from_frames(
                frames,
                deserialize=self.deserialize,
                deserializers=deserializers,
                allow_offload=self.allow_offload,
            )
        except EOFError as error:
            self.abort()
            raise core.CommClosedError(f"in {self!r}: a message was cut short") from error

    async def write(self, msg: Any, serializers: object = None, on_error: str = "message") -> int:
        context = {"sender": self.local_info, "recipient": self.remote_info}
        # Shards would have to be joined again by a copy. Only compressors need them.
        whole = not self.handshake_options.get("compression")
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context=context | self.handshake_options,
            frame_split_size=sys.maxsize if whole else None,
        )
        self._refuse_if_closing()
        with self._whole_or_closed(unless=towline.PeerLost):  # Its last words can still be read.
            self._writes.append(send_frames(self._peer, frames))
            while self._writes and self._writes[0].done():
                self._writes.popleft().result()
        return sum(memoryview(frame).nbytes for frame in frames)

    def _refuse_if_closing(self) -> None:
        if self._closing:
            raise core.CommClosedError(f"in {self!r}: it was closed on this side")

    @contextlib.contextmanager
    def _whole_or_closed(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """After part of a message, the next could not be told from its rest."""
        try:
            yield
        except BaseException as error:
            self._failed = True
            if not isinstance(error, unless):
                self.abort()
            if isinstance(error, towline.Error):
                raise core.CommClosedError(f"in {self!r}: {error}") from error
            raise

    async def close(self) -> None:
        """Raises if what was written may not have arrived, unless a read or a write has."""
        reported, self._closing = self._failed, True
        try:
            if self._writes and self._let_go.alive:
                await self._finish_writes()
            await (self._peer.close() if self._let_go.detach() else self._peer.closed())
        except (towline.PeerLost, towline.Timeout) as error:
            if not reported:
                raise core.CommClosedError(f"in {self!r}: {error}") from error
        finally:
            self.abort()

    async def _finish_writes(self) -> None:
        """Discards what arrives meanwhile, since the other side may be waiting here too."""
        discarding = asyncio.create_task(discard_messages(self._peer))
        try:
            if not all(write.done() for write in self._writes):
                self._writes.append(self._peer.send(b"", tag=CLOSING))
            for write in list(self._writes):
                with contextlib.suppress(towline.PeerClosed, towline.Closed):
                    await write
        finally:
            discarding.cancel()

    def abort(self) -> None:
        self._closing = True
        self._let_go()

    def closed(self) -> bool:
        return self._closing or (not self._peer.alive and self._inbox.is_empty())


def refuse_encryption(address: str, options: dict[str, Any]) -> None:
    if options.get("require_encryption"):
        raise RuntimeError(
            f"Dask's configuration requires TLS with certificates, and {SCHEME}{address} checks "
            "none: use tls://, or set TOWLINE_ENCRYPT=1 in place of require-encryption"
        )


@functools.cache
def calling_node(_process: int) -> towline.Node:
    """One for all of a process's calls. A forked child cannot use its parent's."""
    return towline.Node()


class Connector(core.Connector):
    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> Comm:
        refuse_encryption(address, options)
        try:
            # Dask sets the time limit, and tries again after an OSError that is not fatal.
            peer = await calling_node(os.getpid()).connect(parse_host_port(address), timeout=None)
        except (towline.AuthError, towline.Unsupported) as error:
            raise core.FatalCommClosedError(str(error)) from error
        except towline.Error as error:
            raise core.CommClosedError(str(error)) from error
        if not peer.trusted:
            let_go(peer)
            raise core.FatalCommClosedError(f"{SCHEME}{address} is not trusted. {UNTRUSTED}")
        return Comm(peer, deserialize)


class Listener(core.BaseListener):
    """It has a node of its own, which lasts as long as it or one of its comms."""

    prefix = SCHEME

    def __init__(
        self,
        address: str,
        handler: Callable[[Comm], Awaitable[None] | None],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        refuse_encryption(address, options)
        self._host, self._port = parse_host_port(address, default_port)
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host
        self._listener: towline.Listener | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._node = towline.Node()
        # If the error's errno is EADDRINUSE, Dask tries the next port of its range.
        self._listener = self._node.listen((self._host, self._port))
        bound, self._port = parse_host_port(self._listener.local_address)
        self._contact = self._listener.host, self._listener.port
        if self._host not in WILDCARDS:
            self._host = bound  # No longer a name.
        self._accepting = asyncio.create_task(self._accept())
        self._accepting.add_done_callback(self._reject)

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()
            self._accepting.cancel()

    async def _accept(self) -> None:
        with contextlib.suppress(towline.Closed):  # At exit.
            while True:
                task = asyncio.create_task(self._serve(await self._node.accept()))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _reject(self, _task: object) -> None:
        """Dask's handshake has no time limit, so a caller left waiting would wait for ever."""
        with contextlib.suppress(towline.Closed):
            for _ in range(self._node.stats()["unaccepted_peers"]):
                let_go(self._node.accept().wait())

    async def _serve(self, peer: towline.Peer) -> None:
        if not self._listener:
            let_go(peer)
            return
        if not peer.trusted:
            logger.warning("refused %s, which is not trusted. %s", peer.remote_address, UNTRUSTED)
            let_go(peer)
            return
        comm = Comm(peer, self._deserialize)
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except core.CommClosedError as error:
            logger.info("%s left during Dask's handshake: %s", peer.remote_address, error)
            return
        if handling := self._handler(comm):
            await handling

    def get_host_port(self) -> tuple[str, int]:
        return self._host or "0.0.0.0", self._port

    @property
    def listen_address(self) -> str:
        return f"{SCHEME}{unparse_host_port(*self.get_host_port())}"

    @property
    def contact_address(self) -> str:
        host, port = self._contact
        if self._host in WILDCARDS and not os.environ.get("TOWLINE_ADVERTISE", "").strip():
            host = self._default_host or host
        return f"{SCHEME}{unparse_host_port(host, port)}"


class Backend(BaseTCPBackend):
    """Addresses are a host and a port, as for tcp://."""

    _connector_class = Connector
    _listener_class = Listener
