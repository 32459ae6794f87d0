"""The version of the UCX that carries RDMA, or would.

Another process loads the library to ask it: here, UCX would take over the program's signals, and
could no longer be used by a forked child.
"""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from towline.compat.ucp._libs.exceptions import UCXError

_LIBRARY = "libucp.so.0"
# The layer needs no UCX. Without one, this passes programs' checks for a recent version.
_NOMINAL = (1, 18, 0)
_ASK = """
import ctypes, sys
parts = [ctypes.c_uint() for _ in range(3)]
ctypes.CDLL(sys.argv[1]).ucp_get_version(*map(ctypes.byref, parts))
print("version", *(part.value for part in parts))
"""


def get_ucx_version() -> tuple[int, int, int]:
    candidates = _candidates()
    for library in candidates:
        if version := _version_of(library):
            return version
    if not os.environ.get("TOWLINE_UCX_LIBRARY", "").strip():
        return _NOMINAL
    raise UCXError(f"none of {candidates} can be loaded: `towline doctor` tells the cure")


def _candidates() -> list[str]:
    """In a node's order: the process's own, or the named one, or the system's and the wheel's."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    if loaded := re.search(r" (/.*/)libucs\.so[.\d]*$", maps, re.MULTILINE):
        return [loaded[1] + _LIBRARY]
    if named := os.environ.get("TOWLINE_UCX_LIBRARY", "").strip():
        return [named]
    wheel = importlib.util.find_spec("libucx")
    if wheel and wheel.origin:
        return [_LIBRARY, str(Path(wheel.origin).parent / "lib" / _LIBRARY)]
    return [_LIBRARY]


@functools.cache
def _version_of(library: str) -> tuple[int, int, int] | None:
    command = [sys.executable, "-I", "-S", "-c", _ASK, library]
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    found = re.search(rb"^version (\d+) (\d+) (\d+)$", ran.stdout, re.MULTILINE)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None
