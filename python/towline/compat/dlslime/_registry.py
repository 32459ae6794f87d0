"""Finding the store that `ctrl_url` locates, and starting one where this host lacks it."""

import functools
import itertools
import json
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import towline

DEFAULT_URL = "http://127.0.0.1:4479"
REGISTRY_TIMEOUT = 15.0  # Seconds for which a registry that is away is tried.
COUNTERS = "dlslime/aliases/"  # The only keys that outlast their agents.

logger = logging.getLogger("towline")

_starting = threading.Lock()


def scope_of_agents(scope: str | None) -> str:
    return f"dlslime:{scope}" if scope else "dlslime"


def new_alias(store: towline.Store, scope: str | None) -> str:
    return f"agent-{store.add(COUNTERS + scope_of_agents(scope), 1):x}"


def record_key(scope: str | None, alias: str) -> str:
    """The key of what NanoCtrlClient.register_peer() lists, behind which there is no agent."""
    return f"dlslime/records/{quote(scope or '', safe='')}/{alias}"


def records(store: towline.Store, scope: str | None) -> dict[str, dict[str, Any]]:
    keys = store.keys(record_key(scope, ""))
    found = [json.loads(value) for value in store.get_many(keys) if value]
    return {record["name"]: record for record in found}


def locate(url: str) -> tuple[str, int]:
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if not parts.hostname or parts.port == 0:
        raise ValueError(f"ctrl_url must be like {DEFAULT_URL}, not {url!r}")
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def open_registry(
    node: towline.Node, host: str, port: int, relist: Callable[[], object]
) -> towline.Store:
    """Opens the registry's store.

    If its host is this one, a thread keeps a registry running while `node` is open, and calls
    `relist` whenever that has been replaced.
    """
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    start = functools.partial(_start_if_missing, host, port, address)
    if _can_bind(host, 0):
        start()
        threading.Thread(
            target=_guard, args=(node, address, start, relist), name="dlslime-registry", daemon=True
        ).start()
    return towline.open_store(f"tcp://{address}", timeout=REGISTRY_TIMEOUT)


def _guard(
    node: towline.Node, address: str, start: Callable[[], None], relist: Callable[[], object]
) -> None:
    """Replaces a registry that was killed, or had just found itself idle."""
    pause = 0.05
    for attempt in itertools.count():
        try:
            registry = node.connect(address).wait()
            if attempt:
                relist()
            pause = 0.05
            registry.closed().wait()
        except towline.Closed:
            return
        except towline.Error:
            try:
                start()
            except RuntimeError as error:
                logger.warning("%s", error)
            time.sleep(pause)
            pause = min(2 * pause, 5.0)


def _start_if_missing(host: str, port: int, address: str) -> None:
    with _starting:
        if not _can_bind(host, port):
            return
        command = [sys.executable, "-P", "-m", "towline.compat.dlslime._registry_daemon", address]
        # The daemon closes the pipe once it serves. If several start at once, one gets the port.
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            check=False,
        )
        if done.stderr and _can_bind(host, port):
            why = done.stderr.decode(errors="replace").strip().splitlines()[-1]
            raise RuntimeError(f"cannot start a registry ({why}): run `towline serve {address}`")


def _can_bind(host: str, port: int) -> bool:
    try:
        family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError:
        return False
    return True
