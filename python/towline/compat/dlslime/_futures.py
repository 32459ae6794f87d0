"""What a DLSlime program hears of an op's end."""

import threading
from typing import Any

import towline
from towline import Op

FAILED = 403


class ReadWriteFuture:
    """Of a read or a write. It holds its endpoint, which would close if it were collected."""

    __slots__ = ("_endpoint", "_outcome")

    def __init__(self, endpoint: object, outcome: Op[Any] | towline.Error) -> None:
        self._endpoint, self._outcome = endpoint, outcome

    def wait(self) -> int:
        """Gives 0 once the data is in place, or raises RuntimeError."""
        try:
            if isinstance(self._outcome, towline.Error):
                raise self._outcome
            self._outcome.wait()
        except towline.Error as error:
            raise RuntimeError(f"RDMA completion failed: {error}") from error
        return 0


class MessageFuture:
    """Of a send or a receive."""

    __slots__ = ("_endpoint", "_op")

    def __init__(self, endpoint: object, op: Op[Any]) -> None:
        self._endpoint, self._op = endpoint, op

    def wait(self) -> int:
        """Gives 0, or 403 after a failure or a shutdown."""
        try:
            self._op.wait()
        except towline.Error:
            return FAILED
        return 0


class ImmRecvFuture(MessageFuture):
    """Of the next notification. As on RDMA, it outlasts the peer, until its own endpoint shuts
    down.
    """

    __slots__ = ("_down",)

    def __init__(self, endpoint: object, op: Op[Any], down: threading.Event) -> None:
        super().__init__(endpoint, op)
        self._down = down

    def wait(self) -> int:
        if status := super().wait():
            self._down.wait()
        return status

    def imm_data(self) -> int:
        """The notification's integer. It is 0 until the notification has come."""
        if not self._op.done() or self._op.exception():
            return 0
        return int.from_bytes(self._op.result().data, signed=True)
