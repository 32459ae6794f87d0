"""Child processes that run a function of a test, and that the test can freeze and kill."""

import contextlib
import faulthandler
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import cloudpickle

from harness.checks import eventually

# Children fork from a server that has imported all this, and has made no node.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["asyncio", "harness", "numpy.random"])

_TESTS = str(Path(__file__).parent.parent)
_FRESH = "import sys; sys.path[:0] = {!r}; from harness.process import _fresh; _fresh()"


def start_fork_server():
    """The fork server ignores sys.path, and silently skips preloads that it cannot find."""
    path = os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()


class Dismissed(BaseException):
    """The test has ended while its child was waiting to hear from it."""


class Parent:
    """The child's end of the pipe to its test."""

    def __init__(self, pipe):
        self._pipe = pipe

    def tell(self, value=None):
        self._post("value", value)

    def hear(self):
        try:
            kind, value = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise Dismissed from None
        if kind == "dismissed":
            raise Dismissed
        return value

    def has_news(self):
        return self._pipe.poll()

    def _post(self, kind, value):
        self._pipe.send_bytes(cloudpickle.dumps((kind, value)))


def _main(pipe, host=None):
    faulthandler.enable()
    gc.freeze()  # A collection would copy every page that came from the fork server.
    parent = Parent(pipe)
    try:
        if host:
            host.enter()
        environment = parent.hear()
        os.environ.clear()
        os.environ.update(environment)
        function, args = parent.hear()
        parent._post("returned", function(parent, *args))
    except Dismissed:
        pass
    except BaseException:
        parent._post("raised", traceback.format_exc())
        sys.exit(1)


def _fresh():
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    _main(Connection(descriptor))


class Child:
    """Runs `function(parent, *args)` in another process. Lambdas and closures work too.

    `env` adds variables, or removes those that it maps to None. A child is forked, which takes
    milliseconds, and is a child of `multiprocessing`. With `fresh` or a `prefix` (a command that
    runs the rest of its arguments), it is a new interpreter, which exits in the ordinary way.
    """

    def __init__(self, function, *args, env=None, fresh=False, prefix=(), host=None):
        self.name = function.__name__
        self._checked = self._frozen = False
        self._status = None
        environment = {**os.environ, **(host.env if host else {}), **(env or {})}
        environment = {name: value for name, value in environment.items() if value is not None}
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            if fresh or prefix:
                prefix = [*(host.prefix if host else ()), *prefix]
                folders = [_TESTS, *(path for path in sys.path if path.startswith(f"{_TESTS}/"))]
                code = _FRESH.format(folders)
                command = [*prefix, sys.executable, "-c", code, str(theirs.fileno())]
                self._process = subprocess.Popen(
                    command, env=environment, pass_fds=[theirs.fileno()]
                )
            else:
                self._process = _forks.Process(target=_main, args=[theirs, host])
                self._process.start()
        self.pid = self._process.pid
        self.tell(environment)
        self.tell((function, args))

    def tell(self, value=None):
        # A child that has gone explains itself in hear() or join().
        with contextlib.suppress(ConnectionError):
            self._pipe.send_bytes(cloudpickle.dumps(("value", value)))

    def hear(self):
        """The next value that the child tells. Fails with its traceback if it has raised."""
        kind, value = self._next()
        if kind != "value":
            self._checked = True
            raise AssertionError(f"child {self.name} {kind}, with status {self.status()}: {value}")
        return value

    def has_news(self):
        return self._pipe.poll()

    def join(self, status=0):
        """Waits for the child, checks how it ended, and gives what its function returned."""
        result = None
        while (news := self._next())[0] != "ended":
            if news[0] == "returned":
                result = news[1]
                break
        self._checked = True
        ended = self._await_exit()
        assert ended == status, f"child {self.name} ended with status {ended}, not {status}"
        return result

    def status(self, seconds=10):
        """Waits for the exit status, which is minus the signal's number after a signal."""
        if isinstance(self._process, subprocess.Popen):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return self._process.returncode
        if self._status is None:
            self._process.join(seconds)
            self._status = self._process.exitcode
        return self._status

    def signal(self, number):
        if self.status(0) is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def freeze(self):
        """Returns once every thread of the child has stopped."""
        self._frozen = True
        self.signal(signal.SIGSTOP)
        eventually(self.stopped)

    def thaw(self):
        self._frozen = False
        self.signal(signal.SIGCONT)

    def kill(self):
        """Returns once the child is dead. Fails if it had raised or crashed before."""
        self.signal(signal.SIGKILL)
        status = self.status()
        checked, self._checked = self._checked, True
        if not checked:
            while self._pipe.poll() and self._next()[0] != "ended":
                pass
            assert status in (0, -signal.SIGKILL), f"child {self.name} ended with status {status}"

    def finish(self, *, patient=True):
        """Ends the child, and checks how it ended unless the test has done so."""
        try:
            if patient and not self._checked and not self._frozen:
                with contextlib.suppress(ConnectionError):
                    self._pipe.send_bytes(pickle.dumps(("dismissed", None)))
                self._await_exit()
                self.join()
        finally:
            try:
                self.kill()
            finally:
                self._pipe.close()
                if self._status is not None:
                    self._process.close()  # A soak would run out of descriptors.

    def _await_exit(self):
        """A child that does not exit is aborted, so that faulthandler shows where it was."""
        status = self.status(30)
        if status is None:
            self._checked = True
            self.signal(signal.SIGABRT)
            self.status()
            raise AssertionError(f"child {self.name} did not exit: its stacks are on stderr")
        return status

    def _next(self):
        try:
            kind, value = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            return "ended", None
        if kind == "raised":
            self._checked = True
            raise AssertionError(f"child {self.name} raised:\n{value}")
        return kind, value

    def stopped(self):
        try:
            stats = [path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/stat")]
        except (FileNotFoundError, ProcessLookupError):
            return False
        return all(stat.rpartition(")")[2].split()[0] in "TtZX" for stat in stats)
