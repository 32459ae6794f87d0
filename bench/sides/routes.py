"""Sees to it that towline went the way that its row names."""

import os
import sys

import towline


def check_transports(peer: towline.Peer) -> None:
    transports = sorted({name for name, _ in peer.transports})
    if transports != [os.environ.get("TOWLINE_TRANSPORTS", "shm")]:
        sys.exit(f"towline used {transports}, which is not what this row measures")
