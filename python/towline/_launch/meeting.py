"""Group.from_env(): finding a store that all the ranks of a launcher can reach."""

import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import towline
from towline._launch.blame import note_lost_peer_at_exit
from towline._launch.place import Place, find_place, number, setting
from towline._options import endpoint

DEFAULT_TIMEOUT = 300.0  # A Group's.
YEAR = 365 * 86400.0  # For torch, which has no way to say for ever.


def group_from_env(cls: type["towline.Group"], **options: Any) -> "towline.Group":
    place = find_place()
    timeout = options.get("timeout", DEFAULT_TIMEOUT)
    if options.get("node") is None and place.one_host and not setting("TOWLINE_INTERFACES"):
        options["node"] = towline.Node(interfaces="lo")
    note_lost_peer_at_exit()

    if url := _store_url(place):
        with towline.open_store(url, timeout=timeout) as store:
            part = store.prefixed(f"{place.job}/") if place.job else store
            return cls(part, place.rank, place.size, **options)
    if torch_store := _torch_store(place, timeout):
        return cls(torch_store, place.rank, place.size, **options)

    # Rank 0 serves until all are done with the store, and nobody goes on before it has stopped:
    # the port is then free for torch, or for the next group.
    with _first_ranks_store(place, timeout) as store:
        group = cls(store, place.rank, place.size, **options)
        group.barrier().wait()
    group.barrier().wait()
    return group


def _store_url(place: Place) -> str | None:
    if place.size == 1:
        return "memory://"
    if url := setting("TOWLINE_STORE"):
        return url
    if place.one_host and place.directory:
        return Path(place.directory, "towline").absolute().as_uri()
    return None


def _torch_store(place: Place, timeout: float | None) -> object:
    """The store with which torchrun, or init_process_group(), has taken MASTER_PORT."""
    dist: Any = sys.modules.get("torch.distributed")
    initialized = dist and dist.is_available() and dist.is_initialized()
    if initialized and (dist.get_rank(), dist.get_world_size()) == (place.rank, place.size):
        return dist.distributed_c10d._get_default_store()
    if setting("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        patience = timedelta(seconds=min(timeout or YEAR, YEAR))
        return TCPStore(setting("MASTER_ADDR"), number("MASTER_PORT"), timeout=patience)
    return None


def _first_ranks_store(place: Place, timeout: float | None) -> towline.Store:
    host = setting("MASTER_ADDR") or ("127.0.0.1" if place.one_host else place.first_host)
    port = number("MASTER_PORT") if setting("MASTER_PORT") else place.port
    if not host:
        raise ValueError(
            f"rank {place.rank} cannot tell where the others are: give every rank MASTER_ADDR, the "
            "host of rank 0 (with mpirun: -x MASTER_ADDR=HOST), or TOWLINE_STORE, a store's URL"
        )
    if place.rank > 0:
        return towline.open_store(f"tcp://{endpoint((host, port))}", timeout=timeout)
    return towline.serve_store((listening_host(host, one_host=place.one_host), port))


def listening_host(host: str, *, one_host: bool = False) -> str:
    """Where to listen for those who will call `host`.

    On many systems a host's own name means 127.0.1.1 to itself, and something else to others.
    """
    is_address = ":" in host or host.replace(".", "").isdecimal()
    return host if one_host or is_address or host.lower() == "localhost" else "0.0.0.0"
