#!/usr/bin/env python3
"""Prints how the sockets, memory and messages of a group's rank grow with the group.

Each figure is that of the rank with the most. The ranks are processes on this host, on loopback.
Over TCP they share no memory, like ranks that each have a host.
"""

import argparse
import contextlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import smaps

import towline

SMALL, LARGE = 8, 256 << 10
COLUMNS = (
    "Sends, 8 B",
    "Sends, 256 KiB",
    "Sockets",
    "KiB",
    "Sends, all_to_all",
    "Sockets after it",
    "KiB after it",
)


def sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += os.readlink(descriptor).startswith("socket:")
    return count


def kibibytes() -> int:
    """What this process has written, and its part of the memory that it shares."""
    return smaps.kibibytes(os.getpid(), "Private_Dirty", "Pss_Shmem")


def be_rank(url: str, rank: int, size: int, transport: str) -> list[int]:
    """Gives a figure for each column."""
    small, large = np.ones(SMALL, np.uint8), np.ones(LARGE, np.uint8)
    shares, out = np.full(size, rank), np.zeros(size, np.int64)
    with towline.Node(transports=transport, interfaces="lo") as node:
        node.connect(node.address).wait()  # What the first connection sets up does not grow.
        store = towline.open_store(url)
        before = sockets(), kibibytes()
        group = towline.Group(store, rank, size, node=node)

        def sends(name: str, *arrays: object) -> int:
            sent = node.stats()["messages_sent"]
            getattr(group, name)(*arrays).wait()
            return int(node.stats()["messages_sent"] - sent)

        def holdings() -> list[int]:
            group.barrier().wait()
            grown = [sockets() - before[0], kibibytes() - before[1]]
            group.barrier().wait()
            return grown

        figures = [sends("allreduce", small), sends("allreduce", large), *holdings()]
        figures += [sends("all_to_all", shares, out), *holdings()]
    if (small != size % 256).any() or (large != size % 256).any() or (out != range(size)).any():
        raise RuntimeError(f"rank {rank} of {size} has a wrong result")
    return figures


def measure(size: int, transport: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size) as pool:
        url = Path(folder).as_uri()
        ranks = [pool.submit(be_rank, url, rank, size, transport) for rank in range(size)]
        return [max(column) for column in zip(*(rank.result() for rank in ranks), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", type=int, default=[2, 4, 8, 16, 32, 64], metavar="RANKS"
    )
    sizes = parser.parse_args().sizes
    print("| Link | Ranks |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 2) + "|")
    for transport in ("tcp", "shm"):
        for size in sizes:
            cells = [transport, size, *measure(size, transport)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
