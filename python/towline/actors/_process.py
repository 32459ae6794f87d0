"""Starting a pool's process, and tying its life to its owner's."""

import asyncio
import contextlib
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from typing import Any

from towline.actors._output import Output

_BOOT = """\
import pickle, sys
path, settings = pickle.load(sys.stdin.buffer)
sys.path[:] = path or sys.path
from towline.actors._worker import main
main(**settings)
"""

_death_pipes: set[tuple[int, int]] = set()


class Child:
    """The kernel kills it when a pipe closes whose writing end only the owner has. That
    needs no help from the child, which may be frozen or hold the GIL.

    It has its own session, so that Ctrl-C reaches the owner alone. Nothing else would then end the
    processes that it starts, so the signal goes to its process group, also when it exits.
    """

    def __init__(self, python: str | None, env: dict[str, str], settings: dict[str, Any]) -> None:
        self.cause = ""  # Set if the pool ends it on request. It replaces the exit status.
        self._last_lines = ""
        self._output = output = Output()
        self._pipe = theirs, _ = os.pipe()
        _death_pipes.add(self._pipe)
        try:
            self._process = subprocess.Popen(
                [python or sys.executable, "-P", "-u", "-c", _BOOT],
                stdin=subprocess.PIPE,
                stderr=output.stderr,
                env={**os.environ, "TOWLINE_LAUNCHER_PID": str(os.getpid()), **env},
                pass_fds=[theirs, output.stdout_tail],
                start_new_session=True,
            )
            fcntl.fcntl(theirs, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            _close_pipe(self._pipe)
            os.close(output.stderr)
            output.finish()
            raise
        os.close(output.stderr)
        self.pid = self._process.pid
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()
        given = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        path = None if python else [*map(os.path.abspath, given), *map(os.fspath, sys.path)]
        startup = pickle.dumps((path, {**settings, "stdout_tail": output.stdout_tail}))
        threading.Thread(
            target=self._wait_for_exit, args=[startup], name="towline-pool", daemon=True
        ).start()

    def _wait_for_exit(self, startup: bytes) -> None:
        self._process.communicate(startup)
        _close_pipe(self._pipe)
        self._last_lines = self._output.finish()
        self._status.set_result(self._process.returncode)

    def has_ended(self) -> bool:
        return self._status.done()

    def report(self, seconds: float) -> str:
        """Says how it ended, after waiting that long for its end, and quotes its last output."""
        if self.cause:
            return self.cause
        with contextlib.suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            if not self.has_ended() and os.waitid(os.P_PID, self.pid, flags):
                return "is stopped by a signal: send it SIGCONT, or kill it"
        try:
            return describe(self._status.result(seconds)) + self._last_lines
        except TimeoutError:
            return "has not ended"

    def kill(self) -> None:
        if not self._status.done():
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def ended(self) -> int:
        """Waits for its exit status, which is minus the signal's number after a signal."""
        if self._status.done():
            return self._status.result()
        return await asyncio.wrap_future(self._status)


def describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "got signal 9 (SIGKILL, which the kernel also sends when memory runs out)"
    names = {each.value: each.name for each in signal.Signals}
    return f"got signal {-status} ({names.get(-status) or signal.strsignal(-status)})"


def _close_pipe(pipe: tuple[int, int]) -> None:
    """The signal is sent only while the reading end is open."""
    _death_pipes.discard(pipe)
    for end in reversed(pipe):
        os.close(end)


def _close_inherited_pipes() -> None:
    """A fork of the owner must not keep the pool alive."""
    for pipe in list(_death_pipes):
        _close_pipe(pipe)


os.register_at_fork(after_in_child=_close_inherited_pipes)
