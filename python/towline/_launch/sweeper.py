"""Clears up after `towline run`, however that ends. It is a script, and imports only the stdlib.

Each rank leads a session, and writes its id to our input before it runs the program. That input
ends when the launcher is done or dead. We then kill what is left of those sessions, and remove the
directory named by our argument. The pipe that ends a pool's processes would not do here: the kernel
can signal a process group through it, but not a session.
"""

import contextlib
import os
import shutil
import signal
import sys


def members(sessions: set[int]) -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) in sessions:
                found.add(pid)
    return found


def main(directory: str) -> None:
    sessions = {int(line) for line in sys.stdin}
    killed: set[int] = set()
    while left := members(sessions) - killed:  # One may have forked before it was killed.
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= left
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
