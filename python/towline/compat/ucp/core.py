"""The asyncio interface's one worker, and the functions that act on it."""

import asyncio
import contextlib
import gc
import inspect
import operator
import os
import secrets
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import towline
from towline.compat.ucp._driver import Driver
from towline.compat.ucp._endpoint import Endpoint, Listener
from towline.compat.ucp._libs import _config, ucx_api
from towline.compat.ucp._libs._am_receiver import HANDSHAKE, SPACE
from towline.compat.ucp._libs._request import Function, length_mismatch, logger, receive_error
from towline.compat.ucp._libs._worker import ConnectionRequest
from towline.compat.ucp._libs.arr import _memory
from towline.compat.ucp._libs.exceptions import UCXError
from towline.compat.ucp._libs.ucx_api import AllocatorType, UCXAddress, UCXEndpoint

_HANDSHAKE = struct.Struct("<QQ")  # The private tags: towards the listener, and from it.
_ALLOCATOR_TYPES = {"host": AllocatorType.HOST, "cuda": AllocatorType.CUDA}


class _ConnectTimeout(UCXError, TimeoutError):
    """A TimeoutError as in UCX-Py, and a UCXError like any other endpoint's timeout."""


class ApplicationContext:
    def __init__(self, options: Mapping[str, object], connect_timeout: float) -> None:
        self.context = ucx_api.UCXContext(options)
        self.worker = ucx_api.UCXWorker(self.context)
        self.node = self.worker._state.node
        self.driver = Driver(self.worker._state)
        self.connect_timeout = connect_timeout
        self.children: weakref.WeakSet[Endpoint | Listener] = weakref.WeakSet()

    def adopt(self, endpoint: UCXEndpoint, tags: dict[str, int]) -> Endpoint:
        child = Endpoint(endpoint, self, tags)
        self.children.add(child)
        return child

    def open_children(self) -> list[Endpoint | Listener]:
        """Lists what the program has not closed. A peer's close does not close an endpoint here."""
        return [
            child
            for child in self.children
            if (child._ep.initialized if isinstance(child, Endpoint) else not child.closed())
        ]


_ctx: ApplicationContext | None = None


def _get_ctx() -> ApplicationContext:
    if _ctx is None:
        init()
    assert _ctx
    _ctx.driver.attach()
    return _ctx


def init(
    options: Mapping[str, object] = {},
    env_takes_precedence: bool = False,
    blocking_progress_mode: bool | None = None,
    connect_timeout: float | None = None,
) -> None:
    """Makes the worker. `options` are UCX's settings, without `UCX_`.

    The progress mode is accepted and changes nothing: towline spins briefly, and then sleeps.
    """
    global _ctx
    if _ctx is not None:
        raise RuntimeError(
            "UCX is already initiated. Call reset() and init() to change its options"
        )
    if env_takes_precedence:
        options = {key: value for key, value in options.items() if f"UCX_{key}" not in os.environ}
    if connect_timeout is None:
        connect_timeout = _connect_timeout()
    _ctx = ApplicationContext(options, connect_timeout)
    logger.info("UCP initiated using config: %s", _ctx.context.get_config())


def _connect_timeout() -> float:
    text = os.environ.get("UCXPY_CONNECT_TIMEOUT", "").strip()
    try:
        return float(text or 5)
    except ValueError:
        raise ValueError(f"UCXPY_CONNECT_TIMEOUT must be in seconds, not {text!r}") from None


def reset() -> None:
    """Destroys the worker. Raises if the program holds an endpoint or listener that is open."""
    global _ctx
    ctx, _ctx = _ctx, None
    if ctx is None:
        return
    if ctx.open_children():
        gc.collect()
    if remaining := ctx.open_children():
        raise UCXError(
            "Trying to reset UCX but not all Endpoints and/or Listeners are closed(). "
            f"These are still open: {remaining}"
        )
    ctx.context.close()


def create_listener(
    callback_func: Function, port: int | None = None, endpoint_error_handling: bool = True
) -> Listener:
    """Calls callback_func(endpoint) for each client; as a task, if it is async."""
    ctx = _get_ctx()
    arguments = ctx, callback_func, endpoint_error_handling
    listener = Listener(ucx_api.UCXListener(ctx.worker, port or 0, _on_accept, arguments), ctx)
    ctx.children.add(listener)
    return listener


def _on_accept(
    request: ConnectionRequest, ctx: ApplicationContext, callback: Function, error_handling: bool
) -> None:
    endpoint = UCXEndpoint.create_from_conn_request(ctx.worker, request, error_handling)
    handshake = secrets.token_bytes(_HANDSHAKE.size)
    endpoint._send(handshake, HANDSHAKE, SPACE, "handshake", lambda *_: None, None, None)
    tags = dict(zip(("msg_recv", "msg_send"), _HANDSHAKE.unpack(handshake), strict=True))
    result = callback(ctx.adopt(endpoint, tags))
    if inspect.isawaitable(result):
        ctx.driver.spawn(result)


