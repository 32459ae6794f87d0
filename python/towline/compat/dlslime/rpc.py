"""Calls on a service object of a connected agent.

A request is one message: the arguments, the method's name, and its size. Its reply has the same
tag, and ends with one byte that says whether it holds a result or a failure.
"""

import contextlib
import ctypes
import inspect
import itertools
import json
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import towline
from towline import Message, Op, Peer
from towline.compat.dlslime._agent import PeerAgent
from towline.compat.dlslime._endpoint import REPLIES, REQUESTS

__all__ = [
    "RemoteRpcError",
    "RpcError",
    "RpcTimeoutError",
    "method",
    "proxy",
    "serve",
    "serve_once",
    "wait_all",
]

_NAME_SIZE_BYTES = 2
_RESULT, _FAILURE = b"\1", b"\2"
_THREADS, _BACKLOG = 32, 1024  # Of one serve(), for a service that has parallel methods.

_tags = itertools.count()
_queues: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_queues_lock = threading.Lock()


class RpcError(Exception):
    """A call failed."""


class RpcTimeoutError(RpcError, TimeoutError):
    """No reply has come yet. The future can be waited for again."""


class RemoteRpcError(RpcError):
    """The handler raised."""

    def __init__(self, type_name: str, message: str, traceback: str = "") -> None:
        super().__init__(type_name, message, traceback)
        self.type_name, self.message, self.traceback = type_name, message, traceback

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}"


class _ExposedMethod(NamedTuple):
    raw: bool
    parallel: bool


class _Channel(NamedTuple):
    """A raw handler's first argument."""

    agent: PeerAgent
    peer_alias: str | None


def method(fn: Any = None, *, raw: bool = False, parallel: bool = False) -> Any:
    """Exposes a method. A raw one gets (channel, ptr, nbytes), and returns bytes."""

    def expose(function: Any) -> Any:
        function._dlslime_rpc = _ExposedMethod(raw, parallel)
        return function

    return expose if fn is None else expose(fn)


def _exposed(service_cls: type) -> dict[str, _ExposedMethod]:
    members = inspect.getmembers(service_cls, lambda member: hasattr(member, "_dlslime_rpc"))
    return {name: member._dlslime_rpc for name, member in members}


def _unpickle(peer: Peer, pickled: memoryview) -> Any:
    if not peer.trusted:
        raise RpcError(
            "the peer is not trusted to run code here, so its pickle is refused: give both agents "
            "the same TOWLINE_TOKEN, or use raw methods"
        )
    return pickle.loads(pickled)


class RpcFuture:
    """The reply to one call."""

    def __init__(self, peer: Peer, request: list[Any], raw: bool) -> None:
        tag = next(_tags)
        self._peer, self._raw = peer, raw
        reply = peer.recv(tag=tag, space=REPLIES)
        self._op: Op[list[Any]] = towline.gather(
            [reply, peer.send(request, tag=tag, space=REQUESTS)]
        )
        self._ended: threading.Event | None = None

    def done(self) -> bool:
        return self._op.done()

    def wait(self, timeout: float | None = None) -> Any:
        """The handler's result."""
        if timeout is not None and not self._op.done():
            if (ended := self._ended) is None:
                ended = self._ended = threading.Event()
                self._op.on_done(lambda _: ended.set())
            if not ended.wait(timeout):
                raise RpcTimeoutError(f"no reply within {timeout:g} s: does the peer serve?")
        try:
            reply = memoryview(self._op.wait()[0].data)
        except towline.Error as error:
            raise RpcError(f"the call got no reply: {error}") from error
        if reply[-1:] == _FAILURE:
            raise RemoteRpcError(*json.loads(bytes(reply[:-1])))
        return bytes(reply[:-1]) if self._raw else _unpickle(self._peer, reply[:-1])


class _Proxy:
    def __init__(self, agent: PeerAgent, peer_alias: str, service_cls: type) -> None:
        for name, exposure in _exposed(service_cls).items():
            setattr(self, name, _caller(agent, peer_alias, name.encode(), exposure.raw))


