"""Where the measurements run: the peers' environment and the network namespace."""

import fcntl
import importlib.util
import os
import socket
import struct
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from comparison.hosts import Host

BENCH = Path(__file__).resolve().parents[1]
ROOT = BENCH.parent

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


@dataclass(frozen=True)
class Setting:
    peers: Path  # The peers' virtual environment.
    build: Path  # The CMake build that holds the C ping-pong.
    cpus: tuple[int, int]  # By rank.
    seconds: float  # Of one measurement, after its warm-up.
    congestion_control: str  # Between the hosts.
    hosts: tuple[Host, ...] = ()  # By rank, in a row that has lines over TCP.


def ucx_wheel() -> Path:
    """The directory of the UCX that towline depends on."""
    spec = importlib.util.find_spec("libucx")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("the package libucx-cu12 is not installed")
    return Path(spec.origin).parent


def install_peers(directory: Path) -> None:
    """Makes the peers' environment from this Python, unless it is up to date."""
    requirements = BENCH / "requirements.txt"
    installed = directory / requirements.name
    if installed.exists() and installed.read_text() == requirements.read_text():
        return
    print(f"Installing the peers in {directory}", file=sys.stderr)
    venv.create(directory, with_pip=True, symlinks=True)
    pip = [str(directory / "bin/python"), "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "-r", str(requirements)], check=True)
    installed.write_text(requirements.read_text())


def run_in_namespace(command: list[str]) -> NoReturn:
    """Becomes `command`, in a network namespace where MPI and UCX find no interface but lo."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    os.execvp("unshare", ["unshare", *user, "--net", *command])


def raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
