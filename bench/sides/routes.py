"""Sees to it that towline went the way that its row names."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import towline


def check_transports(peer: towline.Peer) -> None:
    transports = sorted({name for name, _ in peer.transports})
    if transports != [os.environ.get("TOWLINE_TRANSPORTS", "shm")]:
        sys.exit(f"towline used {transports}, which is not what this row measures")


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().partition(" lo:")[2].split()[0])


@contextlib.contextmanager
def check_loopback(least: int) -> Iterator[None]:
    """For a group, which does not show its peers."""
    before = loopback_bytes()
    yield
    if os.environ.get("TOWLINE_TRANSPORTS") == "tcp" and loopback_bytes() - before < least:
        sys.exit("towline did not use TCP, which is what this row measures")
