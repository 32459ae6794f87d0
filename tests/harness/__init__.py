"""What the tests share: child processes, network namespaces and small checks."""

import pytest

from harness.checks import eventually, outcome, pattern, same, shrunk, within
from harness.network import Host, Network, require, require_modules
from harness.process import Child, Parent
from harness.remote import Remote
from harness.system import descriptors, listening, mapped_allocations, resident

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

EAGER = 32 * KiB  # The largest message that always goes without waiting for a receive.
MEDIUM = 128 * KiB  # The largest that ever does.
LARGE = 1 * MiB + 1
_SHM, _TCP = [("shm", "memory")], [("tcp", "lo")]
TRANSPORTS = {"shm": _SHM, "ring": _SHM, "ipc": _SHM, "tcp": _TCP, "tls": _TCP}
TRANSPORTS["rdma"] = [("rc_verbs", "rxe0:1")]

every_path = pytest.mark.parametrize("link", ["shm", "ring", "tcp", "tls", "rdma"], indirect=True)
small_and_large = pytest.mark.parametrize("size", [100, LARGE], ids=["small", "large"])


def only(link):
    return pytest.mark.parametrize("link", [link], indirect=True)


__all__ = [
    "EAGER",
    "LARGE",
    "MEDIUM",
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
    "every_path",
    "listening",
    "mapped_allocations",
    "only",
    "outcome",
    "pattern",
    "require",
    "require_modules",
    "resident",
    "same",
    "shrunk",
    "small_and_large",
    "within",
]
