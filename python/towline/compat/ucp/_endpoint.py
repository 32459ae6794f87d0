"""The asyncio interface's endpoints and listeners."""

import asyncio
import contextlib
import operator
import struct
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import towline
from towline.compat.ucp._libs._am_receiver import SPACE, am_tag
from towline.compat.ucp._libs._request import Function, length_mismatch, receive_error
from towline.compat.ucp._libs.arr import _memory
from towline.compat.ucp._libs.exceptions import (
    UCXBaseException,
    UCXCanceled,
    UCXCloseError,
    UCXConnectionReset,
    UCXError,
)
from towline.compat.ucp._libs.ucx_api import UCXEndpoint, UCXListener
from towline.compat.ucp._tags import digest

if TYPE_CHECKING:
    from towline.compat.ucp.core import ApplicationContext

_SIZE = struct.Struct("Q")


class _ClosedByPeer(UCXCloseError, UCXConnectionReset):
    """UCX-Py's am_send() raises the first if it has seen the peer's close, and the second if the
    send meets that close. towline may learn of it at another moment, so this is both."""


class Listener:
    """Accepts clients. The endpoints that it has made stay open when it is closed or dropped."""

    def __init__(self, listener: UCXListener, ctx: "ApplicationContext") -> None:
        self.ip, self.port = listener.ip, listener.port
        self._listener = listener
        self._ctx = ctx

    def closed(self) -> bool:
        return not self._listener.initialized

    def close(self) -> None:
        self._listener.close()


