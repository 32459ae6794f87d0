"""Finding the nodes of this user's processes, and asking them for their state.

src/node/inspect.h describes their side.
"""

import collections
import dataclasses
import json
import os
import re
import socket
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import towline

FORMAT = 1
NOBODY = 65534
Json = dict[str, Any]


@dataclasses.dataclass
class Process:
    pid: int
    command: str
    stopped: bool
    nodes: list[Json] = dataclasses.field(default_factory=list)
    silent_nodes: int = 0


def find_sockets(pid: int | None) -> list[str]:
    """The names of a process's sockets, or of all in this network namespace."""
    if os.geteuid() == NOBODY:
        raise towline.AccessDenied(
            "no node answers the user nobody, whose id also stands for unknown users. "
            "Run the job and this command as another user"
        )
    if pid is None:
        return _names_in("self", r"\d+")
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        # The name has the id by which the process knows itself, which a container changes.
        names = _names_in(str(pid), re.findall(r"^NSpid:.*\t(\d+)$", status, re.MULTILINE)[0])
        # Each namespace has its own table. ns/net is closed if the process has changed its user.
        elsewhere = not os.path.samefile(f"/proc/{pid}/net/unix", "/proc/self/net/unix")
    except (FileNotFoundError, ProcessLookupError):
        raise towline.NotFound(f"there is no process {pid}. `towline inspect` lists them") from None
    owner = int(re.findall(r"^Uid:\t\d+\t(\d+)", status, re.MULTILINE)[0])
    if owner != os.geteuid():
        raise towline.AccessDenied(
            f"process {pid} belongs to user {owner}, and answers no other. "
            f"Run `sudo -u '#{owner}' towline inspect {pid}`"
        )
    if names and elsewhere:
        raise towline.NotFound(
            f"process {pid} is in another network namespace. Run this in its container, "
            f"or as `nsenter --net --target {pid} towline inspect {pid}`"
        )
    return names


def _names_in(process: str, pid_pattern: str) -> list[str]:
    table = Path(f"/proc/{process}/net/unix").read_text(errors="replace")
    return sorted(set(re.findall(rf"@(towline-inspect-{pid_pattern}-[0-9a-f]{{16}})\n", table)))


def ask(names: Iterable[str], pid: int | None, timeout: float) -> list[Process]:
    """The processes behind those sockets that are this user's. Each has `timeout` to answer."""
    processes: dict[int, Process] = {}
    waited: dict[int, float] = collections.defaultdict(float)
    for name in names:
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                found = _connect(connection, name)
                if found is None or pid not in (None, found):
                    continue
                process = processes.setdefault(found, _describe(found))
            except (ConnectionError, FileNotFoundError, ProcessLookupError):
                continue  # The node has closed.
            began = time.monotonic()
            try:
                if process.stopped:
                    raise TimeoutError
                connection.settimeout(max(timeout - waited[found], 0.01))
                process.nodes += _receive(connection, found)
            except OSError:
                process.silent_nodes += 1
                waited[found] += time.monotonic() - began
    return [each for _, each in sorted(processes.items()) if each.nodes or each.silent_nodes]


def _connect(connection: socket.socket, name: str) -> int | None:
    """The id of the process that listens there, if that is this user's and can be seen."""
    connection.setblocking(False)
    try:
        connection.connect(f"\0{name}")
    except BlockingIOError:  # Earlier callers fill the backlog of a node that does not answer.
        pid = int(name.split("-")[2])
        return pid if Path(f"/proc/{pid}").stat().st_uid == os.geteuid() else None
    layout = struct.Struct("iII")
    pid, uid, _ = layout.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return pid if pid and uid == os.geteuid() else None


def _describe(pid: int) -> Process:
    words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").rstrip("\0").split("\0")
    state = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[0]
    return Process(pid, " ".join(words), state in "Tt")


def _receive(connection: socket.socket, pid: int) -> list[Json]:
    """The node's state, or nothing if it has closed meanwhile."""
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    except ConnectionResetError:
        return []
    if not descriptors:
        raise TimeoutError  # It had no descriptor left for its answer.
    with open(descriptors[0], encoding="utf-8", errors="replace") as answer:
        answer.seek(0)
        node: Json = json.load(answer)
    if node.pop("format") != FORMAT:
        raise towline.Unsupported(
            f"process {pid} runs another version of towline. Inspect it with that version"
        )
    return [node]


def add_rates(processes: Iterable[Process], earlier: Iterable[Process]) -> None:
    """Gives each node and peer `rates`: what its counters of bytes gained in a second."""
    before = {node["name"]: node for process in earlier for node in process.nodes}
    for node in (node for process in processes for node in process.nodes):
        old = before.get(node["name"], node)
        seconds = (node["time_ns"] - old["time_ns"]) / 1e9
        old_peers = {peer["id"]: peer for peer in old["peers"]}
        pairs = [(node, old), *((peer, old_peers.get(peer["id"], peer)) for peer in node["peers"])]
        for now, then in pairs:
            now["rates"] = {
                name: max(value - then["counters"][name], 0) / seconds if seconds else 0.0
                for name, value in now["counters"].items()
                if "bytes" in name and name != "unexpected_bytes"
            }
