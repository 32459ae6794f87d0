"""Stores that are written in Python, in the shape in which the extension calls them."""

from typing import Any

from towline._core import NotFound, Unsupported
from towline._stores.store import FOREVER, Store, encode

SLICE = 0.1  # Seconds that one get() may wait, so that a close or Ctrl-C is answered.


class Adapter:
    def __init__(self, store: Store, *, owned: bool = False) -> None:
        self._store = store
        self._owned = owned

    def set(self, key: str, value: bytes, ttl: float) -> None:
        if ttl == FOREVER:
            self._store.set(key, value)
        else:
            self._store.set(key, value, ttl=ttl)

    def get(self, key: str, wait: float) -> bytes | None:
        try:
            return encode("what get() gives", self._store.get(key, timeout=min(wait, SLICE)))
        except NotFound:
            return None

    def get_many(self, keys: list[str]) -> list[bytes | None]:
        values = list(self._store.get_many(keys))
        if len(values) != len(keys):
            raise ValueError(f"get_many() gave {len(values)} values for {len(keys)} keys")
        return [None if value is None else encode("a value", value) for value in values]

    def set_many(self, keys: list[str], values: list[bytes], ttl: float) -> None:
        mapping = dict(zip(keys, values, strict=True))
        self._store.set_many(mapping, ttl=None if ttl == FOREVER else ttl)

    def add(self, key: str, n: int) -> int:
        return self._store.add(key, n)

    def swap(self, key: str, expected: bytes | None, value: bytes | None, ttl: float) -> bool:
        return bool(self._store._swap(key, expected, value, None if ttl == FOREVER else ttl))

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def keys(self, prefix: str) -> bytes:
        keys = self._store.keys(prefix)
        return "".join(f"{key}\0" for key in keys).encode()

    def close(self) -> None:
        if self._owned:
            self._store.close()


class Foreign(Store):
    """Anything with set(key, value), get(key) and add(key, n), as torch's stores have."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: object, *, ttl: float | None = None) -> None:
        if ttl is not None:
            raise self._lacks("ttl")
        self._store.set(key, value)

    def get(self, key: str, *, timeout: float | None = 0) -> bytes:
        # torch's get() waits for minutes, and for no signal.
        if hasattr(self._store, "check") and not self._store.check([key]):
            raise NotFound(key)
        try:
            value = self._store.get(key)
        except KeyError:
            value = None
        if value is None:
            raise NotFound(key)
        return encode("what get() gives", value)

    def add(self, key: str, n: int) -> int:
        return int(self._store.add(key, n))

    def _lacks(self, method: str) -> Exception:
        name = type(self._store).__name__
        return Unsupported(f"this needs {method}, so wrap {name} in a subclass of towline.Store")


def adapt(store: object) -> Adapter:
    if isinstance(store, Store):
        return Adapter(store)
    if not all(callable(getattr(store, name, None)) for name in ("set", "get", "add")):
        raise TypeError(
            "a store is a towline.Store, or has set(), get() and add(), and "
            f"{type(store).__name__} does not. Get one from towline.open_store(url)"
        )
    return Adapter(Foreign(store))
