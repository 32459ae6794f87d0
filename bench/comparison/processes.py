"""Starts the processes of one measurement, and sees to it that they end."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from comparison.setting import BENCH
from towline._core import _pidfd_open

# What a measurement may take beyond its own time: starting, warming up and checking.
GRACE_SECONDS = 60


class Failed(Exception):
    """A measurement gave no figure."""


class Process:
    def __init__(self, command: Sequence[object], env: Mapping[str, str], log: Path) -> None:
        self._log = log
        with log.open("w") as output:
            self.handle = subprocess.Popen(
                [str(word) for word in command],
                cwd=BENCH,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._pidfd = _pidfd_open(self.handle.pid)  # conda's Python has no os.pidfd_open().

    def fileno(self) -> int:
        """Readable once the process has ended."""
        return self._pidfd

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self) -> Failed:
        tail = "\n".join(self.output().strip().splitlines()[-12:])
        return Failed(f"exit status {self.handle.wait()}\n{tail}")

    def stop(self) -> None:
        self.handle.terminate()  # Unlike a kill, this lets mpiexec take its ranks along.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.handle.wait(3)
        self.handle.kill()
        self.handle.wait()
        os.close(self._pidfd)


class Crew:
    """Processes with a directory and a deadline in common."""

    def __init__(self, directory: Path, seconds: float) -> None:
        self.directory = directory
        self.processes: list[Process] = []
        self._deadline = time.monotonic() + 3 * seconds + GRACE_SECONDS

    def start(self, command: Sequence[object], env: Mapping[str, str]) -> Process:
        self.processes.append(Process(command, env, self.directory / f"log-{len(self.processes)}"))
        return self.processes[-1]

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise Failed("its processes did not finish in time")
        return left

    def wait_for_listener(self, process: Process, port: int) -> None:
        """For a server that takes one connection only, and so cannot be probed."""
        listening = f":{port:04X} 00000000:0000 0A"
        while listening not in Path("/proc/net/tcp").read_text():
            if select.select([process], [], [], min(0.005, self._seconds_left()))[0]:
                raise process.failure()

    def wait(self) -> None:
        """Sleeps until all have ended, so as to take no time from them, or until one fails."""
        running = list(self.processes)
        while running:
            for process in select.select(running, [], [], self._seconds_left())[0]:
                running.remove(process)
                if process.handle.wait() != 0:
                    raise process.failure()


@contextlib.contextmanager
def open_crew(seconds: float) -> Iterator[Crew]:
    with tempfile.TemporaryDirectory(prefix="towline-compare-") as directory:
        crew = Crew(Path(directory), seconds)
        try:
            yield crew
        finally:
            for process in crew.processes:
                process.stop()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])
