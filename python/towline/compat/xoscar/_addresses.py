"""Turns xoscar's addresses and uids into towline's, and lists the actors and pools of this process.

An address is `[scheme://]host:port`. Without its scheme, it is the address of a towline process.
The processes of a group share one host, which can be spelled in many ways, so a process is
identified within its group by its port alone.
"""

import asyncio
import os
from typing import TYPE_CHECKING, Any

from towline import actors

if TYPE_CHECKING:
    from ._actor_host import ActorHost
    from ._registry import Registry

SCHEMES = None, "ucx", "nixl", "test"
REGISTRY = "xoscar"

actor_hosts: dict[tuple[str, Any], "ActorHost"] = {}  # By address and uid.
registries: dict[str, "Registry"] = {}  # By the address of each pool that runs in this process.

os.register_at_fork(after_in_child=actor_hosts.clear)
os.register_at_fork(after_in_child=registries.clear)


def token() -> str | None:
    """XOSCAR_AUTH_KEY. Like xoscar, the layer reads it on each use. None is towline's default."""
    return os.environ.get("XOSCAR_AUTH_KEY", "").strip() or None


def scheme_of(address: str | None) -> str | None:
    if address is None:
        raise ValueError("address has to be provided")
    return address.rpartition("://")[0].lower() or None


def split(address: str) -> tuple[str, int | None]:
    """The host as it is spelled, and the port if there is one."""
    place = address.rpartition("://")[2].strip()
    host, colon, port = place.rpartition(":")
    if not colon or place.endswith("]"):
        return place, None
    if not port.isdecimal():
        raise ValueError(f"an address is host or host:port, unlike {address!r}")
    return host, int(port)


def seen_from(asked: str, address: str) -> str:
    """A pool that listens on every interface is reached at the host by which it was asked."""
    host = split(address)[0]
    everywhere = host.strip("[]") in ("0.0.0.0", "::")
    return address.replace(host, split(asked)[0], 1) if everywhere else address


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
    return f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"


def native(address: str, name: str) -> Any:
    return actors.ActorRef(endpoint(address), name, token=token())


def on_this_loop(hosted: "ActorHost | Registry") -> bool:
    return hosted.loop is asyncio.get_running_loop()
