"""DLSlime's resource record, made from what a towline member says of its host."""

import time
from collections.abc import Collection, Mapping
from typing import Any

import towline

_LINK_TYPES = {"infiniband": "IB", "roce": "RoCE"}


def discover_topology(
    preferred_device: str | None = None,
    ib_port: int = 1,
    preferred_link_type: str | None = None,
    sysfs_root: str = "/sys",
    devices: Collection[str] | None = None,
) -> dict[str, Any]:
    """This host's resource record. The preferred device, if it has one, comes first."""
    if sysfs_root != "/sys":
        raise ValueError(f"towline reads the topology from /sys alone, not from {sysfs_root!r}")
    with towline.Node(transports="shm") as node:
        topology = topology_of(node)
    record = record_of(topology, preferred_device, int(time.time()))
    record["nics"] = [nic for nic in record["nics"] if devices is None or nic["name"] in devices]
    return record


def topology_of(node: towline.Node) -> Mapping[str, Any]:
    directory = node.join("memory://")
    try:
        return directory.members()[directory.name].topology
    finally:
        directory.close().wait()


def socket_id(device_name: str) -> int:
    """The NUMA node of the device, or 0 if that is unknown."""
    return max([0, *(nic["numa_node"] for nic in discover_topology(devices=[device_name])["nics"])])


def available_nic() -> list[str]:
    """Gives at least two names, since programs index this list. Any of them makes an endpoint."""
    names = [nic["name"] for nic in discover_topology()["nics"]]
    return names + ["shm"] * (len(names) < 2)


def record_of(topology: Mapping[str, Any], preferred: str | None, epoch: int) -> dict[str, Any]:
    """Lists the RDMA devices, or on a host without any, the network interfaces."""
    listed = sorted(topology["nics"], key=lambda nic: nic["kind"] == "loopback")
    nics: dict[str, dict[str, Any]] = {}
    for nic in [nic for nic in listed if nic["kind"] in _LINK_TYPES] or listed:
        name, port = nic["name"].rsplit(":", 1) if nic["kind"] in _LINK_TYPES else (nic["name"], 1)
        place = -1 if nic["numa_node"] is None else nic["numa_node"]
        device = nics.setdefault(
            name,
            {
                "name": name,
                "health": "DEGRADED",
                "numa_node": place,
                "pci_bus_id": nic["pci"] or "",
                "ports": [],
            },
        )
        state = "ACTIVE" if nic["state"] == "up" else "DOWN"
        link_type = _LINK_TYPES.get(nic["kind"], "RoCE")
        device["ports"].append({"port": int(port), "state": state, "link_type": link_type})
        if state == "ACTIVE":
            device["health"] = "AVAILABLE"
    addresses = [each for nic in listed if nic["state"] == "up" for each in nic["addresses"]]
    return {
        "schema_version": 1,
        "topology_epoch": epoch,
        "host": {"hostname": topology["host"], "address": next(iter(addresses), "127.0.0.1")},
        "nics": sorted(nics.values(), key=lambda nic: nic["name"] != preferred),
        "accelerators": [],
        "memory_keys": [],
    }