def _caller(agent: PeerAgent, alias: str, name: bytes, raw: bool) -> Callable[..., RpcFuture]:
    ending = name + len(name).to_bytes(_NAME_SIZE_BYTES, "little")

    def call(*args: Any) -> RpcFuture:
        if raw and len(args) > 1:
            raise TypeError(f"the raw method {name.decode()} takes one argument: bytes")
        payload = b"".join(args) if raw else pickle.dumps(args, pickle.HIGHEST_PROTOCOL)
        return RpcFuture(agent._endpoint(alias)._connected(), [payload, ending], raw)

    return call


def proxy(agent: PeerAgent, peer_alias: str, service_cls: type) -> Any:
    """Has the exposed methods of the class. Each takes positional arguments, and gives a future."""
    return _Proxy(agent, peer_alias, service_cls)


def wait_all(futures: Iterable[RpcFuture], timeout: float | None = None) -> list[Any]:
    """The results, in order. `timeout` is for all of them together."""
    if timeout is None:
        return [future.wait() for future in futures]
    deadline = time.monotonic() + timeout
    return [future.wait(max(deadline - time.monotonic(), 0)) for future in futures]


class _Server:
    def __init__(self, agent: PeerAgent, service: object, alias: str | None) -> None:
        self._source: Peer | towline.Node | None = agent._host.node if alias is None else None
        self._service, self._channel = service, _Channel(agent, alias)
        self.methods = _exposed(type(service))
        with _queues_lock:  # One service may be served to several peers.
            self._turn = _queues.setdefault(id(service), threading.RLock())

    def take(self) -> Message | None:
        """The next request. None once the peer has gone, or the agent has shut down."""
        while True:
            try:
                if self._source is None:
                    self._source = self._channel.agent._await_peer(str(self._channel.peer_alias))
                return self._source.recv(space=REQUESTS).wait()
            except towline.Closed:
                return None
            except towline.PeerLost:
                if isinstance(self._source, Peer):
                    return None

    def is_parallel(self, request: Message) -> bool:
        exposure = self.methods.get(_split(request)[1])
        return exposure is not None and exposure.parallel

    def answer(self, request: Message) -> Op[None]:
        try:
            reply = [self._run(request), _RESULT]
        except Exception as error:
            failure = type(error).__name__, str(error), traceback.format_exc()
            reply = [json.dumps(failure).encode(), _FAILURE]
        return request.peer.send(reply, tag=request.tag, space=REPLIES)

    def _run(self, request: Message) -> bytes:
        payload, name = _split(request)
        if (exposure := self.methods.get(name)) is None:
            raise AttributeError(f"{type(self._service).__name__} exposes no method {name!r}")
        if exposure.raw:
            address = ctypes.addressof(ctypes.c_char.from_buffer(request.data))
            args = self._channel, address, len(payload)
        else:
            args = _unpickle(request.peer, payload)
        with contextlib.nullcontext() if exposure.parallel else self._turn:
            result = getattr(self._service, name)(*args)
            if not exposure.raw:
                return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
            return b"" if result is None else b"".join([result])


def _split(request: Message) -> tuple[memoryview, str]:
    """The arguments and the method's name."""
    data = memoryview(request.data)
    end = len(data) - _NAME_SIZE_BYTES
    start = end - int.from_bytes(data[end:], "little")
    return data[:start], str(data[start:end], errors="replace")


def serve(agent: PeerAgent, service_instance: object, peer: str | None = None) -> None:
    """Answers calls from `peer` (None: any), until it has gone or the agent shuts down."""
    server = _Server(agent, service_instance, peer)
    if not any(exposure.parallel for exposure in server.methods.values()):
        while request := server.take():
            server.answer(request)
        return
    room = threading.Semaphore(_BACKLOG)
    with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor(_THREADS) as at_once:
        while room.acquire() and (request := server.take()):
            executor = at_once if server.is_parallel(request) else in_turn
            executor.submit(server.answer, request).add_done_callback(lambda _: room.release())


def serve_once(agent: PeerAgent, service_instance: object, peer: str | None = None) -> None:
    """Answers one call."""
    server = _Server(agent, service_instance, peer)
    if request := server.take():
        with contextlib.suppress(towline.Error):
            server.answer(request).wait()
