"""The `towline` backend of torch.distributed.

Every `import torch` calls register(), through an entry point, so the rest loads only when used.
"""

import contextlib
import datetime
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_REFUSAL_WAIT = datetime.timedelta(seconds=10)


class _Plugins(dict[str, Any]):
    """torch's table of added backends, with ours left out of its listing.

    For a backend string such as "cpu:gloo", torch makes Gloo the group's default backend only if
    that listing is empty. Installing towline must not change that.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "TOWLINE"]


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        dist.Backend.register_backend("towline", _make, extended_api=True, devices=["cpu", "cuda"])
        c10d = dist.distributed_c10d
        barrier = _also_for_towline(c10d.monitored_barrier, "monitored_barrier")
        vars(dist)["monitored_barrier"] = vars(c10d)["monitored_barrier"] = barrier
        vars(c10d)["_set_pg_timeout"] = _also_for_towline(c10d._set_pg_timeout, "set_timeout")


def _also_for_towline(function: Callable[..., Any], method: str) -> Callable[..., Any]:
    """Wraps a function of torch's that admits only built-in backends, so that it calls `method` of
    a towline group. Calls for other groups pass through."""

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        import torch.distributed as dist

        arguments = inspect.signature(function).bind(*args, **named).arguments
        group = arguments.pop("group", None) or dist.group.WORLD
        if type(group).__module__.startswith(__name__):
            return getattr(group, method)(**arguments)
        return function(*args, **named)

    return call


def _wait_for_other_ranks(settings: Any) -> None:
    """Raising destroys the backend that torch has made before ours. A rank that is still connecting
    to it would fail with that backend's error, in place of the reason."""
    keys = [f"towline/refused/{rank}" for rank in range(settings.group_size)]
    with contextlib.suppress(RuntimeError):
        settings.store.set(keys[settings.group_rank], "")
        settings.store.wait(keys, _REFUSAL_WAIT)


def _make(settings: Any, _options: object) -> object:
    from towline._torch.process_group import ProcessGroup

    # torch gives a group that is written in Python all devices, whatever the backend string says.
    # It does not pass that string on, so it is read from torch's calling function.
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals["__name__"].startswith("towline."):
        caller = caller.f_back
    config = caller.f_locals.get("backend_config")
    backends = list(config.get_device_backend_map().values()) if config else []
    if len(set(backends)) > 1:
        if backends[0] != "towline":
            _wait_for_other_ranks(settings)
        raise ValueError(
            f'towline cannot share a process group with another backend, as "{config}" asks: pass '
            '"towline", and make a second group for the other with new_group(backend=...)'
        )
    return ProcessGroup(settings)
