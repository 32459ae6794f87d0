"""The futures of DLSlime's transfers. Each holds its endpoint, which closes when collected."""

import logging
import threading
from typing import Any

import towline
from towline import Op
from towline.compat.dlslime._order import SendQueue, Step

FAILED = 403
TCP_FAILED, TCP_CLOSED = -1, -3

logger = logging.getLogger("towline")


class Future:
    """The outcome of an op, or of a step that may still be queued. None stands for success."""

    __slots__ = ("_ended", "_endpoint", "_queue", "_work")

    def __init__(
        self,
        endpoint: object,
        work: Op[Any] | Step | Exception | None,
        queue: SendQueue | None = None,
    ) -> None:
        self._endpoint, self._work, self._queue = endpoint, work, queue
        self._ended: threading.Event | None = None

    def _wait_for_error(self) -> Exception | None:
        work = self._work
        if isinstance(work, Step):
            assert self._queue
            while work.outcome is None:
                self._queue.wait_for_write()
            work = work.outcome
        if not isinstance(work, Op):
            return work
        try:
            work.wait()
        except towline.Error as error:
            if isinstance(error, towline.Truncated):  # Programs seldom look at a receive's status.
                logger.error(
                    "a message of %s bytes was dropped, since its recv() was shorter: give both "
                    "sides the same length",
                    error.size,
                )
            return error
        return None

    def _ends_within(self, seconds: float) -> bool:
        """Waits without cancelling the transfer, which an op's own timeout would do."""
        if self._ended is None:
            self._ended = threading.Event()
            self._set_when_ended(self._ended)
        return self._ended.wait(max(seconds, 0))

    def _set_when_ended(self, ended: threading.Event) -> None:
        work = self._work
        if isinstance(work, Step):
            assert self._queue
            with self._queue.lock:
                if work.outcome is None:
                    work.on_start = lambda: self._set_when_ended(ended)
                    return
            work = work.outcome
        if isinstance(work, Op) and not work.done():
            work.on_done(lambda _: ended.set())
        else:
            ended.set()


class ReadWriteFuture(Future):
    __slots__ = ()

    def wait(self) -> int:
        """Gives 0 once the data is in place, or raises RuntimeError."""
        if error := self._wait_for_error():
            raise RuntimeError(f"RDMA completion failed: {error}") from error
        return 0


class MessageFuture(Future):
    """The future of a send or a receive."""

    __slots__ = ()

    def wait(self) -> int:
        """Gives 0, or 403 after a failure or a shutdown."""
        return FAILED if self._wait_for_error() else 0


class ImmRecvFuture(MessageFuture):
    """The future of the next notification.

    As on RDMA, it stays pending after the peer has gone, until its own endpoint shuts down.
    """

    __slots__ = ("_down", "_op")

    def __init__(self, endpoint: object, op: Op[Any], down: threading.Event) -> None:
        super().__init__(endpoint, op)
        self._op, self._down = op, down

    def wait(self) -> int:
        if status := super().wait():
            self._down.wait()
        return status

    def imm_data(self) -> int:
        """The notification's integer. It is 0 until the notification has come."""
        if not self._op.done() or self._op.exception():
            return 0
        return int.from_bytes(self._op.result().data, signed=True)

    def time_trace_enabled(self) -> bool:
        return False

    def time_trace_elapsed_ns(self) -> int:
        """Always 0, as in DLSlime while tracing is off."""
        return 0

    time_trace_start_ns = time_trace_end_ns = time_trace_elapsed_ns


class TcpFuture(Future):
    """The future of any transfer over the TCP transport. It gives a status and never raises."""

    __slots__ = ("exact_size",)

    def __init__(
        self,
        endpoint: object,
        work: Op[Any] | Step | Exception | None,
        queue: SendQueue | None = None,
    ) -> None:
        super().__init__(endpoint, work, queue)
        self.exact_size: int | None = None  # The only size that a receive accepts.

    def wait(self) -> int:
        """Gives 0, or -3 if this endpoint has shut down, or -1 after any other failure."""
        if error := self._wait_for_error():
            return TCP_CLOSED if isinstance(error, towline.Closed) else TCP_FAILED
        if self.exact_size is not None and isinstance(self._work, Op):
            return 0 if self._work.result().size == self.exact_size else TCP_FAILED
        return 0

    def wait_for(self, timeout_seconds: float) -> int | None:
        """Like wait(), but gives None if the transfer is still pending after that time."""
        return self.wait() if self._ends_within(timeout_seconds) else None
