"""Receives active messages and streams.

Every tag is the program's, so these travel in a tag space of their own. There the lowest bit of a
tag tells the two apart, and another marks an active message from GPU memory. The rest is 0, or
between worker addresses the sender's id: each side has then made its own connection, and receives
from the other's.

UCX takes both kinds without waiting to be asked, so one receive is always posted. A small message
is copied out of its buffer. A larger one fails it, which tells the size of the object to fill.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import towline
from towline import Op
from towline.compat.ucp._libs._request import Args, Function, Kwargs, UCXRequest, call
from towline.compat.ucp._libs._worker_state import WorkerState
from towline.compat.ucp._libs.arr import _bytes, _memory, _on_gpu
from towline.compat.ucp._libs.exceptions import UCXCanceled, UCXError

SPACE = 1
STREAM, HANDSHAKE, _FROM_GPU = 1, 2, 4
_EITHER = 2**64 - 1 - STREAM - _FROM_GPU
_SMALL = 4096
_DEEPEST = 16  # Callbacks within callbacks.


def am_tag(own_id: int, memory: Any) -> int:
    """As in UCX, a small message arrives in host memory wherever it was."""
    return own_id | _FROM_GPU if _on_gpu(memory) and memory.nbytes > _SMALL else own_id


def _copy_into(into: memoryview, data: memoryview, name: str) -> UCXError | None:
    try:
        into[:] = data
    except (towline.Error, MemoryError, ValueError) as error:  # Only a copy to the GPU can fail.
        return UCXError(f"<{name}>: {error}")
    return None


class AmReceiver:
    def __init__(self, state: WorkerState, on_peer_lost: Callable[[Exception], object]) -> None:
        self.op: Op[towline.Message] | None = None  # None while nothing can come.
        self.messages: deque[tuple[Any, UCXError | None]] = deque()
        self.message_waiters: deque[tuple[Function, Args, Kwargs]] = deque()
        self.stream_waiters: deque[tuple[memoryview, UCXRequest]] = deque()
        self._stream = bytearray()
        self._eager_buffer = memoryview(bytearray(_SMALL))
        self._state, self._on_peer_lost = state, on_peer_lost
        self._target: Any = None  # What `op` fills, or None if it fills `_eager_buffer`.
        self._stopped = False
        self._depth = 0

    def start(self, source: towline.Peer | towline.Node, sender: int) -> None:
        self._source, self._sender = source, sender
        self._post_eager()

    def stop(self) -> None:
        self._stopped = True
        if self.op:
            self.op.cancel()

    def pump(self, _: object = None) -> None:
        """Stores the messages that have arrived, and hands them to waiting receives."""
        while (op := self.op) and op.done():
            self._state.unwatch(op)
            self.op = None
            error = op.exception()
            if error is None:
                self._keep(op.result())
                self._post_eager()
            elif isinstance(error, towline.Truncated):
                self._fetch()
            elif isinstance(error, towline.PeerLost) and isinstance(self._source, towline.Peer):
                self.serve()
                self._on_peer_lost(error)
            elif not isinstance(error, towline.Closed):
                self._post_eager()
        self.serve()

    async def advance(self) -> None:
        """Awaits `op` in the calling task, which saves a trip through the callback thread."""
        assert self.op
        self._state.unwatch(self.op)
        try:
            await self.op
        except towline.Error:
            pass  # pump() looks at it.
        finally:
            self.pump()

    def ask(self, function: Function, args: Args, kwargs: Kwargs) -> None:
        """Queues a callback for the next message.

        The depth is limited, since a callback that asks again nests once for each queued message.
        """
        self.message_waiters.append((function, args, kwargs))
        if self._depth == _DEEPEST:
            self._state.later(self.serve)
            return
        self._depth += 1
        try:
            self.serve()
        finally:
            self._depth -= 1

    def serve(self) -> None:
        while self.messages and self.message_waiters:
            function, args, kwargs = self.message_waiters.popleft()
            call(function, self.messages.popleft(), args, kwargs)
        while self.stream_waiters and len(self.stream_waiters[0][0]) <= len(self._stream):
            into, request = self.stream_waiters.popleft()
            with memoryview(self._stream) as stream:
                error = _copy_into(into, stream[: len(into)], request.info["name"])
            del self._stream[: len(into)]
            request._end(error)

    def cancel_waiters(self) -> int:
        self.serve()
        messages, self.message_waiters = self.message_waiters, deque()
        streams, self.stream_waiters = self.stream_waiters, deque()
        for function, args, kwargs in messages:
            call(function, (None, UCXCanceled("<am_recv>: the endpoint has closed")), args, kwargs)
        for _, request in streams:
            request._end(UCXCanceled(f"<{request.info['name']}>: the endpoint has closed"))
        return len(messages) + len(streams)

    def _post(self, op: Op[towline.Message], target: Any) -> None:
        self.op, self._target = op, target
        self._state.watch(op, self.pump)

    def _post_eager(self) -> None:
        if not self._stopped:
            op = self._source.recv(self._eager_buffer, tag=self._sender, mask=_EITHER, space=SPACE)
            self._post(op, None)

    def _fetch(self) -> None:
        if found := self._source.probe(tag=self._sender, mask=_EITHER, space=SPACE):
            if made := self._allocate(found):
                self._post(found.peer.recv(made[1], tag=found.tag, space=SPACE), made[0])
                return
            found.peer.recv(bytearray(), tag=found.tag, space=SPACE, discard=True).exception()
        self._post_eager()

    def _allocate(self, message: towline.Message) -> tuple[Any, Any] | None:
        """An object for the message, and its memory. A failure is queued in the message's place."""
        allocator = (message.tag & _FROM_GPU and self._state.gpu_allocator) or self._state.allocator
        try:
            target = (bytearray if message.tag & STREAM else allocator)(message.size)
            return target, _memory(target, message.size, writable=True)
        except Exception as cause:
            error = UCXError(f"<am_recv>: the allocator failed for {message.size} bytes: {cause!r}")
            error.__cause__ = cause
            self.messages.append((None, error))
            return None

    def _keep(self, message: towline.Message) -> None:
        target = self._target
        if target is None and (message.tag & STREAM or self._state.allocator is bytearray):
            target = bytearray(self._eager_buffer[: message.size])
        # If the probed message's send was cancelled, the receive may have taken a shorter one.
        elif _on_gpu(message.data) and message.size < message.data.nbytes:
            target = message.data[: message.size]
        elif target is None or message.size < message.data.nbytes:
            if not (made := self._allocate(message)):
                return
            target = made[0]
            _bytes(made[1])[:] = _bytes(message.data)[: message.size]
        if message.tag & STREAM:
            self._stream += target
        else:
            self.messages.append((target, None))
