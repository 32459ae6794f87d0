"""The one node, and so the one background thread, that the process's groups share."""

import atexit
import contextlib
import os

import towline
from towline._launch.meeting import setting
from towline._torch.work import drain_callbacks

EXIT_PATIENCE = 1.0  # Seconds for each group.

_open: dict[towline.Group, towline.Node] = {}
os.register_at_fork(after_in_child=_open.clear)


def node_for(size: int) -> towline.Node:
    if _open:
        return next(iter(_open.values()))
    if setting("TOWLINE_INTERFACES"):
        return towline.Node()
    one_host = setting("LOCAL_WORLD_SIZE") == setting("WORLD_SIZE") == str(size)
    return towline.Node(interfaces=setting("GLOO_SOCKET_IFNAME") or ("lo" if one_host else None))


def enlist(group: towline.Group, node: towline.Node) -> None:
    _open[group] = node


def close(group: towline.Group, *, abort: bool = False, timeout: float | None = None) -> None:
    if node := _open.pop(group, None):
        with contextlib.suppress(towline.Error):  # A rank that has died keeps nobody from leaving.
            group.close(abort=abort, timeout=timeout).wait()
        if not _open:
            node.close(abort=True).wait()
        drain_callbacks()


@atexit.register
def _close_all() -> None:
    for group in list(_open):
        close(group, timeout=EXIT_PATIENCE)
