"""Endpoints, and the transfers that start on them."""

import operator
import weakref
from typing import Any, Self

import towline
from towline import Op
from towline.compat.ucp._libs._am_receiver import SPACE, STREAM, am_tag
from towline.compat.ucp._libs._connection import Connection
from towline.compat.ucp._libs._remote import UCXRkey
from towline.compat.ucp._libs._request import (
    Args,
    Function,
    Kwargs,
    UCXRequest,
    length_mismatch,
    receive_error,
)
from towline.compat.ucp._libs._worker import ConnectionRequest, Feature, UCXAddress, UCXWorker
from towline.compat.ucp._libs.arr import Array, _bytes, _memory
from towline.compat.ucp._libs.exceptions import UCXError

_EVERY_BIT = 2**64 - 1
_CONNECT_TIMEOUT = 30.0


class UCXEndpoint:
    """Made at once, by one of the three `create` methods. What is sent waits for the connection."""

    def __init__(self, worker: UCXWorker, connection: Connection) -> None:
        self.worker = worker
        self._connection = connection
        weakref.finalize(self, connection.state.collect, connection.abandon)

    @classmethod
    def create(
        cls,
        worker: UCXWorker,
        ip_address: str,
        port: int,
        endpoint_error_handling: bool,
        *,
        timeout: float = _CONNECT_TIMEOUT,
    ) -> Self:
        state = worker._open()
        opening = state.node.connect((ip_address, port), timeout=timeout)
        return cls(worker, Connection(state, opening, endpoint_error_handling))

    @classmethod
    def create_from_conn_request(
        cls, worker: UCXWorker, conn_request: ConnectionRequest, endpoint_error_handling: bool
    ) -> Self:
        state = worker._open()
        if getattr(conn_request, "_state", None) is not state or conn_request._peer is None:
            raise UCXError("a conn_request makes one endpoint, on the worker of its listener")
        peer, conn_request._peer = conn_request._peer, None
        return cls(worker, Connection(state, peer, endpoint_error_handling))

    @classmethod
    def create_from_worker_address(
        cls,
        worker: UCXWorker,
        address: UCXAddress,
        endpoint_error_handling: bool,
        *,
        timeout: float = _CONNECT_TIMEOUT,
    ) -> Self:
        state, address = worker._open(), UCXAddress.from_buffer(address)
        try:
            opening = state.node.connect(address[8:], timeout=timeout)
        except ValueError as error:
            raise UCXError(f"Destination is unreachable: {error}") from None
        remote_id = int.from_bytes(address[:8])
        return cls(worker, Connection(state, opening, endpoint_error_handling, remote_id))

    @property
    def initialized(self) -> bool:
        return not self._connection.closed

    @property
    def handle(self) -> int:
        return id(self._connection)

    def is_alive(self) -> bool:
        return not self._connection.ended

    def am_probe(self) -> bool:
        return bool(self._connection.am_receiver.messages)

    def raise_on_error(self) -> None:
        if self._connection.ended:
            raise self._connection.error()

    def set_close_callback(self, cb_func: Function) -> None:
        """cb_func() runs once, when either side closes. If the peer has already, on close()."""
        self._connection.on_close = cb_func

    def flush(
        self, cb_func: Function, cb_args: Args = None, cb_kwargs: Kwargs = None
    ) -> UCXRequest:
        self.raise_on_error()
        self._connection.finish_accesses()
        request = UCXRequest("flush", cb_func, cb_args, cb_kwargs)
        self._connection.postpone(lambda peer: peer.flush(keep=True), request, self)
        return request

    def unpack_rkey(self, rkey: Any) -> UCXRkey:
        """Takes what the peer's pack_rkey() gave. Waits for the connection."""
        return UCXRkey(self, rkey)

    def info(self) -> str:
        peer = self._connection.peer
        paths = ", ".join("/".join(pair) for pair in peer.transports) if peer else "nothing yet"
        return f"UCP endpoint on towline {towline.__version__}, over {paths}"

    def close(self) -> None:
        """Raises if a finished send, or a put_nbi(), is lost and nothing has said so."""
        if not self.initialized:
            return
        try:
            self._connection.close()
        finally:
            self._connection.state.dispatch()
        self._connection.finish_accesses()

    def _send(self, memory: Any, tag: int, space: int, *request_of: Any) -> UCXRequest | None:
        connection = self._connection
        if connection.ended:
            raise connection.error(request_of[0])
        if connection.peer is None:
            if not 0 <= operator.index(tag) <= _EVERY_BIT:
                raise ValueError(f"tag must be from 0 to 2**64 - 1, not {tag}")
            request = UCXRequest(*request_of)
            connection.postpone(lambda peer: self._start(peer, memory, tag, space), request, self)
            return request
        op = self._start(connection.peer, memory, tag, space)
        if op.done() and op.exception() is None:
            return None
        request = UCXRequest(*request_of)
        connection.follow(op, request, self)
        return request

    def _start(self, peer: towline.Peer, memory: Any, tag: int, space: int) -> Op[None]:
        if not space and (state := self._connection.state).eager_below:
            return state.send_tagged(peer, memory, tag)
        return peer.send(memory, tag=tag, space=space)


