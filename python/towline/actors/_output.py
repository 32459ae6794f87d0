"""The last output of a pool's process, which its owner quotes when the process dies.

Standard error is a pipe through the owner, so that what C code writes as it aborts is seen too.
Standard output stays the owner's own, so that prints keep their order and their terminal; the
process notes the end of what Python writes there in memory that it shares with the owner.
"""

import contextlib
import io
import mmap
import os
import select
import sys
import threading
from typing import Any

from towline import _core

_KEPT_BYTES = 2048
_KEPT_LINES = 10
_DRAIN_SECONDS = 0.25  # A process that the child has started may keep the pipe open.


class Output:
    """The owner's side. The child gets the descriptors `stderr` and `stdout_tail`.

    Whoever starts the child then closes `stderr`.
    """

    def __init__(self) -> None:
        self.stdout_tail = _core._memfd_create("towline-stdout")
        os.ftruncate(self.stdout_tail, _KEPT_BYTES)
        self._pipe, self.stderr = os.pipe()
        self._stderr_tail = b""
        self._relay = threading.Thread(target=self._copy, name="towline-stderr", daemon=True)
        self._relay.start()

    def _copy(self) -> None:
        with open(self._pipe, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                self._stderr_tail = (self._stderr_tail + data)[-_KEPT_BYTES:]
                # The pipe must be emptied even if the owner's standard error is closed.
                with contextlib.suppress(OSError):
                    while data and sys.__stderr__:
                        writable = select.poll()
                        writable.register(2, select.POLLOUT)
                        writable.poll()
                        data = data[os.write(2, data) :]

    def finish(self) -> str:
        """Called once, after the child has ended. Gives the lines, each after a newline."""
        self._relay.join(_DRAIN_SECONDS)
        stdout = os.pread(self.stdout_tail, _KEPT_BYTES, 0).lstrip(b"\0")
        os.close(self.stdout_tail)
        return _quote("standard output", stdout) + _quote("standard error", self._stderr_tail)


def _quote(stream: str, tail: bytes) -> str:
    lines = [line for line in tail.decode(errors="replace").splitlines() if line.strip()]
    quoted = "".join(f"\n    {line}" for line in lines[-_KEPT_LINES:])
    return quoted and f"\nIts last lines on {stream}:{quoted}"


class _NotedStdout(io.FileIO):
    def __init__(self, tail: mmap.mmap) -> None:
        super().__init__(1, "w", closefd=False)
        self._tail, self.name = tail, "<stdout>"

    def write(self, data: Any, /) -> int:
        self._tail[:] = (self._tail[:] + bytes(data)[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        return super().write(data)


def note_stdout(descriptor: int) -> None:
    """In the child: makes sys.stdout keep its end in the owner's `stdout_tail`."""
    tail = mmap.mmap(descriptor, _KEPT_BYTES)
    os.close(descriptor)
    if old := sys.stdout:
        sys.stdout = io.TextIOWrapper(
            _NotedStdout(tail), old.encoding, old.errors, write_through=True
        )
