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
FIRST_LOOKS = 60  # The same while it has seen no key: whoever started it may be slow to come.


def serve_until_idle(address: str) -> None:
    with towline.serve_store(address) as store:
        os.chdir("/")
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
        idle_looks, limit = 0, FIRST_LOOKS
        while idle_looks < limit:
            time.sleep(PAUSE)
            if keys := store.keys(""):
                limit = IDLE_LOOKS
            idle_looks = idle_looks + 1 if all(key.startswith(COUNTERS) for key in keys) else 0


if __name__ == "__main__" and os.fork() == 0:
    serve_until_idle(sys.argv[1])
