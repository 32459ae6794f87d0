"""How an op's end reaches a Starway program: through a future, or one of two callbacks."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Generator
from typing import Any, Self, TypeAlias

import towline
from towline.compat._losses import print_loss

Loop: TypeAlias = asyncio.AbstractEventLoop | None
OnFailure: TypeAlias = Callable[[str], object]

NOT_CONNECTED = "Endpoint is not connected"

# UCX's status strings, which programs search. A class comes before its bases.
_REASONS = {
    towline.Truncated: "Message truncated",
    towline.Closed: "Request canceled",
    towline.PeerLost: "Connection reset by remote peer",
    towline.Timeout: "Operation timed out",
    towline.ConnectError: NOT_CONNECTED,
    towline.AuthError: "Operation rejected by remote peer",
    towline.LimitExceeded: "User-defined limit was reached",
    towline.Unsupported: "Unsupported operation",
    ValueError: "Invalid parameter",
    MemoryError: "Out of memory",
    Exception: "Input/output error",
}


def _reason(error: Exception) -> str:
    return next(reason for kind, reason in _REASONS.items() if isinstance(error, kind))


def failure(error: Exception) -> Exception:
    """What Starway raises. Its cause is towline's error, which says more."""
    translated = Exception(_reason(error))
    translated.__cause__ = error
    return translated


def call_back(op: towline.Op[Any], done: Callable[..., object], fail: OnFailure) -> None:
    def report(op: towline.Op[Any]) -> None:
        if error := op.exception():
            fail(_reason(error))
        elif message := op.result():
            done(message.tag, message.size)
        else:
            done()

    op.on_done(report)


def check_callable(*functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"a callback must be a function, not {function!r}")


def call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """Schedules the call from any thread. It is dropped if the loop is closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


_Base = asyncio.Future


class OpFuture(asyncio.Future[Any]):
    """A future that copies its op's outcome whenever its state is read.

    Awaiting it awaits the op, which drives the transfer on this thread. Only a done-callback needs
    the loop to be woken. The maker sets `op`; it is None once the future has the outcome.
    """

    __slots__ = ("op",)
    op: towline.Op[Any] | None

    def __await__(self) -> Generator[Any, None, Any]:
        if op := self.op:
            try:
                yield from op.__await__()
            except towline.Error:
                pass
            except asyncio.CancelledError:
                self._settle(op)
                raise
            self._settle(op)
        return _Base.result(self)

    __iter__ = __await__

    def _settle(self, op: towline.Op[Any]) -> None:
        if self.op is None:
            return
        self.op = None
        if error := op.exception():
            self._fail(error)
        elif message := op.result():
            self.set_result((message.tag, message.size))
        else:
            self.set_result(None)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, towline.Cancelled):
            _Base.cancel(self)
        else:
            self.set_exception(failure(error))

    def done(self) -> bool:
        if (op := self.op) and op.done():
            self._settle(op)
        return self.op is None

    def result(self) -> Any:
        if self.op:
            self.done()
        return _Base.result(self)

    def exception(self) -> BaseException | None:
        if self.op:
            self.done()
        return _Base.exception(self)

    def cancel(self, msg: Any = None) -> bool:
        op = self.op
        # Passing `msg`, even None, makes the op cancel its awaiters and requeue its message.
        if op and op.cancel(msg):
            self.op = None
            return _Base.cancel(self, msg)
        self.done()
        return False

    def add_done_callback(
        self, fn: Callable[[Self], object], /, *, context: contextvars.Context | None = None
    ) -> None:
        if not self.done() and (op := self.op):
            if (loop := self.get_loop()) is asyncio._get_running_loop():
                op.add_done_callback(self._settle)
            else:
                op.on_done(lambda op: call_in(loop, self._settle, op))
        _Base.add_done_callback(self, fn, context=context or contextvars.copy_context())


class UnflushedCloseFuture(OpFuture):
    """The close of a worker that has never flushed. It succeeds even if peers were killed, since
    Starway promises delivery only after a flush."""

    __slots__ = ()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, towline.PeerLost):
            print_loss(error)
            self.set_result(None)
        else:
            super()._fail(error)
