"""Closing every node as the interpreter exits."""

import sys

from towline import _core


def shut_down() -> None:
    """Only daemon threads are left by now. One whose op this ends has no traceback to show."""
    if "threading" in sys.modules:
        import threading

        report = threading.excepthook
        threading.excepthook = lambda died: _is_ours(died.exc_value) or report(died)
    _core._shut_down()


def _is_ours(error: object) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_is_ours(member) for member in error.exceptions)
    return isinstance(error, _core.Closed | _core.PeerLost)
