"""Contexts, workers, addresses and listeners."""

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import towline
from towline.compat._settings import node_options
from towline.compat.ucp._libs import _config
from towline.compat.ucp._libs._mapping import UCXMemoryHandle
from towline.compat.ucp._libs._request import Args, Function, Kwargs, UCXRequest, call
from towline.compat.ucp._libs._worker_state import WorkerState
from towline.compat.ucp._libs.arr import Array
from towline.compat.ucp._libs.exceptions import UCXCloseError, UCXConfigError, UCXError


class Feature(enum.Enum):
    TAG = 1
    RMA = 2
    AMO32 = 4
    AMO64 = 8
    WAKEUP = 16
    STREAM = 32
    AM = 64


class AllocatorType(enum.Enum):
    HOST = 0
    CUDA = 1
    UNSUPPORTED = -1


_USUAL_FEATURES = (Feature.TAG, Feature.WAKEUP, Feature.STREAM, Feature.AM, Feature.RMA)


class UCXContext:
    """The settings and features that its workers get."""

    def __init__(
        self,
        config_dict: Mapping[str, object] = {},
        feature_flags: Iterable[Feature] = _USUAL_FEATURES,
    ) -> None:
        self._config = _config.read(config_dict)
        try:
            self._node_options = node_options({name: self._config[name] for name in config_dict})
        except ValueError as error:
            raise UCXConfigError(str(error)) from None
        self._features = tuple(map(Feature, feature_flags))
        self._workers: weakref.WeakSet[UCXWorker] = weakref.WeakSet()
        self._mappings: weakref.WeakSet[UCXMemoryHandle] = weakref.WeakSet()
        self.initialized = True

    @property
    def handle(self) -> int:
        return id(self)

    @property
    def cuda_support(self) -> bool:
        return "cuda" in (self._node_options["transports"] or ["cuda"])

    def alloc(self, size: int) -> UCXMemoryHandle:
        return UCXMemoryHandle.alloc(self, size)

    def map(self, buffer: Any) -> UCXMemoryHandle:
        return UCXMemoryHandle.map(self, buffer)

    def get_config(self) -> dict[str, str]:
        return dict(self._config)

    def info(self) -> str:
        features = ", ".join(feature.name for feature in self._features)
        return f"UCP context on towline {towline.__version__}, with {features}: {self._config}"

    def close(self) -> None:
        self.initialized = False
        for worker in list(self._workers):
            worker.close()


class UCXAddress(bytes):
    """A worker's address: its id in 8 bytes, then its node's address."""

    @classmethod
    def from_buffer(cls, buffer: Any) -> Self:
        return cls(memoryview(buffer))

    @classmethod
    def from_worker(cls, worker: "UCXWorker") -> Self:
        state = worker._open()
        try:
            return cls(state.id.to_bytes(8) + state.node.address)
        except towline.Error as error:
            raise UCXError(str(error)) from error

    @property
    def address(self) -> int:
        """Where these bytes are in this process's memory."""
        return Array(self).ptr

    @property
    def length(self) -> int:
        return len(self)

    def close(self) -> None:
        """Has nothing to release."""

    def __repr__(self) -> str:
        return f"<UCXAddress of {len(self)} bytes>"  # The bytes hold a secret.

    __str__ = __repr__


class UCXWorker:
    """A towline node. Its callbacks run in progress(), and in calls that close or cancel."""

    def __init__(self, context: UCXContext) -> None:
        if not context.initialized:
            raise UCXCloseError("the context is closed: make a new one")
        try:
            self._state = WorkerState(towline.Node(**context._node_options))
        except ValueError as error:
            raise UCXConfigError(str(error)) from None
        except towline.Error as error:
            raise UCXError(str(error)) from error
        self._state.eager_below = _config.rendezvous_threshold(context._config["RNDV_THRESH"])
        self._context = context
        context._workers.add(self)
        weakref.finalize(self, self._state.abandon)
        for mapping in list(context._mappings):
            mapping._offer(self)

    @property
    def initialized(self) -> bool:
        return not self._state.closed

    @property
    def handle(self) -> int:
        return id(self)

    def progress(self) -> None:
        self._open().progress()

    def get_address(self) -> UCXAddress:
        return UCXAddress.from_worker(self)

    def tag_probe(self, tag: int) -> bool:
        return self._open().node.probe(tag=tag) is not None

    def register_am_allocator(
        self, allocator: Callable[[int], Any], allocator_type: AllocatorType
    ) -> None:
        if allocator_type not in (AllocatorType.HOST, AllocatorType.CUDA):
            raise UCXError(f"Allocator type not supported: {allocator_type!r} is not HOST or CUDA")
        if allocator_type is AllocatorType.HOST:
            self._open().allocator = allocator
        else:
            self._open().gpu_allocator = allocator

    def cancel_inflight_messages(self) -> int:
        """Fails the receives that are tied to a failed endpoint, and returns their number."""
        return self._open().cancel_failed()

    def fence(self) -> None:
        """Waits for puts and gets. An endpoint's messages always keep their order."""
        for connection in list(self._open().connections):
            connection.finish_accesses()

    def flush(
        self, cb_func: Function, cb_args: Args = None, cb_kwargs: Kwargs = None
    ) -> UCXRequest:
        self.fence()
        state, request = self._open(), UCXRequest("flush", cb_func, cb_args, cb_kwargs)

        def start() -> None:
            if opening := next((each for each in state.connections if each.opening), None):
                opening.backlog.append(start)
            else:
                state.watch(
                    state.node.flush(keep=True), lambda op: request._end(state.flush_error(op))
                )

        start()
        return request

    def info(self) -> str:
        return f"UCP worker on towline {towline.__version__}: {self._open().node.stats()}"

    def close(self) -> None:
        self._state.close()

    def _open(self, feature: Feature | None = None) -> WorkerState:
        if self._state.closed:
            raise UCXCloseError("the worker is closed: make a new one")
        if feature and feature not in self._context._features:
            raise ValueError(f"UCXContext must be created with `Feature.{feature.name}`")
        return self._state


class ConnectionRequest:
    """A client, for UCXEndpoint.create_from_conn_request()."""

    def __init__(self, state: WorkerState, peer: towline.Peer) -> None:
        self._state = state
        self._peer: towline.Peer | None = peer


class UCXListener:
    """Listens on all interfaces, and calls cb_func(conn_request) for each client."""

    def __init__(
        self,
        worker: UCXWorker,
        port: int,
        cb_func: Function,
        cb_args: Args = None,
        cb_kwargs: Kwargs = None,
    ) -> None:
        state = worker._open()
        try:
            listener = state.node.listen(f":{port}")
        except towline.Error as error:
            raise UCXError(str(error)) from error
        state.listeners[listener] = lambda peer: call(
            cb_func, (ConnectionRequest(state, peer),), cb_args, cb_kwargs
        )
        self.ip, self.port = listener.host, listener.port
        self._worker = worker
        self._close = weakref.finalize(self, _stop_listening, state, listener)

    @property
    def initialized(self) -> bool:
        return self._close.alive and self._worker.initialized

    def close(self) -> None:
        self._close()


def _stop_listening(state: WorkerState, listener: towline.Listener) -> None:
    if state.listeners.pop(listener, None) and not state.inherited:
        listener.close().wait()
