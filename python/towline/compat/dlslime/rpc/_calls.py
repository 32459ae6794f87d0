"""Proxies, servers and the messages between them.

A request is one message: the arguments, the method's name, and its size. Its reply has the same
tag, and ends with one byte that says whether it holds a result or a failure.
"""

import contextlib
import functools
import inspect
import itertools
import json
import os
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
from towline.compat.dlslime.rpc.channel import Channel, address_of
from towline.compat.dlslime.rpc.errors import RemoteRpcError, RpcError, RpcTimeoutError

_NAME_SIZE_BYTES = 2
_RESULT, _FAILURE = b"\1", b"\2"
_THREADS, _BACKLOG = 32, 1024  # The limits of a serve() that runs parallel methods.

_tags = itertools.count()
_queues: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_queues_lock = threading.Lock()


class _ExposedMethod(NamedTuple):
    raw: bool
    parallel: bool
    inplace: bool


def method(
    fn: Any = None,
    *,
    streaming: bool = False,
    raw: bool = False,
    parallel: bool = False,
    inplace: bool = False,
) -> Any:
    """Exposes a method. As in DLSlime, `streaming` has no effect.

    A raw method gets (channel, ptr, nbytes), and returns bytes. An in-place one gets (ptr, nbytes,
    reply_ptr, capacity), and returns the size of its reply.
    """
    if inplace and not raw:
        raise ValueError("@method(inplace=True) requires raw=True")

    def expose(function: Any) -> Any:
        function._dlslime_rpc = _ExposedMethod(raw, parallel, inplace)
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
            type_name, message, trace = json.loads(bytes(reply[:-1]))
            raise RemoteRpcError(message, type_name=type_name, traceback=trace)
        return bytes(reply[:-1]) if self._raw else _unpickle(self._peer, reply[:-1])


class _Proxy:
    def __init__(self, agent: PeerAgent, peer_alias: str, service_cls: type) -> None:
        channel = Channel(agent, peer_alias)
        for name, exposure in _exposed(service_cls).items():
            setattr(self, name, _caller(channel, peer_alias, name.encode(), exposure))


def _caller(
    channel: Channel, alias: str, name: bytes, exposure: _ExposedMethod
) -> Callable[..., RpcFuture]:
    ending = name + len(name).to_bytes(_NAME_SIZE_BYTES, "little")

    def call(*args: Any) -> RpcFuture:
        if not exposure.raw:
            payload = pickle.dumps(args, pickle.HIGHEST_PROTOCOL)
        elif len(args) > 1:
            kind = "a function that writes the request" if exposure.inplace else "bytes"
            raise TypeError(f"the raw method {name.decode()} takes one argument: {kind}")
        else:
            payload = channel._fill(*args) if exposure.inplace else bytes(*args)
        peer = channel.agent._endpoint(alias)._connected()
        return RpcFuture(peer, [payload, ending], exposure.raw)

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
        self._service, self._channel = service, Channel(agent, alias)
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
        handler = getattr(self._service, name)
        if exposure.raw:
            args = self._channel, address_of(request.data), len(payload)
        else:
            args = _unpickle(request.peer, payload)
        with contextlib.nullcontext() if exposure.parallel else self._turn:
            if exposure.inplace:
                return self._channel._fill(functools.partial(handler, *args[1:]))
            result = handler(*args)
            if exposure.raw and isinstance(result, bytes | memoryview | None):
                return b"" if result is None else bytes(result)
            return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)  # DLSlime's rule for raw ones too.


def _split(request: Message) -> tuple[memoryview, str]:
    """The arguments and the method's name."""
    data = memoryview(request.data)
    end = len(data) - _NAME_SIZE_BYTES
    start = end - int.from_bytes(data[end:], "little")
    return data[:start], str(data[start:end], errors="replace")


def serve(
    agent: PeerAgent,
    service_instance: object,
    peer: str | None = None,
    *,
    channel: Channel | None = None,
    max_workers: int | None = None,
) -> None:
    """Answers calls from `peer` (None: any), until it has gone or the agent shuts down."""
    server = _Server(agent, service_instance, channel.peer_alias if channel else peer)
    if max_workers is None:
        max_workers = int(os.environ.get("SLIME_RPC_SERVER_WORKERS") or _THREADS)
    if max_workers <= 1 or not any(exposure.parallel for exposure in server.methods.values()):
        while request := server.take():
            server.answer(request)
        return
    room = threading.Semaphore(_BACKLOG)
    with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor(max_workers) as at_once:
        while room.acquire() and (request := server.take()):
            executor = at_once if server.is_parallel(request) else in_turn
            executor.submit(server.answer, request).add_done_callback(lambda _: room.release())


def serve_once(
    agent: PeerAgent,
    service_instance: object,
    peer: str | None = None,
    *,
    channel: Channel | None = None,
) -> None:
    """Answers one call."""
    server = _Server(agent, service_instance, channel.peer_alias if channel else peer)
    if request := server.take():
        with contextlib.suppress(towline.Error):
            server.answer(request).wait()
