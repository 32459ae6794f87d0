"""The program that serves a registry until no agent is listed in it.

It is a process of its own, and nobody's child, since any agent may be the first to go.
"""

import os
import sys
import time

import towline
from towline.compat.dlslime._registry import COUNTERS

IDLE = 2.0  # Seconds without an agent, after which it leaves.


def serve_until_idle(address: str) -> None:
    with towline.serve_store(address) as store:
        os.chdir("/")
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        last_used = time.monotonic()
        while time.monotonic() - last_used < IDLE:
            time.sleep(IDLE / 8)
            if not all(key.startswith(COUNTERS) for key in store.keys("")):
                last_used = time.monotonic()


if __name__ == "__main__" and os.fork() == 0:
    serve_until_idle(sys.argv[1])
