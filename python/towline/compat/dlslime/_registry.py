"""Finding the store that `nanoctrl_url` locates, and starting one where this host lacks it."""

import logging
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import towline

PATIENCE = 15.0  # Seconds for which a registry that is away is tried.
COUNTERS = "dlslime/aliases/"  # The only keys that outlast their agents.

logger = logging.getLogger("towline")

_starting = threading.Lock()


def locate(url: str) -> tuple[str, int]:
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if not parts.hostname or parts.port == 0:
        raise ValueError(f"nanoctrl_url must be like http://127.0.0.1:3000, not {url!r}")
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def open_registry(node: towline.Node, host: str, port: int) -> towline.Store:
    """Also sees to it that the registry is served for as long as `node` is open."""
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    _start_if_missing(host, port, address)
    guard = threading.Thread(
        target=_guard, args=(node, host, port, address), name="dlslime-registry", daemon=True
    )
    guard.start()
    return towline.open_store(f"tcp://{address}", timeout=PATIENCE)


def _guard(node: towline.Node, host: str, port: int, address: str) -> None:
    """Replaces a registry that was killed, or had just found itself idle. Members then return."""
    pause = 0.05
    while True:
        try:
            node.connect(address).wait().closed().wait()
            pause = 0.05
        except towline.Closed:
            return
        except towline.Error:
            try:
                _start_if_missing(host, port, address)
            except RuntimeError as error:
                logger.warning("%s", error)
            time.sleep(pause)
            pause = min(2 * pause, 5.0)


def _start_if_missing(host: str, port: int, address: str) -> None:
    with _starting:
        if not _is_ours_and_free(host, port):
            return
        command = [sys.executable, "-P", "-m", "towline.compat.dlslime._keeper", address]
        # It lets go of the pipe once it serves. Of several that start at once, one gets the port.
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            check=False,
        )
        if done.stderr and _is_ours_and_free(host, port):
            why = done.stderr.decode(errors="replace").strip().splitlines()[-1]
            raise RuntimeError(f"cannot start a registry ({why}): run `towline serve {address}`")


def _is_ours_and_free(host: str, port: int) -> bool:
    try:
        family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(place)
    except OSError:
        return False
    return True
