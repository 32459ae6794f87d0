"""The one node, and so the one background thread, that the process's groups share."""

import os

import towline
from towline import _exit
from towline._launch.bootstrap import setting
from towline._torch.queue import CollectiveQueue

CALLBACK_TIMEOUT = 5.0  # Seconds.

_open: dict[CollectiveQueue, towline.Node] = {}
os.register_at_fork(after_in_child=_open.clear)


def node_for(size: int) -> towline.Node:
    if _open:
        return next(iter(_open.values()))
    if setting("TOWLINE_INTERFACES"):
        return towline.Node()
    one_host = setting("LOCAL_WORLD_SIZE") == setting("WORLD_SIZE") == str(size)
    return towline.Node(interfaces=setting("GLOO_SOCKET_IFNAME") or ("lo" if one_host else None))


def register_queue(queue: CollectiveQueue, node: towline.Node) -> None:
    if _open:  # The node reports the losses of all its groups.
        queue.reporter.sends = next(iter(_open)).reporter.sends
    _open[queue] = node


def close(queue: CollectiveQueue, *, abort: bool = False) -> None:
    """Raises if a send may be lost. A program that knows of a lost rank can leave undisturbed."""
    if not (node := _open.pop(queue, None)):
        return
    failure = None
    for end in [queue.group.close] if _open else [queue.group.close, node.close]:
        try:
            end(abort=abort).wait()
        except towline.Error as error:
            failure = failure or error
    _join(queue)
    sends = queue.reporter.sends
    if failure and sends.made and not (abort or sends.loss_reported):
        raise queue.reporter.translated(failure)


def _join(queue: CollectiveQueue) -> None:
    """A thread that is inside torch when the interpreter exits aborts the process."""
    queue.jobs.join(CALLBACK_TIMEOUT)
    queue.reporter.join(CALLBACK_TIMEOUT)


@_exit.register
def _leave_all() -> None:
    """Ends the pending work. The node closes later, like any other: it waits for as long as bytes
    move, and reports what it could not deliver."""
    for queue in list(_open):
        queue.group.close()
    for queue in list(_open):
        _join(queue)
