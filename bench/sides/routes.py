"""Sees to it that towline went the way that its row names."""

import contextlib
import os
import sys
from collections.abc import Iterator

import towline
from sides.common import network_bytes


def check_transports(peer: towline.Peer) -> None:
    transports = sorted({name for name, _ in peer.transports})
    if transports != [os.environ.get("TOWLINE_TRANSPORTS", "shm")]:
        sys.exit(f"towline used {transports}, which is not what this row measures")
    if peer.encrypted != (os.environ.get("TOWLINE_ENCRYPT") == "1"):
        sys.exit(f"peer.encrypted is {peer.encrypted}, which is not what this row measures")


@contextlib.contextmanager
def check_network(least: int) -> Iterator[None]:
    """For a group, which does not show its peers."""
    before = network_bytes()
    yield
    if os.environ.get("TOWLINE_TRANSPORTS") == "tcp" and network_bytes() - before < least:
        sys.exit("towline did not use TCP, which is what this row measures")
