"""The classes that programs use: nixl_agent, its configuration and its handles."""

import contextlib
import pickle
import sys
import time
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from towline.compat.nixl import _bindings as nixlBind
from towline.compat.nixl import _descriptors
from towline.compat.nixl._bindings import DEFAULT_COMM_PORT as DEFAULT_COMM_PORT
from towline.compat.nixl._bindings import nixlAgent, nixlRegDList, nixlRemoteDList, nixlXferDList
from towline.compat.nixl._types import NixlError, as_bytes, as_text
from towline.compat.nixl.logging import get_logger

logger = get_logger("api")

nixl_backend_handle = int

_List = TypeVar("_List", nixlRegDList, nixlXferDList, nixlRemoteDList)
_Text = str | bytes
_Names = Iterable[str]
_STATES = {nixlBind.NIXL_SUCCESS: "DONE", nixlBind.NIXL_IN_PROG: "PROC"}
_GRACE = 1.0  # Seconds that a transfer gets to finish, if the program drops its handle.


class _Handle:
    __slots__ = ("_agent", "_handle", "_released")

    def __init__(self, agent: nixlAgent, value: int) -> None:
        self._agent, self._handle, self._released = agent, value, False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._handle:#x}, released={self._released})"


class nixl_prepped_dlist_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        self._agent.releasedDlistH(self._handle)
        self._released = True

    __del__ = release


class nixl_xfer_handle(_Handle):
    __slots__ = ()

    def release(self) -> None:
        """Cancels the transfer if it is in progress. Afterwards nothing touches its memory."""
        self._agent.releaseXferReq(self._handle)
        self._released = True

    def __del__(self) -> None:
        """NIXL finishes a small transfer within transfer(), so programs drop such handles."""
        if self._released or sys.is_finalizing():
            return
        deadline = time.monotonic() + _GRACE
        with contextlib.suppress(NixlError):
            while self._agent.getXferStatus(self._handle) and time.monotonic() < deadline:
                pass
        self.release()


class nixl_thread_sync_t(Enum):
    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


class nixl_agent_config:
    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: _Names = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode is a nixl_thread_sync_t, not {type(sync_mode).__name__}")
        self.enable_pthread, self.enable_listen = enable_prog_thread, enable_listen_thread
        self.port, self.capture_telemetry = listen_port, capture_telemetry
        self.num_threads, self.backends, self.sync_mode = num_threads, list(backends), sync_mode


class _WrongForm(Exception):
    """Of descriptors. NIXL logs that, and gives None."""


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor))


def _describe(tensors: list[Any]) -> tuple[str, _descriptors.Rows]:
    if len({tensor.device for tensor in tensors}) > 1:
        raise _WrongForm("the tensors are on several devices: make one list for each")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise _WrongForm("a tensor is not contiguous: pass tensor.contiguous(), or its storage")
    device = tensors[0].get_device()
    rows = [(one.data_ptr(), one.numel() * one.element_size(), max(device, 0)) for one in tensors]
    return "DRAM" if device < 0 else "VRAM", np.array(rows, np.int64)


