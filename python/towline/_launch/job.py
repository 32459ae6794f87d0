"""The ranks of one `towline run`, from their start until the last has ended.

- Each rank leads a session, so a terminal's signals reach it only through us, and once.
- A rank is reaped only after the sweeper has run: until then, no other process can get its id.
"""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from towline import _core
from towline._launch import sweeper
from towline._launch.first_failure import has_lost_peer
from towline._launch.output import STALLED, Relay

# Seconds that the others get after a failure, to say what it did to them, before SIGTERM.
TO_REPORT = 1.0
# Seconds that a rank gets to exit: after a signal, or once another has noticed its leaving.
TO_EXIT = 5.0

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
SIGNALLED = 128  # A shell's status for a signal is this plus its number.


class Failure(NamedTuple):
    rank: int
    status: int
    how: str
    follows_another: bool


class Job(contextlib.ExitStack):
    def __init__(self, *, keep_going: bool) -> None:
        super().__init__()
        self.failures: list[Failure] = []  # In order, until we signalled the ranks.
        self.interruption: int | None = None
        self._keep_going = keep_going
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self._relays: list[Relay] = []
        self._signalled = False
        self._deadline: float | None = None  # For SIGTERM; once signalled, for SIGKILL.
        self._events = self.enter_context(selectors.DefaultSelector())
        self.callback(self._reap)
        self.directory = tempfile.mkdtemp(prefix="towline-run-")
        script = [sys.executable, "-I", "-S", sweeper.__file__, self.directory]
        self._sweeper = self.enter_context(
            subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)
        )
        self._take_signals()

    def start(self, program: Sequence[str], env: Mapping[str, str], prefix: str) -> None:
        """Starts the next rank. The first gets our input."""
        if self._signalled:
            return
        rank = len(self._ranks)
        process = subprocess.Popen(
            program,
            env=env,
            stdin=subprocess.DEVNULL if rank else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=self._tell_sweeper,
        )
        self._ranks.append(process)
        self._running.add(rank)
        for target, source in enumerate((process.stdout, process.stderr), start=1):
            assert source
            relay = Relay(self.enter_context(source), target, prefix, lambda: self.interruption)
            self._relays.append(relay)
            self._watch(source.fileno(), relay.pump)
        self.callback(os.close, ended := _core._pidfd_open(process.pid))
        self._watch(ended, partial(self._ended, rank))

    def wait(self) -> None:
        while self._running:
            timeout = None if self._deadline is None else self._deadline - time.monotonic()
            if timeout is not None and timeout <= 0:
                self._stop(signal.SIGTERM)
                continue
            for key, _ in self._events.select(timeout):
                if not key.data():
                    self._events.unregister(key.fd)
        for relay in self._relays:
            relay.pump()
            relay.flush()

    def _watch(self, descriptor: int, handler: Callable[[], bool]) -> None:
        """Calls `handler` whenever the descriptor is readable, until it gives False."""
        self._events.register(descriptor, selectors.EVENT_READ, handler)

    def _tell_sweeper(self) -> None:
        assert self._sweeper.stdin
        os.write(self._sweeper.stdin.fileno(), b"%d\n" % os.getpid())

    def _ended(self, rank: int) -> bool:
        self._running.remove(rank)
        end = os.waitid(os.P_PID, self._ranks[rank].pid, os.WEXITED | os.WNOWAIT)
        assert end
        if end.si_status == 0 or self._signalled:
            return False
        if end.si_code == os.CLD_EXITED:
            status, how = end.si_status, f"exited with status {end.si_status}"
        else:
            status = SIGNALLED + end.si_status
            how = f"was ended by signal {end.si_status} ({signal.strsignal(end.si_status)})"
        follows_another = has_lost_peer(self.directory, rank)
        self.failures.append(Failure(rank, status, how, follows_another))
        if not self._keep_going:
            deadline = time.monotonic() + (TO_EXIT if follows_another else TO_REPORT)
            self._deadline = min(deadline, self._deadline or deadline)
        return False

    def _stop(self, number: int) -> None:
        """Sends the signal the first time, and SIGKILL from then on."""
        self._send(signal.SIGKILL if self._signalled else number)
        self._signalled = True
        self._deadline = time.monotonic() + TO_EXIT

    def _send(self, number: int) -> None:
        for process in self._ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _take_signals(self) -> None:
        def interrupt(number: int, _: object) -> None:
            self.interruption = self.interruption or number
            self._stop(number)

        def suspend(number: int, _: object) -> None:
            self._send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._send(signal.SIGCONT)

        def pass_on(number: int, _: object) -> None:
            self._send(number)

        wakeup_reader, wakeup_writer = map(self.enter_context, socket.socketpair())
        wakeup_writer.setblocking(False)
        before = signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
        self.callback(signal.set_wakeup_fd, before)
        self._watch(wakeup_reader.fileno(), lambda: bool(wakeup_reader.recv(64)))
        handlers = dict.fromkeys(ENDING, interrupt)
        handlers |= {signal.SIGTSTP: suspend, signal.SIGUSR1: pass_on, signal.SIGUSR2: pass_on}
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                self.callback(signal.signal, number, signal.signal(number, handler))
        self.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        # A write to a reader that has stalled returns only at a signal, and the one that is to end
        # the job may have come before the write.
        self.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
        self.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_REAL, STALLED, STALLED)

    def _reap(self) -> None:
        for process in self._ranks:
            process.wait()
