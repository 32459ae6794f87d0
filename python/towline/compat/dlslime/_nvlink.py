"""DLSlime's NVLink transport, whose calls differ in detail from those of its RDMA one."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import towline
from towline import Peer, RemoteRegion
from towline.compat.dlslime import _allocation
from towline.compat.dlslime._endpoint import FORMAT, Assign, Endpoint, Stream
from towline.compat.dlslime._futures import Future, ReadWriteFuture
from towline.compat.dlslime._pool import Host, RDMAMemoryPool, by_key, region_name


class NVLinkEndpoint(Endpoint):
    """Reaches the regions of any number of peers. The settings choose the path to each.

    DLSlime puts a copy on the stream, so programs need not wait for its future. Here a transfer
    has therefore ended when its call returns, and the call raises if it has failed.
    """

    def __init__(self, device_index: int = -1) -> None:
        self._start_node(RDMAMemoryPool())
        self._gpu = max(device_index, 0)

    def _set_up(self, pool: RDMAMemoryPool, host: Host) -> None:
        super()._set_up(pool, host)
        self._gpu = 0
        self._peers: dict[str, Peer] = {}  # By the address of their node.
        self._owners: dict[str, Peer] = {}  # By the region to look up.
        self._remote_info: dict[str, dict[str, Any]] = {}

    def register_memory_region(
        self, addr: int, offset: int, length: int, name: str | int | None = None
    ) -> int:
        """Registers `offset + length` bytes at `addr`. A known name moves to this memory.

        Four integers are RDMAEndpoint's (mr_key, data_ptr, offset, length), which LMDeploy passes.
        """
        if name is not None and not isinstance(name, str):
            return self.register_memory_region(offset + length, 0, name, region_name(addr))
        name = f"auto_{addr:#x}" if name is None else name
        with self._pool._lock:
            self._pool._free_name(name, addr)
            return self._pool.register_memory_region(addr, offset + length, name)

    def unregister_memory_region(self, handle: int) -> int:
        return self._pool.unregister_memory_region(operator.index(handle))

    def allocate_fabric_memory_region(self, length: int, name: str | None = None) -> dict[str, Any]:
        """Allocates GPU memory and registers it. It lasts until it is unregistered."""
        allocation = _allocation.Allocation(self._gpu, length)
        name = f"auto_{allocation.address:#x}" if name is None else name
        sizes = {"length": length, "allocation_size": length}
        handle = self._adopt(allocation, name)
        return {"ptr": allocation.address, "handle": handle, "name": name, **sizes}

    def register_fabric_memory_region(
        self, mr_info: Mapping[str, Any], name: str | None = None
    ) -> int:
        """Registers what another endpoint of this process has allocated."""
        name = mr_info["name"] if name is None else name
        if (handle := self.get_mr_handle(name)) >= 0:
            return handle
        return self._adopt(_allocation.find(bytes(mr_info["fabric_handle"])), name)

    def _adopt(self, allocation: _allocation.Allocation, name: str) -> int:
        handle = self.register_memory_region(allocation.address, 0, allocation.length, name)
        self._pool._allocations[handle] = allocation
        return handle

    def register_remote_memory_region(  # type: ignore[override]
        self, mr_info: Mapping[str, Any], name: str | None = None
    ) -> int:
        """Needs no connect(). As in DLSlime, a known name keeps its region."""
        if not (name := mr_info.get("name") if name is None else name):
            return -1
        if name not in self._remote_info:
            if owner := mr_info.get("owner"):
                self._owners[by_key(mr_info["rkey"], mr_info["addr"])] = self._reach(owner)
            super().register_remote_memory_region(name, mr_info)
            self._remote_info[name] = {**mr_info, "name": name}
        return self._remote_handles[name]

    def get_mr_handle(self, name: str) -> int:
        return self._pool.get_handle(name)

    def get_remote_mr_handle(self, name: str) -> int:
        return self._remote_handles.get(name, -1)

    def mr_info(self) -> dict[str, dict[str, Any]]:
        """Each entry leads to this endpoint, so whoever has one can reach all of its memory."""
        entries, owner = super().mr_info(), self._address()
        for entry in entries.values():
            entry |= {"owner": owner, "handle_type": "cuda_ipc"}
            if allocation := self._pool._allocations.get(entry["handle"]):
                entry |= {"handle_type": "fabric", "fabric_handle": list(allocation.key)}
                entry["allocation_size"] = allocation.length
        return entries

    def remote_mr_info(self) -> dict[str, dict[str, Any]]:
        return dict(self._remote_info)

    def connect(self, endpoint_info: Mapping[str, Any]) -> int:
        """Registers the peer's regions in the order of their names."""
        if not isinstance(endpoint_info, Mapping) or endpoint_info.get("towline") != FORMAT:
            raise RuntimeError(
                "connect() takes the dict from the other side's endpoint_info(), and both sides "
                "must run on this version of towline"
            )
        for name, entry in sorted(endpoint_info["mr_info"].items()):
            self.register_remote_memory_region(entry, name)
        return 0

    def read(self, assign: Assign, stream: Stream = None) -> Future:
        """`assign`: (local, remote, remote offset, local offset, length), by handles or names."""
        return self._access(RemoteRegion.read, map(self._with_handles, assign), stream)

    def write(self, assign: Assign, stream: Stream = None) -> Future:
        return self._access(RemoteRegion.write, map(self._with_handles, assign), stream)

    def send(self, *args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("the NVLink transport only reads and writes: use RDMA or TCP")

    recv = write_with_imm = imm_recv = send

    def _with_handles(self, row: Sequence[Any]) -> Sequence[Any]:
        if len(row) != 5 or not isinstance(row[0], str):
            return row
        handles = self.get_mr_handle(row[0]), self.get_remote_mr_handle(row[1])
        if -1 in handles:
            side, name = ("local", row[0]) if handles[0] < 0 else ("remote", row[1])
            raise RuntimeError(f"the {side} memory region {name!r} is not registered")
        return *handles, *row[2:]

    def _submit(self, *args: Any) -> Future:
        future = super()._submit(*args)
        assert isinstance(future, ReadWriteFuture)
        future.wait()
        return future

    def _reach(self, address: str) -> Peer:
        if address not in self._peers:
            try:
                self._peers[address] = self._host.node.connect(bytes.fromhex(address)).wait()
            except towline.Error as error:
                raise RuntimeError(f"cannot connect the endpoint: {error}") from error
        self._peer = self._peer or self._peers[address]
        return self._peers[address]

    def _look_up(self, target: str) -> RemoteRegion:
        return (self._owners.get(target) or self._connected()).region(target).wait()
