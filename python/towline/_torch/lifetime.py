"""The nodes that the process's groups share, and closing them."""

import os
import sys

import towline
from towline import _exit
from towline._launch.bootstrap import setting
from towline._torch.queue import CollectiveQueue
from towline._torch.work import wait_for

# All in seconds.
CALLBACK_TIMEOUT = 5.0
GRACE = 10.0
LONGEST_PAUSE = 365 * 86400.0

_GAVE_UP = "the group is closed, but a rank that did not answer may lack the last messages"

_open: dict[CollectiveQueue, towline.Node] = {}
_pauses: dict[towline.Node, float] = {}  # The longest pause of a rank that each node tolerates.
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_pauses.clear)


def node_for(size: int, timeout: float | None) -> tuple[towline.Node, float]:
    """Returns a node that tolerates a pause of `timeout`, and the longest pause that it tolerates.

    Each node has a background thread, so a group gets a new one only if no open node will do.
    """
    chosen_by_user = setting("TOWLINE_PEER_TIMEOUT")
    pause = LONGEST_PAUSE if chosen_by_user else min(timeout or LONGEST_PAUSE, LONGEST_PAUSE)
    for node, tolerated in _pauses.items():
        if tolerated >= pause:
            return node, tolerated
    interfaces = None
    if not setting("TOWLINE_INTERFACES"):
        one_host = setting("LOCAL_WORLD_SIZE") == setting("WORLD_SIZE") == str(size)
        interfaces = setting("GLOO_SOCKET_IFNAME") or ("lo" if one_host else None)
    # With the grace, a collective times out, as on Gloo, before its paused rank counts as lost.
    peer_timeout = None if chosen_by_user else pause + GRACE
    return towline.Node(interfaces=interfaces, peer_timeout=peer_timeout), pause


def register_queue(queue: CollectiveQueue, node: towline.Node, pause: float) -> None:
    if _open:  # A node reports the losses of all its groups, so they share one history.
        queue.reporter.history = next(iter(_open)).reporter.history
    _open[queue] = node
    _pauses[node] = pause


def close(queue: CollectiveQueue, *, abort: bool = False) -> None:
    """Raises if a send may be lost, unless the program already knows of a lost rank."""
    if not (node := _open.pop(queue, None)):
        return
    history = queue.reporter.history
    failure: towline.Error | None = None
    ends = [queue.group.close]
    if node not in _open.values():
        del _pauses[node]
        ends.append(node.close)
    stuck = False
    for end in ends:
        closing = end(abort=abort or stuck)
        if not (abort or stuck) and _is_stuck(queue, closing):
            stuck, closing, failure = True, end(abort=True), towline.Timeout(_GAVE_UP)
        try:
            closing.wait()
        except towline.Error as error:
            failure = failure or error
    _join(queue)
    if failure and history.sent and not (abort or history.loss_reported):
        raise queue.reporter.translated(failure)


def _is_stuck(queue: CollectiveQueue, closing: towline.Op[None]) -> bool:
    """A program that has already waited out its timeout does not wait that long again to leave."""
    if not queue.reporter.history.timed_out or closing.done():
        return False
    return not wait_for(closing.on_done, GRACE)


def _join(queue: CollectiveQueue) -> None:
    """Waits for the callback threads, since the process aborts if one of them is inside torch when
    the interpreter exits."""
    queue.jobs.join(CALLBACK_TIMEOUT)
    queue.reporter.join(CALLBACK_TIMEOUT)


@_exit.register
def _leave_all() -> None:
    """Ends the pending work. The nodes close later, like any other: they wait for as long as bytes
    move, and report what they could not deliver."""
    closings = {queue: queue.group.close() for queue in list(_open)}
    if any(_is_stuck(queue, closing) for queue, closing in closings.items()):
        for node in _pauses:
            node.close(abort=True)
        if any(queue.reporter.history.sent for queue in closings):
            print(f"towline: {_GAVE_UP}", file=sys.stderr)
    for queue in closings:
        _join(queue)
