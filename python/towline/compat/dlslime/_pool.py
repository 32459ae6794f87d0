"""Registered memory, and the nodes that offer it."""

import itertools
import operator
import secrets
import threading
import weakref
from typing import Any, NamedTuple

import towline
from towline.compat._settings import node_options
from towline.compat.dlslime import _dmabuf, _obs
from towline.compat.dlslime._allocation import Allocation


def by_name(name: str) -> str:
    """The region that an agent's peers look up. A later registration may take its place."""
    return f"name:{name}"


def by_key(rkey: int, address: int) -> str:
    """The region of one registration alone. With the address in it, an edited entry finds none."""
    return f"key:{rkey}:{address}"


def past_offset(region: str) -> str:
    """What is left of that region after its registration's offset, if it has one."""
    return f"past offset:{region}"


def region_name(name: object) -> str:
    if isinstance(name, str):
        return name
    if not hasattr(name, "__index__"):
        raise TypeError(f"a memory region's name is a str or an int, not {type(name).__name__}")
    return f"mr_{operator.index(name)}"


def _checked(data_ptr: int, length: int) -> tuple[int, int]:
    address, length = operator.index(data_ptr), operator.index(length)
    towline.buffer(address, length)  # It raises for a range that cannot be memory.
    return address, length


class Registration(NamedTuple):
    handle: int
    name: str
    address: int  # For a DMA-BUF this is its IOVA, which only names it to peers.
    length: int
    rkey: int = 0
    offset: int = 0  # What an agent's register_memory_region() was given.
    mapping: memoryview | None = None  # Of a DMA-BUF.

    def memory(self, start: int = 0, stream: int | None = None) -> memoryview:
        """The bytes from `start` on. An op that holds them keeps a DMA-BUF mapped."""
        if self.mapping is not None:
            return self.mapping[start:]
        return towline.buffer(self.address + start, self.length - start, stream=stream)

    def starts_at(self, address: int) -> bool:
        return self.mapping is None and self.address == address

    @property
    def regions(self) -> tuple[str, str]:
        return by_name(self.name), by_key(self.rkey, self.address)

    def info(self) -> dict[str, Any]:
        return {
            "handle": self.handle,
            "addr": self.address,
            "rkey": self.rkey,
            "length": self.length,
            "name": self.name,
            "offset": self.offset,
        }


class Host:
    """A node that offers a pool's memory."""

    def __init__(self) -> None:
        self.node = towline.Node(**node_options())
        self._regions: dict[str, list[towline.Region]] = {}

    def offer(self, entry: Registration) -> None:
        """A peer that has found a whole region can rely on finding its part past the offset."""
        starts = {past_offset(name): entry.offset for name in entry.regions if entry.offset}
        self._regions[entry.name] = [
            self.node.expose(name, entry.memory(start), writable=True)
            for name, start in (starts | dict.fromkeys(entry.regions, 0)).items()
        ]

    def withdraw(self, entry: Registration) -> list[towline.Op[None]]:
        return [region.close() for region in reversed(self._regions.pop(entry.name, []))]

    def close(self) -> None:
        finish_closing(self.node)


def finish_closing(owner: towline.Node | towline.Peer) -> None:
    """Closes, and raises if a finished send or notification may not have arrived.

    DLSlime has no flush, so no earlier call could report that.
    """
    try:
        owner.close().wait()
    except towline.Closed:  # A forked child has nothing to close.
        pass
    except towline.Error as error:
        raise RuntimeError(f"shutdown: {error}") from error


class RDMAContext:
    """Stands for a device. towline chooses the path to each peer, so it holds nothing."""

    def init(self, device_name: str = "", ib_port: int = 1, link_type: str = "auto") -> int:
        return 0

    def launch_future(self) -> None:
        """Does nothing: each node has a thread that completes its transfers."""

    stop_future = launch_future


