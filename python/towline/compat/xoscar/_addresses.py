"""xoscar's addresses and uids as towline's, and what lives in this process.

An address is `[scheme://]host:port`, and without its scheme is that of a towline process. The
processes of a group share a host, which has many spellings, so within a group the port names one.
"""

import asyncio
import os
from typing import TYPE_CHECKING, Any

from towline import actors

if TYPE_CHECKING:
    from ._actor_host import ActorHost
    from ._registry import Registry

SCHEMES = None, "ucx", "test"
REGISTRY = "xoscar"

actor_hosts: dict[tuple[str, Any], "ActorHost"] = {}  # By address and uid.
registries: dict[str, "Registry"] = {}  # By the address of each pool that runs in this process.

os.register_at_fork(after_in_child=actor_hosts.clear)
os.register_at_fork(after_in_child=registries.clear)


def scheme_of(address: str | None) -> str | None:
    if address is None:
        raise ValueError("address has to be provided")
    return address.rpartition("://")[0].lower() or None


def split(address: str) -> tuple[str, int | None]:
    """The host, with brackets if it is IPv6, and the port if there is one."""
    place = address.rpartition("://")[2].strip()
    host, colon, port = place.rpartition(":")
    if not colon or place.endswith("]"):
        return place, None
    if not port.isdecimal():
        raise ValueError(f"an address is host or host:port, unlike {address!r}")
    return f"[{host}]" if ":" in host and host[0] != "[" else host, int(port)


def seen_from(asked: str, address: str) -> str:
    """A pool that listens on every interface is reached at the host by which it was asked."""
    host = split(address)[0]
    return address.replace(host, split(asked)[0], 1) if host in ("0.0.0.0", "[::]") else address


def actor_name(address: str, uid: Any) -> str:
    """Each pool of a group may have an actor of the same uid."""
    return f"{uid!r}@{split(address)[1]}"


def agent_name(address: str) -> str:
    return f"agent:{split(address)[1]}"


def endpoint(address: str) -> str:
    host, port = split(address)
    if port is None:
        raise ValueError(
            f"a pool's address is host:port, as in its external_address, not {address!r}"
        )
    return f"{host}:{port}"


def native(address: str, name: str) -> Any:
    return actors.ActorRef(endpoint(address), name)


def on_this_loop(hosted: "ActorHost | Registry") -> bool:
    return hosted.loop is asyncio.get_running_loop()