async def create_endpoint(
    ip_address: str, port: int, endpoint_error_handling: bool = True
) -> Endpoint:
    """Connects to a listener. It returns once the listener's callback has been called."""
    ctx = _get_ctx()
    endpoint = UCXEndpoint.create(
        ctx.worker, ip_address, port, endpoint_error_handling, timeout=ctx.connect_timeout
    )
    try:
        peer = await _peer_of(endpoint)
        handshake = await peer.recv(tag=HANDSHAKE, space=SPACE, timeout=ctx.connect_timeout)
    except towline.Error as error:
        endpoint._connection.abandon(0)
        failure = endpoint._connection.error(f"connecting to {ip_address}:{port}", error)
        if isinstance(error, towline.Timeout):
            failure = _ConnectTimeout(str(failure))
        raise failure from None
    tags = dict(zip(("msg_send", "msg_recv"), _HANDSHAKE.unpack(handshake.data), strict=True))
    return ctx.adopt(endpoint, tags)


async def create_endpoint_from_worker_address(
    address: UCXAddress, endpoint_error_handling: bool = True
) -> Endpoint:
    """Connects to a worker, whose program need not take part. Use it with force_tag=True."""
    ctx = _get_ctx()
    endpoint = UCXEndpoint.create_from_worker_address(
        ctx.worker, address, endpoint_error_handling, timeout=ctx.connect_timeout
    )
    try:
        await _peer_of(endpoint)
    except towline.Error as error:
        raise endpoint._connection.error("connecting to a worker", error) from None
    return ctx.adopt(endpoint, {})


async def _peer_of(endpoint: UCXEndpoint) -> towline.Peer:
    opening = endpoint._connection.opening
    assert opening
    peer = await opening
    endpoint._connection.opened(opening)
    return peer


async def recv(buffer: Any, tag: int) -> bool:
    """Receives a message with this raw tag, from any sender."""
    memory = _memory(buffer, writable=True)
    try:
        size = (await _get_ctx().node.recv(memory, tag=operator.index(tag), discard=True)).size
    except towline.Error as error:
        raise receive_error(f"[Worker Recv] tag: {tag:#x}", error) from None
    if size != memory.nbytes:
        raise length_mismatch(f"[Worker Recv] tag: {tag:#x}", size, memory.nbytes)
    return True


def get_worker_address() -> UCXAddress:
    return _get_ctx().worker.get_address()


def get_ucx_address_from_buffer(buffer: Any) -> UCXAddress:
    return UCXAddress.from_buffer(buffer)


def register_am_allocator(allocator: Callable[[int], Any], allocator_type: str) -> None:
    """allocator(nbytes) makes the objects that am_recv() gives. The type is "host" or "cuda"."""
    kind = _ALLOCATOR_TYPES.get(allocator_type, AllocatorType.UNSUPPORTED)
    _get_ctx().worker.register_am_allocator(allocator, kind)


def progress() -> None:
    _get_ctx().driver.progress()


def fence() -> None:
    if _ctx:
        _get_ctx().worker.fence()


async def flush() -> bool | None:
    """Like fence(), it makes no worker. Without one it gives None."""
    if _ctx is None:
        await asyncio.sleep(0)
        return None
    fence()
    state = _get_ctx().worker._state
    op = state.node.flush(keep=True)
    with contextlib.suppress(towline.Error):
        await op
    if error := state.flush_error(op):
        raise error
    return True


def continuous_ucx_progress(event_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Has this loop, or the running one, look after the worker. Using the worker does so too."""
    _get_ctx().driver.attach(event_loop)


def get_config() -> dict[str, str]:
    return _ctx.context.get_config() if _ctx else ucx_api.get_current_options()


def get_active_transports() -> set[str]:
    """Returns UCX's names for the transports that TLS allows, and the RDMA ones now in use."""
    ctx = _get_ctx()
    allowed = ctx.context._node_options["transports"]
    names = _config.host_transports(ctx.context.get_config()["TLS"])
    if allowed and "tcp" not in allowed:  # NET_DEVICES has left no interface.
        names.discard("tcp")
    return names | {name for peer in ctx.node.peers for name, _ in peer.transports} - {"shm", "tcp"}


def get_ucp_worker() -> int:
    return _get_ctx().worker.handle


def get_ucp_context_info() -> str:
    return _get_ctx().context.info()


def get_ucp_worker_info() -> str:
    return _get_ctx().worker.info()