class Endpoint:
    """A connection. One that was made from a worker's address has no private tags."""

    def __init__(
        self, endpoint: UCXEndpoint, ctx: "ApplicationContext", tags: dict[str, int]
    ) -> None:
        self._ep, self._ctx, self._tags = endpoint, ctx, tags
        self._connection = endpoint._connection
        assert self._connection.peer
        self._peer = self._connection.peer
        self._received = 0
        self._close_after: int | None = None
        self._am_lock = asyncio.Lock()
        self._am_loop = asyncio._get_running_loop()  # An asyncio lock works in only one loop.

    @property
    def uid(self) -> int:
        return self._ep.handle

    def closed(self) -> bool:
        """Whether either side has closed."""
        return self._connection.ended

    def abort(self) -> None:
        """Closes without yielding to the event loop."""
        self._connection.abandon()

    async def close(self) -> None:
        """Closes. Unless a call has raised, the peer can still receive all that was sent."""
        try:
            with contextlib.suppress(towline.Error):
                if flush := self._connection.start_last_flush():
                    await flush
        finally:
            closing = self._connection.start_closing()
        with contextlib.suppress(towline.Error):
            if closing:
                await closing
        await asyncio.sleep(0)  # Pending receives raise before this returns.
        if closing:
            self._connection.finish_closing(closing)

    async def send(self, buffer: Any, tag: Any = None, force_tag: bool = False) -> bool:
        """Sends with this connection's private tag, mixed with `tag`; or with `tag` alone."""
        if self._connection.ended:
            raise self._connection.error("Send")
        if tag is None or not force_tag:
            tag = self._private("msg_send", tag)
        try:
            if (state := self._connection.state).eager_below:
                await state.send_tagged(self._peer, _memory(buffer), tag)
            else:
                await self._peer.send(_memory(buffer), tag=tag)
        except towline.Error as error:
            raise self._send_error(f"[Send] ep: {self.uid:#x}, tag: {tag:#x}", error) from None
        return True

    async def recv(self, buffer: Any, tag: Any = None, force_tag: bool = False) -> bool:
        """Fills `buffer` with a message of exactly its size. Tags are as for send()."""
        connection, memory = self._connection, _memory(buffer, writable=True)
        raw = force_tag and tag is not None
        tag = operator.index(tag) if raw else self._private("msg_recv", tag)
        # Only this peer knows the private tag, and a receive from a peer ends when that does.
        source = connection.state.node if raw else self._peer
        if connection.ended and not source.probe(tag=tag):
            raise connection.error("Recv")
        op = source.recv(memory, tag=tag, discard=True)
        if raw:
            self._ctx.driver.attach()
            connection.receives.add(op)
        try:
            size = (await op).size
        except towline.Error as error:
            connection.am_receiver.pump()
            if not raw:
                connection.note_reported(error)
            raise receive_error(self._recv_name(tag), error) from None
        finally:
            if raw:
                connection.receives.discard(op)
        if size != memory.nbytes:
            raise length_mismatch(self._recv_name(tag), size, memory.nbytes)
        self._count_receive()
        return True

    async def send_obj(self, obj: Any, tag: Hashable = None) -> None:
        """Sends a buffer's size and then the buffer. Nothing is pickled."""
        memory = _memory(obj)
        await self.send(_SIZE.pack(memory.nbytes), tag)
        await self.send(memory, tag)

    async def recv_obj(
        self, tag: Hashable = None, allocator: Callable[[int], Any] = bytearray
    ) -> Any:
        """Gives `allocator(size)`, filled with what send_obj() sent."""
        size = bytearray(_SIZE.size)
        await self.recv(size, tag)
        obj = allocator(*_SIZE.unpack(size))
        await self.recv(obj, tag)
        return obj

    async def am_send(self, buffer: Any) -> bool:
        if self._connection.ended:
            error = self._connection.error("AM Send")
            raise _ClosedByPeer(str(error)) if isinstance(error, UCXConnectionReset) else error
        memory = _memory(buffer)
        try:
            await self._peer.send(memory, tag=am_tag(self._connection.own_id, memory), space=SPACE)
        except towline.Error as cause:
            raise self._send_error(f"[AM Send] ep: {self.uid:#x}", cause) from None
        return True

    async def am_recv(self) -> Any:
        """The next active message, in an object from the registered allocator."""
        am_receiver = self._connection.am_receiver
        if not am_receiver.messages:
            self._ep.raise_on_error()
            self._ctx.driver.attach()
        if (loop := asyncio.get_running_loop()) is not self._am_loop:
            self._am_loop, self._am_lock = loop, asyncio.Lock()
        # One task at a time awaits the connection's op, since cancelling one would cancel all.
        async with self._am_lock:
            while not am_receiver.messages:
                if am_receiver.op is None:
                    self._connection.note_reported(self._connection.loss)
                    raise UCXCanceled(f"<am_recv> ep: {self.uid:#x}: the endpoint has closed")
                await am_receiver.advance()
            obj, error = am_receiver.messages.popleft()
        if error:
            raise error
        self._count_receive()
        return obj

    async def flush(self) -> bool:
        self._ep.raise_on_error()
        try:
            await self._peer.flush(keep=True)
        except towline.Error as error:
            raise self._send_error("flush", error) from None
        return True

    def close_after_n_recv(self, n: int, count_from_ep_creation: bool = False) -> None:
        """Closes once `n` more receives have finished, or `n` in all."""
        if self._close_after is not None:
            raise UCXError(f"close_after_n_recv has already been set to: {self._close_after}")
        total = n if count_from_ep_creation else n + self._received
        if total < self._received:
            raise UCXError(
                f"`n` cannot be less than current recv_count: {total} < {self._received}"
            )
        if total == self._received:
            self.abort()
        else:
            self._close_after = total

    def set_close_callback(self, callback_func: Function) -> None:
        """callback_func() runs once, whichever side closes."""
        self._ep.set_close_callback(callback_func)

    def cuda_support(self) -> bool:
        return self._ctx.context.cuda_support

    def get_ucp_endpoint(self) -> int:
        return self._ep.handle

    def get_ucp_worker(self) -> int:
        return self._ctx.worker.handle

    def ucx_info(self) -> str:
        return self._ep.info()

    def _private(self, direction: str, tag: Hashable) -> int:
        if not self._tags:
            raise TypeError(
                "an endpoint made from a worker's address needs a tag and force_tag=True"
            )
        return self._tags[direction] if tag is None else self._tags[direction] ^ digest(tag)

    def _count_receive(self) -> None:
        self._received += 1
        if self._received == self._close_after:
            self.abort()

    def _recv_name(self, tag: int) -> str:
        return f"[Recv #{self._received:03}] ep: {self.uid:#x}, tag: {tag:#x}"

    def _send_error(self, name: str, cause: Exception) -> UCXBaseException:
        self._connection.am_receiver.pump()
        return self._connection.error(name, cause)
