"""What Group.from_env() leaves to Python: the node, and the stores that C cannot reach."""

import os
import sys
from datetime import timedelta
from typing import Any

import towline
from towline import _core
from towline._groups import DEFAULT_TIMEOUT, group_options
from towline._launch.first_failure import note_lost_peer_at_exit
from towline._stores.opening import is_redis

YEAR = 365 * 86400.0  # For torch, which has no way to say for ever.


def setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def options_from_env(**options: Any) -> tuple[object, ...]:
    """Like group_options(). A store of None is left to `tow_group_from_env`."""
    rank, size, one_host = _core._launch()
    owns_node = options.get("node") is None
    if owns_node and one_host and not setting("TOWLINE_INTERFACES"):
        options["node"] = towline.Node(interfaces="lo")
    note_lost_peer_at_exit()
    store = _store(rank, size, options.get("timeout", DEFAULT_TIMEOUT)) if size > 1 else None
    *start, _, name, seconds = group_options(store, rank, size, **options)
    return *start, owns_node, name, seconds


def _store(rank: int, size: int, timeout: float | None) -> object:
    """Redis, or the store with which torchrun or init_process_group() has taken MASTER_PORT."""
    if url := setting("TOWLINE_STORE"):
        return towline.open_store(url, timeout=timeout) if is_redis(url) else None
    dist: Any = sys.modules.get("torch.distributed")
    initialized = dist and dist.is_available() and dist.is_initialized()
    if initialized and (dist.get_rank(), dist.get_world_size()) == (rank, size):
        return dist.distributed_c10d._get_default_store()
    if setting("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        limit = timedelta(seconds=min(timeout or YEAR, YEAR))
        return TCPStore(setting("MASTER_ADDR"), int(setting("MASTER_PORT")), timeout=limit)
    return None
