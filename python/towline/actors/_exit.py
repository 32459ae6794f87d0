"""Letting the tells that nobody has awaited leave before the process exits."""

import sys
import time

from towline import _exit
from towline.actors._connection import all_connections_and_nodes

_SILENCE_SECONDS = 5.0  # For a connection, and for each next tell to leave.
_POLL_SECONDS = 0.01


def _pending_tells() -> int:
    _, nodes = all_connections_and_nodes()
    return sum(op["kind"] == "tell" for node in nodes for op in node.stats()["pending"])


@_exit.register
def send_last_tells() -> None:
    """Closing the nodes, which follows, sees to the tells that have ended."""
    connections, _ = all_connections_and_nodes()
    queued = [tell for connection in connections for tell in connection.queued_tells()]
    deadline = time.monotonic() + _SILENCE_SECONDS
    while any(each.queued_tells() for each in connections) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    lost = sum(not tell.done() for each in connections for tell in each.queued_tells())
    lost += sum(tell.done() and not tell.cancelled() and bool(tell.exception()) for tell in queued)
    pending, deadline = _pending_tells(), time.monotonic() + _SILENCE_SECONDS
    while pending and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if (now := _pending_tells()) < pending:
            pending, deadline = now, time.monotonic() + _SILENCE_SECONDS
    if lost or pending:
        print(
            f"towline: {lost + pending} of this process's tells had not left when it exited, and "
            "may be lost. Await a tell to know that it has left",
            file=sys.stderr,
        )
