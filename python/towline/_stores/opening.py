"""Opening and serving stores, and closing them as the interpreter exits."""

from __future__ import annotations

import os
from weakref import WeakSet

from towline import _core, _exit
from towline._stores.store import Native, Store, seconds, text

_opened: WeakSet[Store] = WeakSet()


def open_store(
    url: str | os.PathLike[str],
    *,
    token: str | bytes | None = None,
    timeout: float | None = 10.0,
    allow_anyone: bool | None = None,
    encrypt: bool | None = None,
) -> Store:
    """Opens `memory://`, `file:///directory`, `tcp://host:port` or `redis://host:port`.

    A Path is a file store, and `host:port` a TCP store.
    `token`, `allow_anyone` and `encrypt` are for a TCP store, and are as for a Node. This call and
    each later one wait up to `timeout` seconds for a server that is away or silent.
    """
    from towline._options import _switch, _token, wheel_ucx

    limit = seconds("timeout", timeout)
    if not limit > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
    url = url_of(url)
    if is_redis(url):
        from towline._stores.redis import open_redis

        scheme, _, rest = url.strip().partition("://")
        return _keep(open_redis(f"{scheme.lower()}://{rest}", limit))
    switches = _switch("allow_anyone", allow_anyone), _switch("encrypt", encrypt)
    options = _token(token), limit, wheel_ucx(), *switches
    return _keep(Native(_core._open_store(os.fsencode(url), *options)))


def serve_store(
    address: str | tuple[str, int] = "127.0.0.1:0",
    *,
    token: str | bytes | None = None,
    allow_anyone: bool | None = None,
    encrypt: bool | None = None,
) -> Store:
    """Makes a store in memory, and serves it at its `url` until it is closed or collected.

    `address` is as for Node.listen(). `token`, `allow_anyone` and `encrypt` are as for a Node.
    It is served by a thread that never takes the GIL.
    """
    from towline._options import _switch, _token, endpoint, wheel_ucx

    where = os.fsencode(endpoint(address))
    switches = _switch("allow_anyone", allow_anyone), _switch("encrypt", encrypt)
    options = _token(token), 0.0, wheel_ucx(), *switches
    return _keep(Native(_core._serve_store(where, *options)))


def url_of(where: object) -> str:
    if isinstance(where, os.PathLike):
        from pathlib import Path

        return Path(text("path", os.fsdecode(where))).absolute().as_uri()
    return text("url", where)


def is_redis(url: str) -> bool:
    return url.strip().lower().startswith(("redis://", "rediss://", "valkey://", "valkeys://"))


def _keep(store: Store) -> Store:
    _opened.add(store)
    return store


@_exit.register
def _shut_down() -> None:
    """Runs after the nodes have closed, since it is registered first."""
    for store in list(_opened):
        store.close()
    _core._stop_bridges()
