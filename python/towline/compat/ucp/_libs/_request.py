"""Turns the outcomes of towline's ops into UCX-Py's callbacks and exceptions."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import towline
from towline.compat.ucp._libs.exceptions import (
    UCXBaseException,
    UCXCanceled,
    UCXError,
    UCXMsgTruncated,
)

logger = logging.getLogger("ucx")

Function: TypeAlias = Callable[..., object]
Args: TypeAlias = Iterable[Any] | None
Kwargs: TypeAlias = Mapping[str, Any] | None


def call(
    function: Function, first: tuple[Any, ...], args: Args = None, kwargs: Kwargs = None
) -> None:
    """Calls one of the program's callbacks."""
    try:
        function(*first, *(args or ()), **(kwargs or {}))
    except Exception:
        logger.exception("the callback %r failed", function)


def length_mismatch(name: str, got: int, expected: int) -> UCXMsgTruncated:
    return UCXMsgTruncated(f"<{name}>: length mismatch: {got} (got) != {expected} (expected)")


def receive_error(name: str, error: Exception) -> UCXBaseException:
    if isinstance(error, towline.Truncated):
        return UCXError(f"<{name}>: Message truncated: it has {error.size} bytes, the buffer fewer")
    if isinstance(error, towline.Cancelled | towline.Closed | towline.PeerLost):
        return UCXCanceled(f"<{name}>: {error}")
    return UCXError(f"<{name}>: {error}")


class UCXRequest:
    """An operation whose callback is still to run, or has run."""

    __slots__ = ("_args", "_function", "_kwargs", "info")

    def __init__(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> None:
        self.info: dict[str, Any] = {"status": "pending", "name": name}
        self._function, self._args, self._kwargs = function, args, kwargs

    def __repr__(self) -> str:
        return f"<UCXRequest {self.info['name']} {self.info['status']}>"

    def _end(self, error: BaseException | None) -> None:
        self.info["status"] = "finished"
        call(self._function, (self, error), self._args, self._kwargs)
