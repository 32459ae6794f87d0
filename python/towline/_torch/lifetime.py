"""The one node, and so the one background thread, that the process's groups share."""

import atexit
import contextlib
import os

import towline
from towline._launch.meeting import setting
from towline._torch.queue import CollectiveQueue

EXIT_PATIENCE = 1.0  # Seconds for each group.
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


def enlist(queue: CollectiveQueue, node: towline.Node) -> None:
    _open[queue] = node


def close(queue: CollectiveQueue, *, abort: bool = False, timeout: float | None = None) -> None:
    if node := _open.pop(queue, None):
        with contextlib.suppress(towline.Error):  # A rank that has died keeps nobody from leaving.
            queue.group.close(abort=abort, timeout=timeout).wait()
        if not _open:
            node.close(abort=True).wait()
        # A thread that is inside torch when the interpreter exits aborts the process.
        queue.jobs.join(CALLBACK_TIMEOUT)
        queue.reporter.join(CALLBACK_TIMEOUT)


@atexit.register
def _close_all() -> None:
    for queue in list(_open):
        close(queue, timeout=EXIT_PATIENCE)
