"""The Store class, and the one subclass that stands for all of the library's stores."""

from __future__ import annotations

import operator

from towline import _core

TYPE_CHECKING = False  # Importing `typing` takes longer than all of towline.
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Self, TypeAlias

    from _typeshed import ReadableBuffer

    Value: TypeAlias = str | ReadableBuffer

FOREVER = float("inf")


class Store:
    """Small values under text keys, through which processes find each other. Calls block.

    `open_store()` and `serve_store()` give one. For your own, subclass this: a Group needs `set`,
    `get` and `add`, and a Directory all but `add`. They are called from several threads.
    """

    __module__ = "towline"

    url: str | None = None
    """What others open in order to reach this store, if they can."""

    def set(self, key: str, value: Value, *, ttl: float | None = None) -> None:
        """Stores bytes, or a text as UTF-8. The key is removed after `ttl` seconds."""
        raise self._lacks("set")

    def get(self, key: str, *, timeout: float | None = 0) -> bytes:
        """Waits up to `timeout` seconds for the key (None: for ever), then raises NotFound."""
        raise self._lacks("get")

    def get_many(self, keys: Iterable[str]) -> list[bytes | None]:
        """The value of each key, or None if it is absent, in one round trip. Waits for none.

        Unless a subclass defines it, it calls `get` for each key.
        """
        values: list[bytes | None] = []
        for key in texts(keys):
            try:
                values.append(self.get(key, timeout=0))
            except _core.NotFound:
                values.append(None)
        return values

    def set_many(self, mapping: Mapping[str, Value], *, ttl: float | None = None) -> None:
        """Sets each key, in order and in one round trip, but not atomically.

        Unless a subclass defines it, it calls `set` for each key.
        """
        for key, value in zip(*keys_and_values(mapping), strict=True):
            if ttl is None:
                self.set(key, value)
            else:
                self.set(key, value, ttl=ttl)

    def add(self, key: str, n: int) -> int:
        """Adds to the key's value, a number in decimal or else absent for 0, and gives the sum."""
        raise self._lacks("add")

    def compare_set(self, key: str, expected: Value | None, value: Value) -> bool:
        """Stores `value` only if the key holds `expected` (None: is absent). Says if it did."""
        raise self._lacks("compare_set")

    def delete(self, key: str) -> None:
        """Removes the key, if it is there."""
        raise self._lacks("delete")

    def keys(self, prefix: str = "") -> list[str]:
        """The keys that begin with `prefix`, sorted."""
        raise self._lacks("keys")

    def prefixed(self, prefix: str) -> Store:
        """The part of this store whose keys begin with `prefix`, as a store without that prefix."""
        return Native(handle_of(self).prefixed(text("prefix", prefix)), whole=self)

    def close(self) -> None:
        """Stops using or serving the store. Calls that wait raise Closed. May be called again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _swap(
        self, key: str, expected: bytes | None, value: bytes | None, ttl: float | None
    ) -> bool:
        """compare_set() that can also give a ttl, or delete. Ours do so in one step."""
        if value is not None and value == expected:
            # A renewal must not leave the key without a ttl, even for a moment.
            try:
                if self.get(key, timeout=0) != expected:
                    return False
            except _core.NotFound:
                return False
            self.set(key, value, ttl=ttl)
            return True
        if not self.compare_set(key, expected, (expected or b"") if value is None else value):
            return False
        if value is None:
            self.delete(key)
        elif ttl is not None:
            self.set(key, value, ttl=ttl)
        return True

    def _lacks(self, method: str) -> Exception:
        return _core.Unsupported(f"{type(self).__name__} has no {method}(): define it there")


class Native(Store):
    """A store of the library's, which checks limits and does the waiting."""

    def __init__(self, handle: _core._Store, *, whole: Store | None = None) -> None:
        self._handle = handle
        self._whole = whole  # So that it is still closed at exit.
        self.url = handle.url()
        self._label = self.url  # Never holds a password.

    def __repr__(self) -> str:
        return f"<towline.Store {self._label or f'at {id(self):#x}'}>"

    def __reduce__(self) -> str:
        raise TypeError("a store cannot be pickled: pass its url, and open that")

    def set(self, key: str, value: Value, *, ttl: float | None = None) -> None:
        self._handle.set(text("key", key), encode("value", value), seconds("ttl", ttl))

    def get(self, key: str, *, timeout: float | None = 0) -> bytes:
        return self._handle.get(text("key", key), seconds("timeout", timeout))

    def get_many(self, keys: Iterable[str]) -> list[bytes | None]:
        return self._handle.get_many(texts(keys))

    def set_many(self, mapping: Mapping[str, Value], *, ttl: float | None = None) -> None:
        self._handle.set_many(*keys_and_values(mapping), seconds("ttl", ttl))

    def add(self, key: str, n: int) -> int:
        if not -(1 << 63) <= operator.index(n) < 1 << 63:
            raise ValueError(f"n must fit in 64 bits, and {n} does not")
        return self._handle.add(text("key", key), n)

    def compare_set(self, key: str, expected: Value | None, value: Value) -> bool:
        before = None if expected is None else encode("expected", expected)
        return self._handle.swap(text("key", key), before, encode("value", value), FOREVER)

    def delete(self, key: str) -> None:
        self._handle.delete(text("key", key))

    def keys(self, prefix: str = "") -> list[str]:
        listing = self._handle.keys(text("prefix", prefix))
        return listing.decode(errors="replace").split("\0")[:-1]

    def close(self) -> None:
        self._handle.close()


# Python's own errors name a class and its methods, and users know this one as Store.
Native.__module__, Native.__name__, Native.__qualname__ = "towline", "Store", "Store"
for _name, _method in vars(Native).items():
    if callable(_method):
        _method.__qualname__ = f"Store.{_name}"


def handle_of(store: object) -> _core._Store:
    """The library's store for one of ours, a subclass, or anything with set, get and add."""
    if isinstance(store, Native):
        return store._handle
    from towline._stores.adapter import adapt

    return _core._bridge_store(adapt(store))


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{what} must not hold a null character")
    return value


def texts(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, str):
        raise TypeError("keys must be a list of strings, not one string: use get() for one key")
    return tuple(text("key", key) for key in keys)


def keys_and_values(mapping: Mapping[str, Value]) -> tuple[tuple[str, ...], tuple[bytes, ...]]:
    if not hasattr(mapping, "items"):
        raise TypeError(f"mapping must be a dict of keys and values, not {type(mapping).__name__}")
    return texts(mapping), tuple(encode("value", value) for value in mapping.values())


def encode(what: str, value: Value) -> bytes:
    if isinstance(value, str):
        return value.encode()
    try:
        return value if type(value) is bytes else memoryview(value).tobytes()
    except TypeError:
        raise TypeError(f"{what} must be bytes or a string, not {type(value).__name__}") from None


def seconds(what: str, value: float | None) -> float:
    if value is None:
        return FOREVER
    if not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {value!r}")
    return float(value)
