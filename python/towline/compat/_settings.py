"""From UCX's settings, by which these libraries' programs choose their paths, to a node's."""

import os
import socket
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# For each of towline's transports: UCX's names for the whole of it, and for its parts.
_WHOLE = {"shm": {"sm", "shm", "mm"}, "tcp": {"tcp"}, "rdma": {"ib"}, "cuda": {"cuda"}}
_PARTS = {
    "shm": ("posix", "sysv", "xpmem", "cma", "knem"),
    "tcp": (),
    "rdma": ("rc", "ud", "dc", "srd"),
    "cuda": ("cuda_", "gdr_copy"),
}


def node_options(settings: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Keywords for `towline.Node` that give UCX_TLS and UCX_NET_DEVICES their meaning.

    `settings` are UCX's, named without `UCX_`. They outrank the environment, and those other than
    TLS and NET_DEVICES go to UCX as they are. Raises ValueError if no peer could be reached.
    """
    ucx = dict(settings or {})
    layers = ucx.pop("TLS", os.environ.get("UCX_TLS", ""))
    devices = ucx.pop("NET_DEVICES", os.environ.get("UCX_NET_DEVICES", ""))
    transports, rdma_layers = _transports(layers)
    interfaces = _interfaces(devices)
    if interfaces == []:
        transports = [name for name in transports or _WHOLE if name in ("shm", "cuda")]
        interfaces = ["lo"]
    if transports in ([], ["cuda"]):
        raise ValueError(
            f"UCX_TLS={layers or 'all'} with UCX_NET_DEVICES={devices or 'all'} reaches no peer: "
            "allow sm, or tcp and an interface that `ip link` lists"
        )
    if rdma_layers:
        ucx["TLS"] = ",".join(rdma_layers)
    return {"transports": transports, "interfaces": interfaces, "ucx": ucx or None}


def read_list(text: str) -> tuple[list[str], bool]:
    """Its names, and whether they are the ones to leave out. "all" leaves out none."""
    names = text.strip().removeprefix("^").replace(",", " ").split()
    if not names or "all" in names:
        return [], True
    return names, text.strip().startswith("^")


def _transports(text: str) -> tuple[list[str] | None, list[str]]:
    """towline's transports, or None for all; and UCX's RDMA layers, if only some were chosen."""
    names, left_out = read_list(text.lower())
    bare = {name.lstrip("\\").partition(":")[0] for name in names}
    if left_out:
        if {"posix", "sysv"} <= bare:
            bare.add("sm")
        kept = [transport for transport, whole in _WHOLE.items() if not bare & whole]
        return (kept if len(kept) < len(_WHOLE) else None), []
    chosen = [
        transport
        for transport, whole in _WHOLE.items()
        if bare & whole or any(name.startswith(_PARTS[transport]) for name in bare)
    ]
    rdma_layers = [name for name in names if name.lstrip("\\").startswith(_PARTS["rdma"])]
    return chosen, [] if "ib" in bare else rdma_layers


def _interfaces(text: str) -> list[str] | None:
    """None for all. Like UCX, it passes over a device that this host lacks, with a warning."""
    names, left_out = read_list(text)
    if not names:
        return None
    present = [name for _, name in socket.if_nameindex()] + _rdma_ports()
    if left_out:
        return [device for device in present if not _is_named(device, names)]
    for name in names:
        if not any(_is_named(device, [name]) for device in present):
            warnings.warn(f"UCX_NET_DEVICES names {name}, which this host lacks", stacklevel=2)
    return [device for device in present if _is_named(device, names)]


def _is_named(device: str, names: list[str]) -> bool:
    return device in names or device.partition(":")[0] in names


def _rdma_ports() -> list[str]:
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    return sorted(f"{port.parent.parent.name}:{port.name}" for port in ports)
