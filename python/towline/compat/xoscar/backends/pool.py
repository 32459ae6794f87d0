"""Starting a group of pools."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .. import _addresses
from .indigen.pool import MainActorPool, _Plan, _settings

MainActorPoolType: TypeAlias = MainActorPool


def _sized(keyword: str, items: Sequence[Any] | None, size: int, default: Any) -> list[Any]:
    if items and len(items) != size:
        raise ValueError(f"`{keyword}` needs {size} items, and has {len(items)}")
    return list(items or [default] * size)


def _wants_uvloop(choice: str | bool) -> bool:
    """Left to choose, the layer takes asyncio's loop."""
    if choice != "auto":
        return bool(choice)
    text = os.environ.get("XOSCAR_USE_UVLOOP", "").strip().lower()
    if text not in ("", "auto", "1", "true", "0", "false"):
        raise ValueError(f"XOSCAR_USE_UVLOOP is auto, 1, 0, true or false, not {text!r}")
    return text in ("1", "true")


async def create_actor_pool(
    address: str,
    *,
    pool_cls: type[MainActorPool] = MainActorPool,
    n_process: int | None = None,
    labels: Sequence[str | None] | None = None,
    ports: Sequence[int] | None = None,
    envs: Sequence[dict[str, str] | None] | None = None,
    external_address_schemes: Sequence[str | None] | None = None,
    enable_internal_addresses: Sequence[bool] | None = None,
    auto_recover: str | bool = "actor",
    modules: Sequence[str] | None = None,
    suspend_sigint: bool | None = None,
    use_uvloop: str | bool = "auto",
    logging_conf: Any = None,
    on_process_down: Callable[[MainActorPool, str], object] | None = None,
    on_process_recover: Callable[[MainActorPool, str], object] | None = None,
    extra_conf: dict[str, Any] | None = None,
    **kwargs: Any,
) -> MainActorPool:
    """Starts a main pool at `address`, "host" or "host:port", and `n_process` sub-pools.

    Each list has an item for the main pool, and then one for each sub-pool. `envs` has none for the
    main pool, and neither has `ports` if `address` has a port. `auto_recover` says what comes back
    after a sub-pool dies: "actor" for its process and actors, "process" for the process alone, and
    False for nothing.
    """
    scheme, (host, port) = _addresses.scheme_of(address), _addresses.split(address)
    n = (os.cpu_count() or 1) if n_process is None else n_process
    if n < 0:
        raise ValueError(f"`n_process` must be 0 or more, not {n}")
    if auto_recover not in ("actor", "process", True, False):
        raise ValueError(
            f'`auto_recover` is "actor", "process", True or False, not {auto_recover!r}'
        )
    if kwargs.get("proxy_conf"):
        raise NotImplementedError("towline has no proxies: let the pools reach each other directly")
    _sized("enable_internal_addresses", enable_internal_addresses, n + 1, True)
    schemes = _sized("external_address_schemes", external_address_schemes, n + 1, scheme)
    for each in scheme, *schemes:
        if (each or None) not in _addresses.SCHEMES:
            raise KeyError(f"a pool's scheme is ucx, nixl, test or none, not {each!r}")
    given = [] if port is None else [port]
    common = modules, suspend_sigint, _wants_uvloop(use_uvloop), logging_conf, kwargs
    plans = [
        _Plan(scheme, port, _settings(label, env, *common))
        for scheme, port, label, env in zip(
            schemes,
            given + _sized("ports", ports, n + 1 - len(given), 0),
            _sized("labels", labels, n + 1, None),
            [None, *_sized("envs", envs, n, None)],
            strict=True,
        )
    ]
    pool = pool_cls(host, scheme == "test", on_process_down, on_process_recover)
    await pool._open(plans, "actor" if auto_recover is True else auto_recover)
    return pool
