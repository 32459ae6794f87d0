"""What the tests share: child processes, network namespaces and small checks."""

from harness.checks import descriptors, eventually, pattern, resident, same, within
from harness.network import Host, Network
from harness.process import Child, Parent
from harness.remote import Remote

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

EAGER = 32 * KiB  # The largest message that goes without waiting for a receive.
LARGE = 1 * MiB + 1
TRANSPORTS = {"shm": [("shm", "memory")], "tcp": [("tcp", "lo")]}

__all__ = [
    "EAGER",
    "LARGE",
    "TRANSPORTS",
    "Child",
    "GiB",
    "Host",
    "KiB",
    "MiB",
    "Network",
    "Parent",
    "Remote",
    "descriptors",
    "eventually",
    "pattern",
    "resident",
    "same",
    "within",
]
