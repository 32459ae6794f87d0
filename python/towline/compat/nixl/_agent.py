"""nixlAgent, the class below nixl_agent. Its handles are integers."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from towline.compat.nixl._backend import Backend
from towline.compat.nixl._descriptors import checked_rows, nixlRegDList, nixlXferDList
from towline.compat.nixl._exchange import Exchange
from towline.compat.nixl._prepared import Prepared
from towline.compat.nixl._transfer import Transfer
from towline.compat.nixl._types import (
    NIXL_COST_ANALYTICAL_BACKEND,
    NIXL_ERR_NOT_FOUND,
    NIXL_IN_PROG,
    NIXL_INIT_AGENT,
    NIXL_READ,
    NIXL_SUCCESS,
    NixlError,
    as_bytes,
    as_text,
    nixl_mem_t,
    nixl_status_t,
    nixl_xfer_op_t,
    nixlAgentConfig,
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
    nixlXferTelemetry,
)

_T = TypeVar("_T")
_Text = str | bytes | bytearray
_Handles = Sequence[int]  # Of back ends. There is only one, so these choose nothing.

_PLUGIN = "UCX"  # The name by which programs ask for transfers between memories.
_BACKEND_HANDLE = 1
_MEMORIES = ["DRAM_SEG", "VRAM_SEG"]


def _checked(descs: object, kind: type[_T]) -> _T:
    if not isinstance(descs, kind):
        raise TypeError(f"expected a {kind.__name__}, not {type(descs).__name__}")
    return descs


def _by_handle(table: Mapping[int, _T], handle: int) -> _T:
    if handle not in table:
        raise nixlInvalidParamError("the handle was released, or belongs to another agent")
    return table[handle]


def _close(exchange: Exchange, backend: Future[Backend], process: int) -> None:
    if os.getpid() == process:
        exchange.close()
        if backend.done():
            backend.result().close()


class nixlAgent:
    _handles = itertools.count(_BACKEND_HANDLE + 1)

    def __init__(self, name: _Text, config: nixlAgentConfig) -> None:
        self._name = as_text(name)
        if not self._name:
            raise ValueError("Agent needs a non-empty name")
        switch = os.environ.get("NIXL_TELEMETRY_ENABLE", "").strip().lower()
        self._has_telemetry = config.captureTelemetry or switch in ("1", "y", "yes", "on", "true")
        self._lists: dict[int, Prepared] = {}
        self._transfers: dict[int, Transfer] = {}
        self._made: Future[Backend] = Future()
        self._exchange = Exchange(self._made)
        if config.useListenThread:
            self._exchange.listen(config.listenPort)
        # At exit, towline closes the nodes itself, after the backlogs' threads have ended.
        weakref.finalize(self, _close, self._exchange, self._made, os.getpid()).atexit = False

    def _backend(self, error: type[NixlError] = nixlNotFoundError) -> Backend:
        if not self._made.done():
            raise error(f"the agent has no back end: call create_backend({_PLUGIN!r})")
        return self._made.result()

    def _keep(self, table: dict[int, _T], item: _T) -> int:
        handle = next(self._handles)
        table[handle] = item
        return handle

    # Back ends

    def getAvailPlugins(self) -> list[str]:
        return [_PLUGIN]

    def getPluginParams(self, plugin: str) -> tuple[dict[str, str], list[str]]:
        if plugin != _PLUGIN:
            raise nixlNotFoundError(
                f"there is no plug-in {plugin!r}: towline moves only host and GPU memory, as the "
                f"back end {_PLUGIN!r}"
            )
        defaults = {"ucx_devices": "", "num_workers": "1", "ucx_error_handling_mode": "peer"}
        return defaults, list(_MEMORIES)

    def createBackend(self, plugin: str, parameters: Mapping[str, str]) -> int:
        self.getPluginParams(plugin)
        if self._made.done():
            raise nixlInvalidParamError(f"the agent has the back end {_PLUGIN!r} already")
        self._made.set_result(Backend(self._name, parameters))
        return _BACKEND_HANDLE

    def getBackendParams(self, backend: int) -> tuple[dict[str, str], list[str]]:
        return dict(self._backend().parameters), list(_MEMORIES)

    # Memory

    def registerMem(self, descs: nixlRegDList, backends: _Handles = ()) -> nixl_status_t:
        self._backend().memory.register(_checked(descs, nixlRegDList))
        return NIXL_SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: _Handles = ()) -> nixl_status_t:
        gone = self._backend().memory.deregister(_checked(descs, nixlRegDList))
        for transfer in list(self._transfers.values()):
            if transfer.is_moving(gone):
                transfer.stop(nixlCancelledError("the transfer's memory was deregistered under it"))
        return NIXL_SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> NoReturn:
        raise nixlNotSupportedError("only storage back ends answer queries, and towline has none")

    def prepMemView(self, dlist: object, backends: _Handles = ()) -> NoReturn:
        raise nixlBackendError("towline has no transfers that GPU kernels start: use transfer()")

    def releaseMemView(self, mvh: int) -> NoReturn:
        raise nixlInvalidParamError("there is no such memory view")

    # Transfers

    def makeConnection(self, remote_agent: _Text, backends: _Handles = ()) -> nixl_status_t:
        self._backend().agent(as_text(remote_agent)).connection()
        return NIXL_SUCCESS

    def prepXferDlist(self, *arguments: Any, backend: _Handles = ()) -> int:
        """Takes (agent, list), (list) for the local side, or (agent, memory type, runs)."""
        if isinstance(arguments[0], nixlXferDList):
            arguments = NIXL_INIT_AGENT, *arguments
        name, descs, *rest = arguments
        if isinstance(descs, nixl_mem_t):
            memory, rows = descs, checked_rows(rest[0], 5)
        else:
            memory, rows = _checked(descs, nixlXferDList).getType(), descs._rows
        prepared = self._backend().prepare(as_text(name), memory, rows)
        prepared.look_ahead()
        return self._keep(self._lists, prepared)

    def releasedDlistH(self, handle: int) -> nixl_status_t:
        self._lists.pop(handle, None)
        return NIXL_SUCCESS

    def makeXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_side: int,
        local_indices: Any,
        remote_side: int,
        remote_indices: Any,
        notif_msg: _Text = "",
        backend: _Handles = (),
        skip_desc_merg: bool = False,
    ) -> int:
        local, remote = _by_handle(self._lists, local_side), _by_handle(self._lists, remote_side)
        sides = local, local.select(local_indices), remote, remote.select(remote_indices)
        transfer = Transfer(self._backend().memory, operation == NIXL_READ, *sides)
        transfer.notification, transfer.merges = self._signed(notif_msg), not skip_desc_merg
        return self._keep(self._transfers, transfer)

    def createXferReq(
        self,
        operation: nixl_xfer_op_t,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: _Text,
        notif_msg: _Text = "",
        backend: _Handles = (),
    ) -> int:
        ours, name = self._backend(), as_text(remote_agent)
        ours.agent(name)
        local, remote = (
            ours.prepare(owner, _checked(descs, nixlXferDList).getType(), descs._rows)
            for owner, descs in [(NIXL_INIT_AGENT, local_descs), (name, remote_descs)]
        )
        sides = local, local.rows, remote, remote.rows
        transfer = Transfer(ours.memory, operation == NIXL_READ, *sides)
        transfer.notification = self._signed(notif_msg)
        return self._keep(self._transfers, transfer)

    def _signed(self, notif_msg: _Text) -> bytes | None:
        text = as_bytes(notif_msg)
        return self._backend().sign(text) if text else None

    def estimateXferCost(self, req_handle: int) -> tuple[int, int, int]:
        """Microseconds, their margin and the method, which is unknown without a connection."""
        transfer = _by_handle(self._transfers, req_handle)
        connection = transfer.agent.latest
        if not connection.alive:
            return 0, 0, -1
        duration = round(connection.peer().estimate(transfer.size) * 1e6)
        return duration, duration, NIXL_COST_ANALYTICAL_BACKEND

    def postXferReq(self, reqh: int, notif_msg: _Text = "") -> nixl_status_t:
        ended = _by_handle(self._transfers, reqh).post(self._signed(notif_msg))
        return NIXL_SUCCESS if ended else NIXL_IN_PROG

    def getXferStatus(self, reqh: int) -> nixl_status_t:
        return NIXL_SUCCESS if _by_handle(self._transfers, reqh).check() else NIXL_IN_PROG

    def getXferTelemetry(self, reqh: int) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise nixlNoTelemetryError("make the agent with capture_telemetry=True")
        return _by_handle(self._transfers, reqh).telemetry()

    def queryXferBackend(self, reqh: int) -> int:
        _by_handle(self._transfers, reqh)
        return _BACKEND_HANDLE

    def releaseXferReq(self, reqh: int) -> nixl_status_t:
        if transfer := self._transfers.get(reqh):
            transfer.stop(nixlCancelledError("the transfer's handle was released"))
            self._transfers.pop(reqh, None)
        return NIXL_SUCCESS

    # Notifications

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: _Handles = ()
    ) -> dict[str, list[bytes]]:
        notifications = {name: list(texts) for name, texts in notif_map.items()}
        self._backend(nixlBackendError).inbox.take(notifications)
        return notifications

    def genNotif(self, remote_agent: _Text, msg: _Text, backends: _Handles = ()) -> nixl_status_t:
        self._backend(nixlBackendError).notify(as_text(remote_agent), as_bytes(msg))
        return NIXL_SUCCESS

    # Metadata

    def getLocalMD(self) -> bytes:
        return self._backend(nixlInvalidParamError).metadata()

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: _Handles = ()
    ) -> bytes:
        return self._backend().metadata(_checked(descs, nixlRegDList), inc_conn_info)

    def loadRemoteMD(self, metadata: _Text) -> bytes:
        return as_bytes(self._backend(nixlBackendError).load(as_bytes(metadata)))

    def invalidateRemoteMD(self, remote_agent: _Text) -> nixl_status_t:
        with contextlib.suppress(nixlNotFoundError):
            self._backend().remove(as_text(remote_agent))
        return NIXL_SUCCESS

    def checkRemoteMD(self, remote_agent: _Text, descs: nixlXferDList) -> nixl_status_t:
        table = self._backend().table(as_text(remote_agent)) if self._made.done() else None
        rows = _checked(descs, nixlXferDList)._rows
        if table and (table.find(descs.getType(), rows) >= 0).all():
            return NIXL_SUCCESS
        return NIXL_ERR_NOT_FOUND

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._exchange.send(self.getLocalMD(), ip_addr, port)

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: _Handles = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        self._exchange.send(self.getLocalPartialMD(descs, inc_conn_info), ip_addr, port)

    def fetchRemoteMD(
        self, remote_agent: _Text, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        """As in NIXL, whichever agent listens there is loaded."""
        self._exchange.fetch(self._backend(nixlBackendError), ip_addr, port)

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._exchange.invalidate(self._name, ip_addr, port)
