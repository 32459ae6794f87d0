"""Where this process connects, in order to reach a process of a pool.

A process is known everywhere by one address, which its refs hold. That address may not lead there
from here: the pool may be behind NAT or a tunnel, or go by an address that only others can reach.
"""

from towline._options import endpoint

identities: dict[str, str] = {}  # By address: the process for which the route was checked.
exact: dict[str, str] = {}  # By a process's address.
by_pool: dict[str, tuple[str, int]] = {}  # A host, and what to add to the port of a process.


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rstrip("/").rpartition("//")[2].rpartition(":")
    return host.strip().strip("[]"), int(port)


def learn(pool: str, address: str, target: str) -> None:
    """Notes that `target` leads to the process at `address`, and likewise to those beside it."""
    host, port = split(target)
    by_pool[pool] = host, port - split(address)[1]


def find(address: str, pool: str | None) -> str:
    if address in exact:
        return exact[address]
    if pool is None or pool not in by_pool:
        return address
    host, shift = by_pool[pool]
    return endpoint((host, split(address)[1] + shift))
