"""The options of the extension's Group."""

import math
from numbers import Real

from towline._core import Group, Node

__all__ = ["Group"]

DEFAULT_TIMEOUT = 300.0


def group_options(
    store: object,
    rank: object,
    size: object,
    *,
    node: object = None,
    name: object = "default",
    timeout: object = DEFAULT_TIMEOUT,
) -> tuple[object, ...]:
    """The arguments of `tow_group_create`, with whether the node is the group's own."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if "\0" in name:
        raise ValueError("name must not hold a null character")
    if timeout is not None and not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, or None, not {timeout!r}")
    seconds = math.inf if timeout is None else float(timeout)
    if not seconds > 0:
        raise ValueError(f"timeout must be more than 0 seconds, or None, not {timeout!r}")
    if node is not None and not isinstance(node, Node):
        raise TypeError(f"node must be a towline.Node, not {type(node).__name__}")
    return store, rank, size, node or Node(), node is None, name, seconds


group_options.__qualname__ = "Group"  # The name in a TypeError about its arguments.
