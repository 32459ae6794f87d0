"""An agent: a node that has joined a directory, with its memory and its links."""

import contextlib
import json
import os
import threading
import time
from typing import Any, Self

import towline
from towline import Message, Op, Peer, RemoteRegion
from towline.compat._exit import at_exit
from towline.compat._losses import print_loss
from towline.compat.dlslime import _registry
from towline.compat.dlslime._allocation import Allocation
from towline.compat.dlslime._connection import TRANSPORTS, Link, PeerConnection
from towline.compat.dlslime._endpoint import CONTROL, FORMAT, Assign, Chunk, Stream
from towline.compat.dlslime._futures import Future
from towline.compat.dlslime._pool import (
    Host,
    RDMAContext,
    RDMAMemoryPool,
    Registration,
    by_name,
    region_name,
)
from towline.compat.dlslime._topology import record_of, topology_of

_REGION_TABLE = "dlslime.regions"
_CONNECTING = 5.0  # Seconds that a transfer waits for a link that is being made.

Nic = str | None

_running: dict["PeerAgent", int] = {}  # With the id of the process that made each.


class PeerAgent:
    """Lasts until shutdown() or the interpreter's exit. The hardware arguments are only hints."""

    def __init__(
        self,
        ctrl_url: str = _registry.DEFAULT_URL,
        alias: str | None = None,
        device: str | None = None,
        scope: str | None = None,
        *,
        nanoctrl_url: str | None = None,
    ) -> None:
        """`nanoctrl_url` is what earlier releases of DLSlime 0.1 call `ctrl_url`."""
        self.ctrl_url = self.nanoctrl_url = ctrl_url = nanoctrl_url or ctrl_url
        self.device, self.scope = device, scope
        place = _registry.locate(ctrl_url)
        self._lock = threading.RLock()
        self._connections: dict[str, PeerConnection] = {}
        self._pool, self._host = RDMAMemoryPool(RDMAContext()), Host()
        self._pool._attach(self._host)
        self._host.node.serve(_REGION_TABLE, lambda _: json.dumps(self._region_table()).encode())
        self._control: Op[Message] | None = None
        epoch = int(time.time())
        self._about = {"dlslime": FORMAT, "device": device, "epoch": epoch}
        with contextlib.ExitStack() as undo:
            undo.callback(self._host.close)
            try:
                self._store = _registry.open_registry(self._host.node, *place, self._relist)
                undo.callback(self._store.close)
                self._directory = self._join(alias)
                self.alias = self._directory.name
                # The registry may have been replaced by now, and so not list this agent.
                topology = topology_of(self._host.node)
            except towline.Error as error:
                raise RuntimeError(f"cannot register at {ctrl_url}: {error}") from error
            undo.pop_all()
        self._record = json.dumps(record_of(topology, device, epoch))
        nic = json.loads(self._record)["nics"][0]
        self._nic: str = device or nic["name"]
        self._place = {
            "agent_name": self.alias,
            "device": self._nic,
            "ib_port": nic["ports"][0]["port"],
            "link_type": nic["ports"][0]["link_type"],
        }
        self._listen()
        _running[self] = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Frees the alias and wakes every waiter. Afterwards no peer can touch the memory.

        Raises RuntimeError, when all that is done, if a finished send may not have arrived.
        """
        _running.pop(self, None)
        for connection in list(self._connections.values()):
            connection.endpoint._queue.drain()
        with contextlib.suppress(towline.Error):  # A forked child leaves its parent's agent alone.
            self._directory.close().wait()
        self._pool._detach(self._host)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._drop_links)
            afterwards.callback(self._store.close)
            self._host.close()

    def _drop_links(self) -> None:
        with self._lock:
            connections, self._connections = self._connections, {}
            self._pool._release_owned()
            self._pool = RDMAMemoryPool()
        for connection in connections.values():
            connection._settle(towline.Closed("the agent has shut down"))
            connection.endpoint._down.set()
        for connection in connections.values():
            if connection.endpoint._may_hide_loss:
                connection.endpoint.shutdown()

    def list_agents(self) -> list[str]:
        """The live aliases of the scope, sorted. It includes this agent's."""
        return sorted({*self._members(), *self._records()})

    def get_resource(self, peer_alias: str | None = None) -> dict[str, Any] | None:
        """The resource record of this agent or of a peer. None for an unknown alias."""
        if peer_alias in (None, self.alias):
            return {**json.loads(self._record), "memory_keys": self.list_mem_keys()}
        if (member := self._members().get(peer_alias)) is None:
            resource: dict[str, Any] | None = self._records().get(peer_alias, {}).get("resource")
            return resource
        record = record_of(member.topology, member.metadata["device"], member.metadata["epoch"])
        with contextlib.suppress(towline.Error):  # A dead agent stays listed for a while.
            table = self._ask_region_table(member.name, self._host.node.peer_timeout)
            record["memory_keys"] = sorted(table)
        return record

    def connect_to(
        self,
        peer_alias: str,
        local_device: Nic = None,
        peer_device: Nic = None,
        ib_port: int | None = 1,
        qp_num: int | None = 1,
        min_bw: object = None,
        transport: str | None = "rdma",
        local_host: str | None = None,
        local_port: int = 0,
    ) -> PeerConnection:
        """Starts a link, which both sides can then use. The peer may register later.

        `transport` chooses which of DLSlime's endpoints the link acts like, not its path.
        """
        if not isinstance(peer_alias, str) or not peer_alias:
            raise TypeError(f"peer_alias must be a non-empty str, not {peer_alias!r}")
        if peer_alias == self.alias:
            raise ValueError(f"connect_to cannot target this agent's own alias, {peer_alias!r}")
        qp_num, wanted = qp_num or 1, (transport or "rdma").lower()
        if wanted not in ("auto", *TRANSPORTS):
            raise ValueError(f"unsupported transport {transport!r}: pass auto, rdma, tcp or nvlink")
        with self._lock:
            self._catch_up()
            connection = self._link_to(peer_alias, wanted)
            if wanted not in ("auto", connection.transport):
                raise RuntimeError(
                    f"the link to {peer_alias!r} has transport={connection.transport!r}, so it "
                    f"cannot have transport={wanted!r}: pass the same on both sides"
                )
            if connection._qp_num is None:
                connection._qp_num = qp_num
                connection.local_nic = local_device or connection.local_nic
                connection.remote_nic = peer_device or connection.remote_nic
            elif connection._qp_num != qp_num:
                raise RuntimeError(
                    f"the link to {peer_alias!r} exists with qp_num={connection._qp_num}, so it "
                    f"cannot have qp_num={qp_num}"
                )
        return connection

    def query_connection(
        self, peer_alias: str, *, local_nic: Nic = None, remote_nic: Nic = None
    ) -> PeerConnection | None:
        self._catch_up()
        return self._connections.get(peer_alias)

    def get_connections(self) -> dict[str, dict[str, PeerConnection]]:
        with self._lock:
            self._catch_up()
            return {alias: {each.conn_id: each} for alias, each in self._connections.items()}

    def register_memory_region(self, mr_name: str, ptr: int, offset: int, length: int) -> int:
        """Registers `offset + length` bytes at `ptr`. A known name keeps its handle and memory."""
        return self._pool._register_once(region_name(mr_name), ptr, offset, length)

    def register_dmabuf_memory_region(
        self, mr_name: str, fd: int, offset: int, length: int, iova: int
    ) -> int:
        """As on a pool, but the name must be new. The caller may close `fd` afterwards."""
        if not mr_name:
            raise ValueError("mr_name must not be empty")
        with self._pool._lock:
            if self._pool.get_handle(mr_name) >= 0:
                raise ValueError(f"Memory region {mr_name!r} is already registered")
            return self._pool.register_dmabuf_memory_region(fd, offset, length, iova, mr_name)

    def allocate_memory_region(
        self,
        name: str,
        length: int,
        *,
        memory_kind: str = "cuda_fabric",
        local_device: str | None = None,
    ) -> "PeerMemoryRegion":
        """Allocates and registers memory on the GPU `local_device`, such as "cuda:1"."""
        if memory_kind != "cuda_fabric" or not name:
            raise ValueError('an allocation needs a name, and its memory_kind is "cuda_fabric"')
        if not (index := (local_device or "0").removeprefix("cuda:")).isdecimal():
            raise ValueError(f'name the GPU by its index, as in "cuda:0", not {local_device!r}')
        with self._pool._lock:
            if self._pool.get_handle(name) >= 0:
                raise ValueError(f"Memory region {name!r} is already registered")
            allocation = Allocation(int(index), int(length))
            handle = self.register_memory_region(name, allocation.address, 0, allocation.length)
            self._pool._allocations[handle] = allocation
        return PeerMemoryRegion(self, name, handle, allocation)

    def unregister_memory_region(self, mr_name: str) -> bool:
        """Whether it was registered. Afterwards no peer can touch the memory."""
        if self._pool.unregister_memory_region(mr_name := region_name(mr_name)) != 0:
            return False
        with self._lock:
            self._catch_up()
            peers = [each.endpoint._peer for each in self._connections.values()]
        for told in [_tell(peer, withdrawn=mr_name) for peer in peers if peer and peer.alive]:
            with contextlib.suppress(towline.Error):
                told.wait()
        return True

    def get_handle(
        self,
        mr_name: str,
        peer_alias: str | None = None,
        resource_key: object = None,
        endpoint: object = None,
    ) -> int:
        """The handle of a local region, or of a connected peer's."""
        if peer_alias in (None, self.alias):
            return self._registered(mr_name).handle
        link = self._endpoint(peer_alias)
        self._catch_up()
        try:
            link._published(mr_name)
        except towline.Error as error:
            raise RuntimeError(f"cannot look {mr_name!r} up: {error}") from error
        return link._remote_handle(mr_name, by_name(mr_name))

    def get_mr_info(
        self,
        peer_alias: str,
        mr_name: str,
        resource_key: object = None,
        *,
        validate_cache: bool = False,
    ) -> dict[str, Any] | None:
        return self._regions_of(peer_alias).get(mr_name)

    def list_mem_keys(self, peer_alias: str | None = None) -> list[str]:
        return sorted(self._regions_of(peer_alias))

    def read(
        self,
        peer_alias: str,
        assign: Assign,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        """`assign`: (name, local offset, remote offset, length) tuples.

        They may also have a local and a remote name, or be as for RDMAEndpoint.read().
        """
        return self._endpoint(peer_alias)._access(RemoteRegion.read, assign, stream)

    def write(
        self,
        peer_alias: str,
        assign: Assign,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        return self._endpoint(peer_alias)._access(RemoteRegion.write, assign, stream)

    def write_with_imm(
        self,
        peer_alias: str,
        assign: Assign,
        imm_data: int = 0,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        return self._endpoint(peer_alias).write_with_imm(assign, imm_data, stream)

    def imm_recv(
        self,
        peer_alias: str,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        return self._endpoint(peer_alias).imm_recv(stream)

    def send(
        self,
        peer_alias: str,
        chunk: Chunk,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        return self._endpoint(peer_alias).send(chunk, stream)

    def recv(
        self,
        peer_alias: str,
        chunk: Chunk,
        stream: Stream = None,
        *,
        local_nic: Nic = None,
        remote_nic: Nic = None,
    ) -> Future:
        return self._endpoint(peer_alias).recv(chunk, stream)

    def _join(self, alias: str | None) -> towline.Directory:
        scope = _registry.scope_of_agents(self.scope)
        while True:
            try:
                name = alias or _registry.new_alias(self._store, self.scope)
                return self._host.node.join(
                    self._store, scope=scope, name=name, metadata=self._about
                )
            except towline.PeerLost:
                pass  # An idle registry has left in mid-call. The next call waits for another.
            except towline.AccessDenied as error:
                if alias:
                    raise RuntimeError(f"registration conflict: {error}") from error

    def _relist(self) -> None:
        """Lists the agent in a new registry, without waiting for the lease's next renewal."""
        if hasattr(self, "_directory"):
            with contextlib.suppress(towline.Error):
                self._directory.update(self._about)

    def _members(self) -> dict[str, towline.Member]:
        """A NanoCtrlClient that is looking at the scope is a member too, but has no metadata."""
        try:
            return {name: each for name, each in self._directory.members().items() if each.metadata}
        except towline.Error as error:
            raise RuntimeError(f"cannot ask the registry {self.ctrl_url}: {error}") from error

    def _records(self) -> dict[str, dict[str, Any]]:
        try:
            return _registry.records(self._store, self.scope)
        except towline.Error as error:
            raise RuntimeError(f"cannot ask the registry {self.ctrl_url}: {error}") from error

    def _registered(self, name: str) -> Registration:
        if (entry := self._pool._by_name.get(name)) is None:
            raise RuntimeError(f"memory region {name!r} is not registered on {self.alias!r}")
        return entry

    def _region_table(self) -> dict[str, dict[str, Any]]:
        return {
            name: {**self._place, "mr_name": name, **info, "lkey": info["rkey"]}
            for name, info in self._pool.mr_info().items()
        }

    def _ask_region_table(self, alias: str, timeout: float) -> dict[str, dict[str, Any]]:
        peer = self._directory.connect(alias, timeout=timeout).wait()
        return dict(json.loads(bytes(peer.call(_REGION_TABLE, timeout=timeout).wait())))

    def _regions_of(self, alias: str | None) -> dict[str, dict[str, Any]]:
        if alias is None or alias == self.alias:
            return self._region_table()
        try:
            return (
                self._ask_region_table(alias, _registry.REGISTRY_TIMEOUT)
                if alias in self._members()
                else {}
            )
        except towline.Error as error:
            raise RuntimeError(f"cannot ask {alias!r} for its regions: {error}") from error

    def _endpoint(self, alias: str) -> Link:
        connection = self._connections.get(alias)
        if connection is None or not connection.is_connected():
            if connection := self.query_connection(alias):
                connection._settled.wait(_CONNECTING)
            if connection is None or connection.endpoint._peer is None:
                raise RuntimeError(
                    f"connection to {alias!r} not found: call connect_to(), and wait for it"
                )
        return connection.endpoint

    def _await_peer(self, alias: str) -> Peer:
        """Returns the connection of the link to `alias`, or the one that a later link will use."""
        connection = self.query_connection(alias)
        peer = connection.endpoint._peer if connection else None
        return peer or self._directory.connect(alias, timeout=None).wait()

    def _link_to(self, alias: str, wanted: str) -> PeerConnection:
        """Starts a link unless there is one. The caller holds the lock."""
        connection = self._connections.get(alias)
        if connection is None or connection._is_spent():
            connecting = self._directory.connect(alias, timeout=None)
            made = connection = self._replace(alias, wanted.replace("auto", "rdma"))
            made.selection_reason = "automatic" if wanted == "auto" else "explicit_request"
            connecting.on_done(lambda op: self._on_connected(made, op))
        return connection

    def _replace(self, alias: str, transport: str) -> PeerConnection:
        if before := self._connections.get(alias):
            before.endpoint._down.set()
        connection = self._connections[alias] = PeerConnection(self, alias, transport)
        return connection

    def _on_connected(self, connection: PeerConnection, connecting: Op[Peer]) -> None:
        """Sends our alias. The link is usable once the peer's node has received it."""
        if error := connecting.exception():
            connection._settle(error)
            return
        peer = connecting.result()
        with self._lock:  # The peer may use the link at once, so it must hear of withdrawals.
            connection.endpoint._peer = connection.endpoint._peer or peer

        def settle(told: Op[Any]) -> None:
            told.exception()  # A peer that has left shows in the connection's state.
            connection._settle(peer)

        _tell(
            peer, alias=self.alias, nic=connection.local_nic, transport=connection.transport
        ).on_done(settle)

    def _listen(self) -> None:
        self._control = self._host.node.recv(space=CONTROL)
        self._control.on_done(lambda _: self._catch_up())

    def _catch_up(self) -> None:
        """Handles peers' control messages. Calls do this too, since the callback thread may lag."""
        with self._lock:
            while (op := self._control) and op.done():
                self._control = None
                if op.exception() is None:  # Otherwise the node has closed.
                    self._listen()
                    self._on_control(op.result().peer, json.loads(bytes(op.result().data)))

    def _on_control(self, peer: Peer, news: dict[str, Any]) -> None:
        if "link_to" in news:  # This and the next come from a NanoCtrlClient.
            with contextlib.suppress(towline.Closed):
                for alias in set(news["link_to"]) - {self.alias}:
                    self._link_to(alias, "auto")
            return
        if "unlink" in news:
            for each in self._connections.values():
                if linked := each.endpoint._peer:
                    linked.close().on_done(Op.exception)
            return
        if "withdrawn" in news:
            for each in self._connections.values():
                if each.endpoint._peer == peer:
                    each.endpoint._withdrawn(news["withdrawn"])
            return
        connection = self._connections.get(news["alias"])
        if connection is None or (
            connection._settled.is_set() and connection.endpoint._peer != peer
        ):
            connection = self._replace(news["alias"], news["transport"])
        connection.remote_nic = news["nic"]
        connection._settle(peer)


class PeerMemoryRegion:
    """What allocate_memory_region() gives. It lasts until close() or the agent's shutdown."""

    memory_kind = "cuda_fabric"

    def __init__(self, agent: PeerAgent, name: str, handle: int, allocation: Allocation) -> None:
        self._agent, self._handle, self.name = agent, handle, name
        self.ptr, self.device = allocation.address, f"cuda:{allocation.gpu}"
        self.length = self.allocation_size = allocation.length

    def close(self) -> None:
        if self._agent._pool.get_handle(self.name) == self._handle:
            self._agent.unregister_memory_region(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


@at_exit
def _shut_down_all() -> None:
    for agent, process in list(_running.items()):
        try:
            if process == os.getpid():
                agent.shutdown()
        except RuntimeError as error:
            print_loss(error)


def _tell(peer: Peer, **news: object) -> Op[Any]:
    """Sends a control message. The op ends when the peer's node has received it."""
    return towline.gather([peer.send(json.dumps(news).encode(), space=CONTROL), peer.flush()])


def start_peer_agent(
    ctrl_url: str = _registry.DEFAULT_URL,
    alias: str | None = None,
    device: str | None = None,
    scope: str | None = None,
    *,
    nanoctrl_url: str | None = None,
) -> PeerAgent:
    """Gives an agent that others can see. If this host should run the registry, it starts one."""
    return PeerAgent(nanoctrl_url or ctrl_url, alias, device, scope)