class nixl_agent:
    """Any thread may call it. Where a call takes `backends`, they must have been created."""

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        below = nixlBind.nixlAgentConfig(config.enable_pthread, config.enable_listen, config.port)
        below.captureTelemetry = config.capture_telemetry
        self.agent = nixlAgent(agent_name, below)
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.plugin_list = self.agent.getAvailPlugins()
        plugins = {name: self.agent.getPluginParams(name) for name in self.plugin_list}
        self.plugin_b_options = {name: options for name, (options, _) in plugins.items()}
        self.plugin_mem_types = {name: memories for name, (_, memories) in plugins.items()}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.nixl_ops = {"READ": nixlBind.NIXL_READ, "WRITE": nixlBind.NIXL_WRITE}
        self.nixl_mems = {
            **dict.fromkeys(["DRAM", "cpu"], nixlBind.DRAM_SEG),
            **dict.fromkeys(["VRAM", "cuda"], nixlBind.VRAM_SEG),
            "FILE": nixlBind.FILE_SEG,
            "BLOCK": nixlBind.BLK_SEG,
            "OBJ": nixlBind.OBJ_SEG,
        }
        threads = {"num_threads": str(config.num_threads)} if config.num_threads > 0 else {}
        for name in config.backends:
            if name in plugins:
                self.create_backend(name, threads)
            else:
                logger.warning("towline has no plug-in %r, so that back end is left out", name)

    def _handles_of(self, backends: _Names | None) -> list[int]:
        return [self.backends[name] for name in backends or ()]

    # Back ends

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return self.plugin_b_options.get(backend, {})

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        self.backends[backend] = handle = self.agent.createBackend(backend, initParams or {})
        options, memories = self.agent.getBackendParams(handle)
        self.backend_options[backend], self.backend_mems[backend] = options, memories

    # Descriptors

    def _list_of(self, kind: type[_List], descs: Any, mem_type: str | None) -> _List:
        fields = 3 + kind._has_extra
        if isinstance(descs, kind):
            return descs
        if isinstance(descs, nixlRegDList | nixlXferDList | nixlRemoteDList):
            raise _WrongForm(f"this is a {type(descs).__name__}, and a {kind.__name__} is needed")
        if _is_tensor(descs) or _is_tensor(descs[0]):
            mem_type, descs = _describe([descs] if _is_tensor(descs) else descs)
        elif isinstance(descs, np.ndarray):
            if descs.shape[1:] != (3,):
                raise _WrongForm(f"an array of them has the shape (n, 3), not {descs.shape}")
        elif not isinstance(descs[0], tuple) or len(descs[0]) != fields:
            raise _WrongForm(f"give tensors, an array, or a list of tuples of {fields} fields")
        if mem_type is None:
            raise _WrongForm("give mem_type, which only tensors do without")
        return kind(self.nixl_mems[mem_type], descs if hasattr(descs, "shape") else list(descs))

    def _list_or_none(self, kind: type[_List], descs: Any, mem_type: str | None) -> _List | None:
        try:
            return self._list_of(kind, descs, mem_type)
        except _WrongForm as error:
            logger.error("cannot make descriptors: %s", error)
            return None

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """From tensors, an (n, 3) array, or tuples of (address, length, device, info)."""
        return self._list_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """From tensors, an (n, 3) array, or tuples of (address, length, device)."""
        return self._list_or_none(nixlXferDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        """From tuples of (address, length, device, agent)."""
        return self._list_or_none(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: object) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return _descriptors.deserialize(serialized_descs)

    # Memory

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: _Names = ()
    ) -> nixlRegDList:
        """The program keeps the memory until it has deregistered it."""
        descs: nixlRegDList = self.get_reg_descs(reg_list, mem_type)
        self.agent.registerMem(descs, self._handles_of(backends))
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: _Names = ()) -> None:
        """Afterwards nothing touches the memory. Transfers that were using it fail."""
        self.agent.deregisterMem(dereg_list, self._handles_of(backends))

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> Any:
        if backend not in self.backends:
            raise ValueError(f"there is no back end {backend!r}, only {list(self.backends)}")
        self.agent.queryMem(self.get_reg_descs(reg_list, mem_type), self.backends[backend])

    def prep_mem_view(self, dlist: object, *, backends: _Names | None = None) -> int:
        self.agent.prepMemView(dlist, self._handles_of(backends))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)

    # Transfers

    def make_connection(self, remote_agent: _Text, backends: _Names = ()) -> None:
        self.agent.makeConnection(remote_agent, self._handles_of(backends))

    def prep_xfer_dlist(
        self, agent_name: _Text, xfer_list: Any, mem_type: str | None = None, backends: _Names = ()
    ) -> nixl_prepped_dlist_handle:
        """The local side's name is "NIXL_INIT_AGENT" or "". An (n, 5) array has runs of
        (address, length, device, stride, count)."""
        name = nixlBind.NIXL_INIT_AGENT if agent_name == "NIXL_INIT_AGENT" else agent_name
        if not isinstance(xfer_list, np.ndarray) or xfer_list.shape[1:] != (5,):
            descs = [self.get_xfer_descs(xfer_list, mem_type)]
        elif mem_type is None:
            raise ValueError("an array of runs needs mem_type")
        else:
            descs = [self.nixl_mems[mem_type], xfer_list]
        handle = self.agent.prepXferDlist(name, *descs, backend=self._handles_of(backends))
        return nixl_prepped_dlist_handle(self.agent, handle)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: _Text = b"",
        backends: _Names = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        sides = local_xfer_side._handle, local_indices, remote_xfer_side._handle, remote_indices
        rest = notif_msg, self._handles_of(backends), skip_desc_merge
        handle = self.agent.makeXferReq(self.nixl_ops[operation], *sides, *rest)
        return nixl_xfer_handle(self.agent, handle)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: _Text,
        notif_msg: _Text = b"",
        backends: _Names = (),
    ) -> nixl_xfer_handle:
        rest = remote_agent, notif_msg, self._handles_of(backends)
        handle = self.agent.createXferReq(
            self.nixl_ops[operation], local_descs, remote_descs, *rest
        )
        return nixl_xfer_handle(self.agent, handle)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: _Text = b"") -> str:
        """Gives "DONE" or "PROC" without waiting. A failure is raised here, or by a check."""
        return _STATES[self.agent.postXferReq(handle._handle, notif_msg)]

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return _STATES[self.agent.getXferStatus(handle._handle)]

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        duration, margin, method = self.agent.estimateXferCost(req_handle._handle)
        known = method == nixlBind.NIXL_COST_ANALYTICAL_BACKEND
        return duration, margin, "ANALYTICAL_BACKEND" if known else "UNKNOWN"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        return self.agent.getXferTelemetry(handle._handle)

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        names = {backend: name for name, backend in self.backends.items()}
        return names[self.agent.queryXferBackend(handle._handle)]

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(
        self, remote_agent_name: _Text, notif_msg: _Text, backend: str | None = None
    ) -> None:
        chosen = self._handles_of([backend] if backend else ())
        self.agent.genNotif(remote_agent_name, notif_msg, chosen)

    def get_new_notifs(self, backends: _Names = ()) -> dict[str, list[bytes]]:
        return self.agent.getNotifs({}, self._handles_of(backends))

    def update_notifs(self, backends: _Names = ()) -> dict[str, list[bytes]]:
        """Adds the new ones to `notifs`, and gives that."""
        for name, texts in self.get_new_notifs(backends).items():
            self.notifs.setdefault(name, []).extend(texts)
        return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: _Text,
        lookup_tag: bytes,
        backends: _Names = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes the oldest notification that begins with the tag, or has it, out of `notifs`."""
        texts = self.update_notifs(backends).get(as_text(remote_agent_name), [])
        matches = bytes.startswith if tag_is_prefix else bytes.__contains__
        for place, text in enumerate(texts):
            if matches(text, as_bytes(lookup_tag)):
                del texts[place]
                return True
        return False

    # Metadata

    def get_agent_metadata(self) -> bytes:
        """It holds the secret of the agent's node: see docs/security.md."""
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: _Names = ()
    ) -> bytes:
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles_of(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Gives the agent's name, as bytes."""
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: _Text) -> None:
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: _Text, descs: nixlXferDList | None = None) -> bool:
        descs = nixlXferDList(nixlBind.DRAM_SEG) if descs is None else descs
        return self.agent.checkRemoteMD(agent, descs) == nixlBind.NIXL_SUCCESS

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: _Names = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        chosen = self._handles_of(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, chosen, ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: _Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.invalidateLocalMD(ip_addr, port)
