"""The stores through which ranks find each other, and the context that does so."""

import contextlib
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import towline

from ... import _addresses
from . import _context
from ._context import as_gloo, duration
from .transport import Device


class _Values(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /, *, timeout: float | None) -> bytes: ...


class Store:
    """Values under text keys. A value is a list of characters, each of which stands for a byte."""

    _values: _Values
    _prefix = ""
    _seconds: float | None = 30.0
    _overwrites = True

    @as_gloo
    def set(self, key: str, data: Iterable[str] | str | bytes) -> None:
        """Also takes bytes, or a text for its UTF-8."""
        if not isinstance(data, str | bytes | bytearray | memoryview):
            data = "".join(data).encode("latin-1")
        value = data.encode() if isinstance(data, str) else bytes(data)
        if self._overwrites or not isinstance(self._values, towline.Store):
            self._values.set(self._prefix + key, value)
        elif not self._values.compare_set(self._prefix + key, None, value):
            raise RuntimeError(f"the key {self._prefix + key!r} is already set: use another")

    @as_gloo
    def get(self, key: str) -> list[str]:
        """Waits for the key."""
        return list(self._values.get(self._prefix + key, timeout=self._seconds).decode("latin-1"))


class FileStore(Store):
    """In a directory. A key can be set once."""

    _overwrites = False

    @as_gloo
    def __init__(self, path: str) -> None:
        self._values = towline.open_store(Path(path).absolute().as_uri())


class HashStore(Store):
    """In this process. A key can be set once."""

    _overwrites = False

    def __init__(self) -> None:
        self._values = towline.open_store("memory://")


class PrefixStore(Store):
    """The keys of `store` that begin with `prefix` and a slash."""

    def __init__(self, prefix: str, store: Store) -> None:
        self._values, self._seconds = store._values, store._seconds
        self._overwrites = store._overwrites
        self._prefix = f"{store._prefix}{prefix}/"


@dataclass
class _Custom:
    store: Any

    def set(self, key: str, value: bytes) -> None:
        self.store.set_tcp(key, value)

    def get(self, key: str, *, timeout: float | None) -> bytes:
        self.store.wait([key])
        value = self.store.get_tcp(key)
        return value.encode() if isinstance(value, str) else bytes(value)


class CustomStore(Store):
    """An object that has set_tcp(key, bytes), wait(keys), get_tcp(key) and del_keys(keys)."""

    def __init__(self, real_store_py_object: Any) -> None:
        self._values = self._custom = _Custom(real_store_py_object)

    def delKeys(self, keys: Iterable[str]) -> None:
        """Calls the object's del_keys()."""
        self._custom.store.del_keys(list(keys))


@dataclass
class TCPStoreOptions:
    """With `waitWorkers`, a server waits until `numWorkers` have come, itself included."""

    port: int = 29500
    isServer: bool = False
    numWorkers: int | None = None
    waitWorkers: bool = True
    timeout: timedelta = timedelta(seconds=300)
    multiTenant: bool = False


# Stores by port. They serve until exit, since a program may drop one that other ranks still need.
_servers: dict[int, towline.Store] = {}
_WORKERS = "towline-workers"


def _listening_host(host: str) -> str:
    """On many systems a host's own name means 127.0.1.1 to itself, and something else to others."""
    is_address = ":" in host or host.replace(".", "").isdecimal()
    return host if is_address or host.lower() == "localhost" else "0.0.0.0"


class TCPStore(Store):
    """Served at `host` by the one whose `opts.isServer` is set. The others wait for it."""

    @as_gloo
    def __init__(self, host: str, opts: TCPStoreOptions | None = None) -> None:
        opts = opts or TCPStoreOptions()
        self._seconds = duration(opts.timeout).total_seconds() or None
        if not opts.isServer:
            host = host.strip().strip("[]")
            url = f"tcp://[{host}]:{opts.port}" if ":" in host else f"tcp://{host}:{opts.port}"
            store = towline.open_store(url, token=_addresses.token(), timeout=self._seconds)
        elif opts.multiTenant and opts.port in _servers:
            store = _servers[opts.port]
        else:
            store = towline.serve_store(
                (_listening_host(host), opts.port), token=_addresses.token()
            )
            _servers[opts.port] = store
        self._values = store
        if opts.waitWorkers:
            store.set(f"{_WORKERS}/{store.add(_WORKERS, 1)}", b"")
            if opts.isServer and opts.numWorkers:
                self._wait_for_workers(store, opts.numWorkers)

    @as_gloo
    def wait(self, keys: Iterable[str], timeout: timedelta | float | None = None) -> None:
        """Returns once all the keys are set."""
        seconds = self._seconds if timeout is None else duration(timeout).total_seconds() or None
        deadline = seconds and time.monotonic() + seconds
        for key in keys:
            self._values.get(key, timeout=deadline and max(0, deadline - time.monotonic()))

    def _wait_for_workers(self, store: towline.Store, count: int) -> None:
        try:
            store.get(f"{_WORKERS}/{count}", timeout=self._seconds)
        except towline.NotFound:
            came = store.add(_WORKERS, 0)
            raise towline.Timeout(f"{came} of {count} workers came in {self._seconds} s") from None


class Context(_context.Context):
    """Rank `rank` of `size`."""

    @as_gloo
    def connectFullMesh(self, store: Store, dev: Device) -> None:
        """Returns once every rank has called it, with the same store."""
        node = towline.Node(token=_addresses.token(), interfaces=dev._interface)
        with contextlib.ExitStack() as stack:
            if isinstance(store._values, towline.Store):
                bootstrap_store = store._values.prefixed(f"{store._prefix}towline/")
            else:
                bootstrap_store = stack.enter_context(self._store_of_first_rank(store, dev))
            group = towline.Group(
                bootstrap_store, self.rank, self.size, node=node, timeout=self._seconds
            )
            group.barrier().wait()  # Whoever serves the store may now stop.
        self._connected, self._device = group, dev

    def _store_of_first_rank(self, custom: Store, dev: Device) -> towline.Store:
        """Rank 0 serves a store, since a Group needs add(). The custom store passes on its URL."""
        key = "towline-store-1"
        if self.rank > 0:
            url, token = "".join(custom.get(key)).split()
            return towline.open_store(url, token=token, timeout=self._seconds)
        token = secrets.token_hex(16)
        store = towline.serve_store((dev._address, 0), token=token)
        custom.set(key, f"{store.url} {token}")
        return store
