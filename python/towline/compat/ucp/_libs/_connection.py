"""The state of an endpoint: its peer, once connected, and the receives that fail with it."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import towline
from towline import Op, Peer
from towline.compat._losses import print_loss
from towline.compat.ucp._libs._am_receiver import SPACE, AmReceiver
from towline.compat.ucp._libs._request import Function, UCXRequest, call
from towline.compat.ucp._libs._worker_state import CLOSE_TIMEOUT, WorkerState
from towline.compat.ucp._libs.exceptions import (
    UCXBaseException,
    UCXCanceled,
    UCXCloseError,
    UCXConnectionReset,
    UCXError,
    UCXNotConnected,
)

Start: TypeAlias = Callable[[Peer], Op[None]]


class Connection:
    """`remote_id` is that of the worker whose address it was made from, and otherwise 0."""

    def __init__(
        self, state: WorkerState, peer: Peer | Op[Peer], error_handling: bool, remote_id: int = 0
    ) -> None:
        self.state, self.remote_id = state, remote_id
        self.own_id = state.id if remote_id else 0
        self.peer: Peer | None = None
        self.opening: Op[Peer] | None = None
        self.backlog: list[Callable[[], object]] = []  # Runs once `opening` has ended.
        self.am_receiver = AmReceiver(state, self._lose)
        self.receives: set[Op[towline.Message]] = set()
        self.ended = False  # Either side has closed, and the program may know it.
        self.closed = False
        self.reported = False  # A call or a callback has given the program the peer's loss.
        self.on_close: Function | None = None
        self.access_error: Exception | None = None  # Of a put or get that has no callback.
        self._accesses: set[Op[None]] = set()
        self._error_handling = error_handling
        self._sends: dict[Op[None], float] = {}  # Those still to end, and when each began.
        self.loss: Exception | None = None  # A copy: a traceback would hold the endpoint.
        state.connections.add(self)
        if isinstance(peer, Peer):
            self._adopt(peer)
        else:
            self.opening = peer
            state.watch(peer, self.opened)

    def opened(self, op: Op[Peer]) -> None:
        if self.opening is None:
            return
        self.opening = None
        self.state.unwatch(op)
        error = op.exception()
        if error is None:
            self._adopt(op.result())
        self.loss = copy.copy(error)
        backlog, self.backlog = self.backlog, []
        for work in backlog:
            work()
        if error:
            self._lose(error)

    def error(self, name: str = "Endpoint", cause: Exception | None = None) -> UCXBaseException:
        """Returns the error for a send that failed with `cause`, or for an ended connection."""
        cause = cause or self.loss
        self.note_reported(cause)
        match cause:
            case None:
                return UCXCloseError(f"<{name}>: Endpoint closed")
            case towline.Cancelled() | towline.Closed():
                return UCXCanceled(f"<{name}>: {cause}")
            case towline.ConnectError() if not self.remote_id:
                return UCXNotConnected(f"<{name}>: Endpoint is not connected: {cause}")
            case towline.NotFound():
                return UCXError(f"<{name}>: the peer has no mapped memory with that rkey")
            case towline.AccessDenied():
                return UCXError(f"<{name}>: the peer's memory is a read-only buffer")
            case towline.PeerLost() if not self.remote_id:
                return UCXConnectionReset(f"<{name}>: Connection reset by remote peer: {cause}")
            case towline.PeerLost() | towline.Timeout():
                return UCXError(f"<{name}>: Endpoint timeout: {cause}")
        return UCXError(f"<{name}>: Destination is unreachable: {cause}")

    def note_reported(self, cause: Exception | None) -> None:
        """Records that the program has seen the peer's loss, unless this side closed first."""
        self.reported |= isinstance(cause, towline.PeerLost) and not self.closed

    def unreported_loss(self) -> UCXBaseException | None:
        """Gives, once, the error for messages that a lost peer may lack."""
        if self.reported or self.peer is None or self.peer.alive:
            return None
        cause = self.peer.flush().exception()  # With the peer gone, it has ended.
        return self.error("flush", cause) if cause else None

    def follow(self, op: Op[None], request: UCXRequest, handle: object) -> None:
        """Ends the request with the op, and keeps the endpoint from being collected until then."""

        def end(op: Op[None], handle: object = handle) -> None:
            del self._sends[op]
            self._accesses.discard(op)
            error = op.exception()
            request._end(error and self.error(request.info["name"], error))

        self._sends[op] = time.monotonic()
        self.state.watch(op, end)

    def follow_access(self, op: Op[None], request: UCXRequest, handle: object) -> None:
        self._accesses.add(op)
        self.follow(op, request, handle)

    def finish_accesses(self) -> None:
        """Waits for puts and gets, which need no call by the peer. Raises an unreported error."""
        for op in list(self._accesses):
            with contextlib.suppress(towline.Error):
                op.wait()
        if self._accesses:
            self.state.dispatch()
        error, self.access_error = self.access_error, None
        if error:
            raise error

    def postpone(self, start: Start, request: UCXRequest, handle: object) -> None:
        """Starts a send or a flush for which there is no peer yet."""

        def work() -> None:
            try:
                if self.peer is None:
                    raise self.error(request.info["name"])
                self.follow(start(self.peer), request, handle)
            except Exception as error:
                self.state.later(lambda error=error: request._end(error))  # type: ignore[misc]

        if self.opening:
            self.backlog.append(work)
        else:
            work()

    def expect_receive(self) -> None:
        if self.closed:
            raise self.error()
        if self.ended:
            self.state.note_failed(self)

    def cancel_receives(self) -> int:
        receives, self.receives = self.receives, set()
        count = sum(op.cancel() for op in receives) + self.am_receiver.cancel_waiters()
        if count:
            self.note_reported(self.loss)
        return count

    def close(self, timeout: float | None = None) -> None:
        """Returns once the peer has what was sent, and raises if it may not.

        After `timeout`, the node goes on with the close, and reports its failure.
        """
        if self.closed:
            return
        if opening := self.opening:
            with contextlib.suppress(towline.Error):
                towline.gather([opening], timeout=timeout).wait()
            self.opened(opening)
        self._linger()
        with contextlib.suppress(towline.Error):
            if flush := self.start_last_flush(hurried=timeout is not None):
                flush.wait()
        closing = self.start_closing()
        if closing is None or self.peer is None:
            return
        # A worker stops receiving from us once its own connection has ended, which closing our node
        # brings about. So our messages must have arrived by then.
        if self.remote_id and self.peer.stats()["messages_sent"]:
            timeout = None
        with contextlib.suppress(towline.Error):
            self.peer.closed(timeout=timeout).wait()
            closing.wait()  # Another thread may have ended the one op, and not yet the other.
        self.finish_closing(closing)

    def abandon(self, timeout: float | None = None) -> None:
        """Closes, and prints a failure, for callers that cannot raise it."""
        try:
            self.close(timeout)
        except UCXBaseException as error:
            print_loss(error)

    def finish_closing(self, closing: Op[None]) -> None:
        """Drops what has come during the close, and raises if that has failed."""
        self._drop_active_messages()
        cause = closing.exception() if closing.done() else None
        if isinstance(cause, towline.PeerLost | towline.Timeout) and not self.reported:
            raise self.error("close", cause)

    def _linger(self) -> None:
        """Gives the peer a moment to take large sends, which closing would cancel.

        It counts from each send's start, so that closing many endpoints costs it only once. An op's
        own timeout will not do: that cancels, and a cancel can wait long for a stopped peer.
        """
        for op, began in list(self._sends.items()):
            if not op.done() and (left := began + CLOSE_TIMEOUT - time.monotonic()) > 0:
                ended = threading.Event()
                op.on_done(lambda _, ended=ended: ended.set())  # type: ignore[misc]
                ended.wait(left)

    def start_last_flush(self, *, hurried: bool = False) -> Op[None] | None:
        """Starts a flush, during which the peer's posted receives can match large sends."""
        timeout = CLOSE_TIMEOUT if hurried else self.state.node.peer_timeout
        return self.peer.flush(timeout=timeout) if self.peer and self.peer.alive else None

    def start_closing(self) -> Op[None] | None:
        if self.closed:
            return None
        self.closed = self.ended = True
        self.state.connections.discard(self)
        self.state.failed.discard(self)
        self.am_receiver.stop()
        closing = None
        if self.peer:
            closing = self.peer.close(keep=True)  # Tags belong to the worker.
        self._drop_active_messages()
        if self.remote_id and self.peer:
            self._peer_closed.cancel()
        self.cancel_receives()
        self.announce_end()
        return closing

    def _drop_active_messages(self) -> None:
        while self.peer and self.peer.probe(space=SPACE):
            self.peer.recv(bytearray(), space=SPACE, discard=True).exception()

    def announce_end(self) -> None:
        function, self.on_close = self.on_close, None
        if function is not None:
            call(function, ())

    def _adopt(self, peer: Peer) -> None:
        self.peer = peer
        self.am_receiver.start(self.state.node if self.remote_id else peer, self.remote_id)
        if self.remote_id:
            self._peer_closed = peer.closed()
            self.state.watch(self._peer_closed, self._departed)

    def _departed(self, op: Op[Any]) -> None:
        if op.exception() is None:
            self.am_receiver.pump()
            self.am_receiver.stop()
            self._lose(towline.PeerLost("the worker at that address has gone"))

    def _lose(self, cause: Exception) -> None:
        if self.closed:
            return
        self.loss = copy.copy(cause)
        if self._error_handling:
            self.ended = True
            self.state.note_failed(self)
            self.announce_end()
