"""Closing a layer's objects as the process ends, before towline closes its nodes."""

from collections.abc import Callable

from towline import _exit


def at_exit(handler: Callable[[], None]) -> Callable[[], None]:
    """Like atexit.register(), but the handler also runs in a forked child of `multiprocessing`.
    It must bear being called twice."""
    return _exit.register(handler)