def tag_send_nb(
    ep: UCXEndpoint,
    buffer: Array,
    nbytes: int,
    tag: int,
    cb_func: Function,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
) -> UCXRequest | None:
    """Returns None if it is done at once. Only otherwise does cb_func(request, exception) run."""
    ep.worker._open(Feature.TAG)
    memory = _memory(buffer, nbytes)
    return ep._send(memory, tag, 0, name or "tag_send_nb", cb_func, cb_args, cb_kwargs)


def am_send_nbx(
    ep: UCXEndpoint,
    buffer: Array,
    nbytes: int,
    cb_func: Function,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
) -> UCXRequest | None:
    """Returns like tag_send_nb()."""
    ep.worker._open(Feature.AM)
    memory = _memory(buffer, nbytes)
    tag = am_tag(ep._connection.own_id, memory)
    return ep._send(memory, tag, SPACE, name or "am_send_nbx", cb_func, cb_args, cb_kwargs)


def stream_send_nb(
    ep: UCXEndpoint,
    buffer: Array,
    nbytes: int,
    cb_func: Function,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
) -> UCXRequest | None:
    """Returns like tag_send_nb()."""
    ep.worker._open(Feature.STREAM)
    memory, tag = _memory(buffer, nbytes), ep._connection.own_id | STREAM
    return ep._send(memory, tag, SPACE, name or "stream_send_nb", cb_func, cb_args, cb_kwargs)


def tag_recv_nb(
    worker: UCXWorker,
    buffer: Array,
    nbytes: int,
    tag: int,
    cb_func: Function,
    tag_mask: int = _EVERY_BIT,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
    ep: UCXEndpoint | None = None,
) -> UCXRequest:
    """Takes from any sender; `ep` only ties the receive to that endpoint's fate.

    cb_func(request, exception) runs in a later progress() even if the message is waiting, since
    earlier receives may have ended whose callbacks are still to run.
    """
    state, label = worker._open(Feature.TAG), name or "tag_recv_nb"
    memory = _memory(buffer, nbytes, writable=True)
    if ep:
        ep._connection.expect_receive()
    op = state.node.recv(memory, tag=operator.index(tag), mask=tag_mask, discard=True)
    request = UCXRequest(label, cb_func, cb_args, cb_kwargs)
    tied = ep._connection.receives if ep else set()
    tied.add(op)

    def end(op: Op[towline.Message]) -> None:
        tied.discard(op)
        if error := op.exception():
            request._end(receive_error(label, error))
        else:
            size = op.result().size
            request._end(None if size == nbytes else length_mismatch(label, size, nbytes))

    state.watch(op, end)
    return request


def am_recv_nb(
    ep: UCXEndpoint,
    cb_func: Function,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
) -> None:
    """cb_func(received_object, exception) runs inside this call if a message is queued."""
    ep.worker._open(Feature.AM)
    am_receiver = ep._connection.am_receiver
    if not am_receiver.messages:
        ep._connection.expect_receive()
    am_receiver.ask(cb_func, cb_args, cb_kwargs)


def stream_recv_nb(
    ep: UCXEndpoint,
    buffer: Array,
    nbytes: int,
    cb_func: Function,
    cb_args: Args = None,
    cb_kwargs: Kwargs = None,
    name: str | None = None,
) -> UCXRequest:
    """cb_func(request, exception) runs once all `nbytes` have come."""
    state, am_receiver = ep.worker._open(Feature.STREAM), ep._connection.am_receiver
    into = _bytes(_memory(buffer, nbytes, writable=True))
    ep._connection.expect_receive()
    request = UCXRequest(name or "stream_recv_nb", cb_func, cb_args, cb_kwargs)
    am_receiver.stream_waiters.append((into, request))
    state.later(am_receiver.serve)
    return request
