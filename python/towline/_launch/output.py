"""Passing on the ranks' output in whole lines, each with its rank in front."""

import fcntl
import os
import select
from collections.abc import Callable
from typing import IO

LINE_LIMIT = 1 << 20  # A longer line is broken up.
STALLED = 1.0  # Seconds.


class Relay:
    """Copies one stream of one rank to a descriptor of ours.

    A reader that has stalled holds up the ranks, and counts as gone once `interrupted` says so.
    """

    def __init__(
        self, source: IO[bytes], target: int, prefix: str, interrupted: Callable[[], object]
    ) -> None:
        self._interrupted = interrupted
        self._source = source
        self._target = target
        self._prefix = prefix.encode()
        self._unfinished = b""
        self._after_return = False
        self._capacity = fcntl.fcntl(source, fcntl.F_GETPIPE_SZ)
        os.set_blocking(source.fileno(), False)

    def pump(self) -> bool:
        """Passes on all the lines that the pipe holds, and says whether more can come."""
        try:
            data = os.read(self._source.fileno(), self._capacity)
        except BlockingIOError:
            return True
        # A carriage return ends a line too, so that progress bars move.
        lines = (self._unfinished + data).splitlines(keepends=True)
        self._unfinished = lines.pop() if lines and lines[-1][-1] not in b"\r\n" else b""
        self._pass_on(lines)
        if not data or len(self._unfinished) > LINE_LIMIT:
            self.flush()
        return bool(data)

    def flush(self) -> None:
        if self._unfinished:
            self._pass_on([self._unfinished + b"\n"])
            self._unfinished = b""

    def _pass_on(self, lines: list[bytes]) -> None:
        if not lines:
            return
        text = self._prefix + self._prefix.join(lines)
        if self._after_return and lines[0] == b"\n":  # The rest of a CRLF that was read in two.
            text = text.removeprefix(self._prefix)
        self._after_return = text.endswith(b"\r")
        rest = memoryview(text)
        while rest:
            while not select.select([], [self._target], [], STALLED)[1]:
                if self._interrupted():
                    raise BrokenPipeError
            rest = rest[os.write(self._target, rest) :]
