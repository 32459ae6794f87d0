"""Actors that the tests share. This file imports little, since each process of a pool loads it."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

from towline import actors


class Puppet(actors.Actor):
    """Runs whatever function it is given."""

    def __init__(self, start=0):
        self.count, self.log, self.gate = start, [], asyncio.Event()

    def add(self, n=1):
        self.count += n
        return self.count

    def do(self, function, /, *args, **kwargs):
        return function(self, *args, **kwargs)

    @actors.concurrent
    def do_now(self, function, /, *args):
        return function(self, *args)

    def pid(self):
        return os.getpid()

    async def hold(self):
        """Keeps the actor until `gate` is set."""
        self.log.append("held")
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise

    @actors.concurrent
    async def until(self, entry):
        while entry not in self.log:
            await asyncio.sleep(0.001)
        return self.log


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as f:
        return f.read().rpartition(")")[2].split()[0] != "Z"
    return False


def is_stopped(pid):
    stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    return all(stat.rpartition(")")[2].split()[0] == "T" for stat in stats)


def start_helper(puppet):
    puppet.helper = subprocess.Popen(["sleep", "60"])
    return puppet.helper.pid


def hog(_, path):
    """Keeps the GIL for good, once it has made a file."""
    path.touch()
    sum(range(10**15))
