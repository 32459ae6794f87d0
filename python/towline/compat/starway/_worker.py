"""What a server and a client have in common: a node, its receives, its flush and its close."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import towline
from towline.compat._settings import node_options
from towline.compat.starway._buffers import incoming, outgoing
from towline.compat.starway._outcome import (
    Loop,
    OnFailure,
    OpFuture,
    UnflushedCloseFuture,
    call_back,
    check_callable,
)


def new_future(loop: Loop, kind: type[OpFuture] = OpFuture) -> OpFuture:
    """Call this before starting the op, so that a call without a loop starts nothing."""
    return kind(loop=loop or asyncio.get_running_loop())


def start_send(peer: towline.Peer, buffer: Any, tag: int) -> towline.Op[None]:
    try:
        return peer.send(outgoing(buffer), tag=tag)
    except ValueError as error:
        raise TypeError(str(error)) from None


def estimate(peer: towline.Peer, size: int) -> float:
    try:
        return peer.estimate(size)
    except ValueError as error:
        raise TypeError(str(error)) from None


def _close_dropped(node: towline.Node) -> None:
    with contextlib.suppress(towline.Error):  # A forked child may not use its parent's node.
        node.close()


class Worker:
    def __init__(self) -> None:
        self._started = False
        self._flushed = False
        self._node: towline.Node | None = None  # Only while running.

    def _new_node(self) -> towline.Node:
        node = towline.Node(**node_options())
        # Pending ops would keep the node, and so its port, for good. At exit, towline closes it.
        weakref.finalize(self, _close_dropped, node).atexit = False
        return node

    def _running(self) -> towline.Node:
        if self._node is None:
            state = "is closed, or has not connected" if self._started else "was not started"
            raise RuntimeError(f"{type(self).__name__}: not running: it {state}")
        return self._node

    def _start_recv(self, buffer: Any, tag: int, mask: int) -> towline.Op[towline.Message]:
        node = self._node or self._running()
        if tag is None or mask is None:
            raise TypeError("tag and tag_mask must be integers: a tag_mask of 0 matches any tag")
        try:
            return node.recv(incoming(buffer), tag=tag, mask=mask, discard=True)
        except ValueError as error:
            raise TypeError(str(error)) from None

    def _start_flush(self, scope: towline.Node | towline.Peer) -> towline.Op[None]:
        """As in UCX, a flush waits for no receive. The close then waits for large messages."""
        self._flushed = True
        return scope.flush(keep=True)

    def get_worker_address(self) -> bytes:
        if self._node is None:
            raise RuntimeError(f"{type(self).__name__}: worker address not ready: not running")
        return self._node.address

    def arecv(
        self, buffer: Any, tag: int, tag_mask: int, loop: Loop = None
    ) -> asyncio.Future[tuple[int, int]]:
        """Receives from any sender; the future gives (sender_tag, length)."""
        future = new_future(loop)
        future.op = self._start_recv(buffer, tag, tag_mask)
        return future

    def recv(
        self,
        buffer: Any,
        tag: int,
        tag_mask: int,
        done_callback: Callable[[int, int], object],
        fail_callback: OnFailure,
    ) -> None:
        check_callable(done_callback, fail_callback)
        call_back(self._start_recv(buffer, tag, tag_mask), done_callback, fail_callback)

    def aflush(self, loop: Loop = None) -> asyncio.Future[None]:
        future = new_future(loop)
        future.op = self._start_flush(self._running())
        return future

    def flush(self, done_callback: Callable[[], object], fail_callback: OnFailure) -> None:
        check_callable(done_callback, fail_callback)
        call_back(self._start_flush(self._running()), done_callback, fail_callback)

    def aclose(self, loop: Loop = None) -> asyncio.Future[None]:
        future = new_future(loop, OpFuture if self._flushed else UnflushedCloseFuture)
        future.op = self._running().close()
        self._node = None
        return future
