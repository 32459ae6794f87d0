"""Registered memory, and the nodes that offer it."""

import itertools
import operator
import secrets
import threading
import weakref
from typing import Any, NamedTuple

import towline
from towline.compat._settings import node_options


def by_name(name: str) -> str:
    """The region that an agent's peers look up. A later registration may take its place."""
    return f"name:{name}"


def by_key(rkey: int) -> str:
    """The region that stands for one registration alone."""
    return f"key:{rkey}"


def region_name(name: object) -> str:
    if isinstance(name, str):
        return name
    if not hasattr(name, "__index__"):
        raise TypeError(f"a memory region's name is a str or an int, not {type(name).__name__}")
    return f"mr_{operator.index(name)}"


class Registration(NamedTuple):
    handle: int
    name: str
    address: int
    length: int
    rkey: int

    @property
    def regions(self) -> tuple[str, str]:
        return by_name(self.name), by_key(self.rkey)

    def info(self) -> dict[str, Any]:
        return {
            "handle": self.handle,
            "addr": self.address,
            "rkey": self.rkey,
            "length": self.length,
        }


class Host:
    """A node that offers a pool's memory."""

    def __init__(self) -> None:
        self.node = towline.Node(**node_options())
        self._regions: dict[int, list[towline.Region]] = {}

    def offer(self, entry: Registration) -> None:
        memory = towline.buffer(entry.address, entry.length)
        self._regions[entry.handle] = [
            self.node.expose(name, memory, writable=True) for name in entry.regions
        ]

    def withdraw(self, entry: Registration) -> list[towline.Op[None]]:
        return [region.close() for region in self._regions.pop(entry.handle, ())]

    def close(self) -> None:
        finish_closing(self.node)


def finish_closing(owner: towline.Node | towline.Peer) -> None:
    """Raises if a finished send or notification may not have arrived. DLSlime has no flush to say
    so.
    """
    try:
        owner.close().wait()
    except towline.Closed:  # A forked child has nothing to close.
        pass
    except towline.Error as error:
        raise RuntimeError(f"shutdown: {error}") from error


class RDMAContext:
    """Stands for a device. towline chooses the path to each peer, so it holds nothing."""

    def init(self, device: str = "", ib_port: int = 1, link_type: str = "RoCE") -> int:
        return 0


class RDMAMemoryPool:
    """Memory that every endpoint made with this pool offers. The caller keeps it alive."""

    def __init__(self, context: RDMAContext | None = None) -> None:
        self._lock = threading.RLock()
        self._handles = itertools.count()
        self._by_handle: dict[int, Registration] = {}
        self._by_name: dict[str, Registration] = {}
        self._hosts: weakref.WeakSet[Host] = weakref.WeakSet()

    def register_memory_region(self, data_ptr: int, length: int, name: str | None = None) -> int:
        """A name that is registered already keeps its handle and its memory."""
        address, length = operator.index(data_ptr), operator.index(length)
        towline.buffer(address, length)  # Refuses what can be no memory.
        name = f"mr_{address:#x}_{length}" if name is None else region_name(name)
        with self._lock:
            if name not in self._by_name:
                # 53 bits survive every reader of JSON.
                rkey = secrets.randbits(53)
                entry = Registration(next(self._handles), name, address, length, rkey)
                for host in list(self._hosts):
                    host.offer(entry)
                self._by_name[name] = self._by_handle[entry.handle] = entry
            return self._by_name[name].handle

    def get_handle(self, name: str) -> int:
        """-1 for an unknown name."""
        entry = self._by_name.get(region_name(name))
        return entry.handle if entry else -1

    def unregister_memory_region(self, handle_or_name: int | str) -> int:
        """Gives 0 once no peer can touch the memory, or -1 if it is unknown."""
        with self._lock:
            handle = handle_or_name
            if isinstance(handle, str):
                handle = self.get_handle(handle)
            if (entry := self._by_handle.pop(handle, None)) is None:
                return -1
            del self._by_name[entry.name]
            closing = [op for host in list(self._hosts) for op in host.withdraw(entry)]
        towline.gather(closing).wait()
        return 0

    def mr_info(self) -> dict[str, dict[str, Any]]:
        with self._lock:
            return {name: entry.info() for name, entry in self._by_name.items()}

    def _attach(self, host: Host) -> None:
        with self._lock:
            for entry in self._by_handle.values():
                host.offer(entry)
            self._hosts.add(host)

    def _detach(self, host: Host) -> None:
        with self._lock:
            self._hosts.discard(host)
