"""The program that serves a registry until no agent is listed in it.

It is a process of its own, and nobody's child, since any agent may be the first to go.
"""

import os
import sys
import time

import towline
from towline.compat.dlslime._registry import COUNTERS

PAUSE = 0.25  # Seconds between two looks for agents.
IDLE_LOOKS = 8  # It leaves after so many find none. A clock would count its own stalls as idle.


def serve_until_idle(address: str) -> None:
    with towline.serve_store(address) as store:
        os.chdir("/")
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        idle_looks = 0
        while idle_looks < IDLE_LOOKS:
            time.sleep(PAUSE)
            idle = all(key.startswith(COUNTERS) for key in store.keys(""))
            idle_looks = idle_looks + 1 if idle else 0


if __name__ == "__main__" and os.fork() == 0:
    serve_until_idle(sys.argv[1])
