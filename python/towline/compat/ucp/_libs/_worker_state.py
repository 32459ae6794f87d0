"""The state of a worker.

towline advances by itself, but a UCX-Py program's callbacks run only inside its own calls. So each
watched op waits here with a handler, which runs in progress(). That polls the newest ops, which is
quickest, and finds the older ones through a completion queue, whose cost does not grow with them.

The objects that programs hold are handles: they refer to a WorkerState or a Connection, and never
the other way round, so that dropping one closes it at once.
"""

import os
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import towline
from towline import Op
from towline.compat._exit import at_exit
from towline.compat._losses import print_loss
from towline.compat.ucp._libs.arr import _bytes, _memory, _on_gpu
from towline.compat.ucp._libs.exceptions import UCXError

if TYPE_CHECKING:
    from towline.compat.ucp._libs._connection import Connection

Handler: TypeAlias = Callable[[Op[Any]], object]

CLOSE_TIMEOUT = 1.0  # Seconds that a collected object waits for its peers.
_MOST_POLLED = 16
_ALWAYS_EAGER = 32 << 10  # Up to this size, towline's own send waits for no receive.
_MOST_COPIED = 256 << 20  # Bytes.


class WorkerState:
    def __init__(self, node: towline.Node) -> None:
        self.node = node
        # The id is never 0, and leaves its low bits for the flags of _am_receiver.py.
        self.id = (secrets.randbits(60) | 1 << 60) << 3
        self.closed = False
        self.polled: dict[Op[Any], None] = {}  # The newest watched ops, oldest first.
        self._handlers: dict[Op[Any], Handler] = {}
        self._queue = towline.CompletionQueue()
        self._ended: deque[Op[Any]] = deque()  # A dispatch() inside a handler goes on with these.
        self.listeners: dict[towline.Listener | None, Callable[[towline.Peer], object]] = {}
        self.connections: set[Connection] = set()
        self.failed: set[Connection] = set()  # Those that may have receives to cancel.
        self.allocator: Callable[[int], Any] = bytearray
        self.gpu_allocator: Callable[[int], Any] | None = None
        self.eager_below = 0.0  # RNDV_THRESH, if the program has set it.
        self._copies: dict[Op[None], int] = {}  # Sends of send_tagged()'s copies, and their sizes.
        self.notify: Callable[[], object] = lambda: None  # Called when progress() has new work.
        self.on_queued: Handler = lambda _: None  # Called with an op that leaves `polled`.
        self._later: deque[Callable[[], object]] = deque()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._accept()
        _states.add(self)

    @property
    def inherited(self) -> bool:
        """Whether this is the child of a fork, which must leave its parent's peers alone."""
        return os.getpid() != self._process

    def watch(self, op: Op[Any], handler: Handler) -> None:
        self._handlers[op] = handler
        self.polled[op] = None
        if len(self.polled) > _MOST_POLLED:
            self._queue.add(oldest := next(iter(self.polled)))
            del self.polled[oldest]
            self.on_queued(oldest)
        self.notify()

    def unwatch(self, op: Op[Any]) -> Handler | None:
        """Returns the op's handler, unless that has run already."""
        self.polled.pop(op, None)
        return self._handlers.pop(op, None)

    def later(self, work: Callable[[], object]) -> None:
        self._later.append(work)
        self.notify()

    def progress(self) -> None:
        self._thread = threading.get_ident()
        self._accepting.poll()
        self.dispatch()

    def dispatch(self) -> None:
        # Ops end during the search. It goes from the newest op to the oldest, so that a handler
        # never runs before that of an older op which ended earlier.
        newest_first = list(filter(Op.done, reversed(list(self.polled))))
        self._ended += self._queue.take()
        self._ended += reversed(newest_first)
        while self._ended:
            if handler := self.unwatch(op := self._ended.popleft()):
                handler(op)
        for _ in range(len(self._later)):
            if self._later:
                self._later.popleft()()

    def send_tagged(self, peer: towline.Peer, memory: Any, tag: int) -> Op[None]:
        """Below RNDV_THRESH a send needs no receive, so a copy waits for that in its place."""
        size = memory.nbytes
        if (
            not _ALWAYS_EAGER < size < self.eager_below
            or _on_gpu(memory)
            or sum(self._copies.values()) + size > _MOST_COPIED
        ):
            return peer.send(memory, tag=tag)
        op = peer.send(bytes(_bytes(_memory(memory, size))), tag=tag)
        self._copies[op] = size
        op.on_done(self._copies.pop)
        op.on_done(Op.exception)  # A later flush, or the close, reports a copy that is lost.
        announced = peer.flush(keep=True)
        if not op.done():
            return announced
        announced.on_done(Op.exception)
        return op

    def note_failed(self, connection: "Connection") -> None:
        self.failed.add(connection)
        self.notify()

    def cancel_failed(self) -> int:
        if not self.failed:
            return 0
        # What the callbacks post is left for the next call, or this one might never return.
        failed, self.failed = self.failed, set()
        count = sum(connection.cancel_receives() for connection in failed)
        if count:
            self.dispatch()
        return count

    def collect(self, close: Callable[[float], object]) -> None:
        """Closes what the program has dropped. The collector may run on any thread."""
        if self.inherited:
            return
        if threading.get_ident() == self._thread:
            close(CLOSE_TIMEOUT)
        else:
            self.later(lambda: close(CLOSE_TIMEOUT))

    def close(self, timeout: float | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        # The driver's hooks form a cycle, which would keep the node's descriptors open.
        self.notify, self.on_queued = lambda: None, lambda _: None
        self.listeners.clear()
        for connection in list(self.connections):
            connection.abandon(timeout)
        self.close_node(timeout)
        self.dispatch()

    def close_node(self, timeout: float | None) -> None:
        """After `timeout` the close goes on, and the node's collection or the exit waits for it."""
        try:
            self.node.close(timeout=timeout).wait()
        except towline.Closed:  # A forked child has nothing to close.
            pass
        except towline.Error as error:
            if timeout is None or not isinstance(error, towline.Timeout):
                print_loss(error)

    def flush_error(self, flush: Op[None]) -> Exception | None:
        """Returns the error that the program should get for a finished flush of the node.

        The node counts a peer's loss as reported once any receive from it has failed, and this
        layer always has one posted. So each connection records what the program has really seen.
        """
        cause = flush.exception()
        if cause and not isinstance(cause, towline.PeerLost):
            return UCXError(f"<flush>: {cause}")
        return next(filter(None, (each.unreported_loss() for each in self.connections)), None)

    def abandon(self) -> None:
        """Closes a worker that was collected. Nobody will call progress() again."""
        self.collect(self.close)
        self.close_node(CLOSE_TIMEOUT)

    def _accept(self) -> None:
        self._accepting = self.node.accept()
        self.watch(self._accepting, self._on_accept)

    def _on_accept(self, op: Op[towline.Peer]) -> None:
        # A peer that came by our address needs no endpoint here: node.recv() takes its messages.
        while op.done() and op.exception() is None:
            peer = op.result()
            self._accept()
            if handler := self.listeners.get(peer.listener):
                handler(peer)
            elif peer.listener:
                peer.close().on_done(Op.exception)
            op = self._accepting
            if not op.done() or not self.unwatch(op):
                return


_states: weakref.WeakSet[WorkerState] = weakref.WeakSet()


@at_exit
def _close_all() -> None:
    """Closes the workers at exit, since a child of `multiprocessing` runs no finalizers."""
    for state in list(_states):
        state.abandon()