class RDMAMemoryPool:
    """Memory that every endpoint made with this pool offers. The caller keeps it alive."""

    def __init__(self, context: RDMAContext | None = None) -> None:
        self._lock = threading.RLock()
        self._handles = itertools.count()
        self._by_handle: dict[int, Registration] = {}
        self._by_name: dict[str, Registration] = {}
        self._by_address: dict[int, int] = {}  # The handle of the latest region that starts there.
        self._names: dict[int, list[str]] = {}  # For each handle.
        self._allocations: dict[int, Allocation] = {}  # The memory that the layer owns, by handle.
        self._hosts: weakref.WeakSet[Host] = weakref.WeakSet()
        if context is not None:  # The pools of the other transports have none.
            _obs.pools.add(self)

    def register_memory_region(self, data_ptr: int, length: int, name: str | None = None) -> int:
        """Gives the region's handle, or -1 if the name stands for other memory.

        As in DLSlime, an address that is registered already keeps its handle, and its region grows
        to `length`. Peers can reach only a region that has a name.
        """
        address, length = _checked(data_ptr, length)
        name = None if name is None else region_name(name)
        with self._lock:
            named = None if name is None else self._by_name.get(name)
            if named and not named.starts_at(address):
                return -1
            handle = named.handle if named else self._by_address.get(address)
            if handle is None:
                return self._add(name, Registration(next(self._handles), "", address, length))
            known = self._by_handle[handle]
            grown = Registration(handle, "", address, max(length, known.length))
            if length > known.length:
                for each in self._remove(handle) or [None]:
                    self._add(each, grown)
            if name is not None and not named:
                self._add(name, grown)
            return handle

    def register_dmabuf_memory_region(
        self, fd: int, offset: int, length: int, iova: int, name: str | None = None
    ) -> int:
        """Registers `length` bytes at `offset` of a DMA-BUF, which peers see at address `iova`.

        The caller may close `fd` afterwards. As in DLSlime, a name that stands for that range
        already keeps its handle and its memory.
        """
        fd, offset, length, iova = map(operator.index, (fd, offset, length, iova))
        _dmabuf.check_range(fd, offset, length, iova)
        name = None if name is None else region_name(name)
        with self._lock:
            if name is not None and (known := self._by_name.get(name)):
                if known.address == iova and known.length >= length:
                    return known.handle
                raise ValueError(
                    f"{name!r} is already registered with a different range: unregister it first"
                )
            mapping = _dmabuf.map_range(fd, offset, length)
            entry = Registration(next(self._handles), "", iova, length, mapping=mapping)
            return self._add(name, entry)

    def get_handle(self, name: str) -> int:
        """-1 for an unknown name."""
        entry = self._by_name.get(region_name(name))
        return entry.handle if entry else -1

    def unregister_memory_region(self, key: int | str) -> int:
        """Takes a handle or a name. Gives 0 once no peer can touch the memory, or -1 if unknown."""
        with self._lock:
            handle = self.get_handle(key) if isinstance(key, str) else key
            if handle not in self._by_handle:
                return -1
            self._remove(handle)
            self._allocations.pop(handle, None)
        return 0

    def mr_info(self) -> dict[str, dict[str, Any]]:
        with self._lock:
            return {name: entry.info() for name, entry in self._by_name.items()}

    def _register_once(self, name: str, data_ptr: int, offset: int, length: int) -> int:
        """Registers for an agent, where each name has its own handle and keeps its first memory."""
        address, length = _checked(data_ptr, offset + length)
        with self._lock:
            if known := self._by_name.get(name):
                return known.handle
            handle, offset = next(self._handles), operator.index(offset)
            return self._add(name, Registration(handle, "", address, length, offset=offset))

    def _release_owned(self) -> None:
        """Lets go of the memory that the layer has allocated or mapped."""
        with self._lock:
            self._allocations.clear()
            for entry in list(self._by_handle.values()):
                if entry.mapping is not None:
                    self._remove(entry.handle)

    def _free_name(self, name: str, address: int) -> None:
        """Takes the name from a region that is not at that address. Its handle stays valid."""
        if (old := self._by_name.get(name)) and not old.starts_at(address):
            for each in [each for each in self._remove(old.handle) if each != name] or [None]:
                self._add(each, old._replace(offset=0))

    def _add(self, name: str | None, memory: Registration) -> int:
        """Registers that memory under the name, with a new key."""
        rkey = secrets.randbits(53)  # Every reader of JSON keeps 53 bits exactly.
        entry, handle = memory._replace(name=name or "", rkey=rkey), memory.handle
        if name is not None:
            for host in list(self._hosts):
                host.offer(entry)
            self._by_name[name] = entry
            self._names.setdefault(handle, []).append(name)
        self._by_handle[handle] = entry
        if entry.mapping is None:
            self._by_address[entry.address] = handle
        return handle

    def _remove(self, handle: int) -> list[str | None]:
        """Returns the handle's names, once no peer can touch its memory."""
        address = self._by_handle.pop(handle).address
        if self._by_address.get(address) == handle:
            del self._by_address[address]
        names = self._names.pop(handle, [])
        entries = [self._by_name.pop(name) for name in names]
        hosts = list(self._hosts)
        towline.gather(
            [op for each in entries for host in hosts for op in host.withdraw(each)]
        ).wait()
        return [*names]

    def _attach(self, host: Host) -> None:
        with self._lock:
            for entry in self._by_name.values():
                host.offer(entry)
            self._hosts.add(host)

    def _detach(self, host: Host) -> None:
        with self._lock:
            self._hosts.discard(host)
