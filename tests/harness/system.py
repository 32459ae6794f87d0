"""What the kernel says of this process."""

import contextlib
import ipaddress
import os
import socket
import sys
from pathlib import Path

# Loopback too, but few sockets are bound there, so a port that a test has closed stays closed.
QUIET_HOST = "127.0.0.77"


@contextlib.contextmanager
def reserved(port=0, host="127.0.0.1"):
    """An address that refuses connections, and that only a listener that names it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        yield f"{host}:{holder.getsockname()[1]}"


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def mapped_allocations():
    """How many mappings of `node.allocate` memory this process has, its own or its peers'."""
    return Path("/proc/self/maps").read_text().count("towline-allocate")


def resident():
    """Resident memory, in bytes."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def loaded(name):
    """The paths of the loaded libraries whose file name starts with `name`."""
    paths = {line.split(maxsplit=5)[-1] for line in _lines("maps")}
    return {path for path in paths if Path(path).name.startswith(name)}


def listening():
    """The (address, port) of each TCP socket on which this process listens."""
    found = []
    for row in _own_sockets("net/tcp", 9) + _own_sockets("net/tcp6", 9):
        host, port = row[1].split(":")
        words = (int(host[i : i + 8], 16) for i in range(0, len(host), 8))
        packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
        if row[3] == "0A":
            found.append((ipaddress.ip_address(packed), int(port, 16)))
    return found


def accepted(port):
    """How many of this process's TCP sockets came in by that port."""
    rows = _own_sockets("net/tcp", 9)
    return sum(row[3] != "0A" and int(row[1].split(":")[1], 16) == port for row in rows)


def unread_at(port):
    """The bytes that wait on connections to that port, in any process or in none yet."""
    rows = (line.split() for line in _lines("net/tcp")[1:])
    callers = (row for row in rows if row[3] == "01" and int(row[1].split(":")[1], 16) == port)
    return sum(int(row[4].split(":")[1], 16) for row in callers)


def unread():
    """The bytes and the callers that wait on this process's TCP sockets."""
    return sum(int(row[4].split(":")[1], 16) for row in _own_sockets("net/tcp", 9))


def listening_unix(*, inspectors=False):
    """The abstract Unix sockets on which this process listens for peers, or for inspections."""
    rows = _own_sockets("net/unix", 6)
    names = ["\0" + row[7][1:] for row in rows if int(row[3], 16) and row[7].startswith("@")]
    return [name for name in names if name.startswith("\0towline-inspect-") == inspectors]


def _lines(name):
    return Path("/proc/self", name).read_text(errors="replace").splitlines()


def _own_sockets(table, inode_column):
    own = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(path))
    rows = (line.split() for line in _lines(table)[1:])
    return [row for row in rows if f"socket:[{row[inode_column]}]" in own]
