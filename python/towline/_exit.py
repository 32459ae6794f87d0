"""Closing every node and store as the interpreter exits, or a child of `multiprocessing` ends."""

from __future__ import annotations

import atexit
import os
import sys

from towline import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from multiprocessing.util import Finalize

_handlers: list[Callable[[], None]] = []
_finalizer: Finalize[None] | None = None


def register(handler: Callable[[], None]) -> Callable[[], None]:
    """Like atexit.register(), but the handler also runs in a forked child of `multiprocessing`,
    which ends without the exit handlers of its parent. It must bear being called twice."""
    _handlers.append(handler)
    return atexit.register(handler)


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


def _run_handlers() -> None:
    """Runs them once this is the last thread that keeps the process alive."""
    import threading

    def others() -> list[threading.Thread]:
        ours = threading.current_thread()
        return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t is not ours]

    if others() and threading.current_thread() is threading.main_thread():
        threading.Thread(target=_run_handlers, name="towline-exit", daemon=False).start()
        return
    while threads := others():
        threads[0].join()
    for handler in reversed(_handlers):
        handler()


def _run_when_child_ends(_: object) -> None:
    """A child calls this once for each of its forebears. Two finalizers would each start a thread,
    and those would wait for each other."""
    global _finalizer
    from multiprocessing.util import Finalize

    if _finalizer:
        _finalizer.cancel()
    _finalizer = Finalize(None, _run_handlers, exitpriority=-sys.maxsize)


def _watch_multiprocessing() -> None:
    """A child forgets its finalizers as it starts, and then runs the after-fork functions."""
    if "multiprocessing.util" in sys.modules:
        from multiprocessing.util import register_after_fork

        register_after_fork(_core, _run_when_child_ends)


def _is_forked_child() -> bool:
    if "multiprocessing.util" not in sys.modules:
        return False
    from multiprocessing import get_start_method, parent_process

    return parent_process() is not None and get_start_method(allow_none=True) != "spawn"


os.register_at_fork(after_in_child=_watch_multiprocessing)
_watch_multiprocessing()
if _is_forked_child():
    _run_when_child_ends(None)
