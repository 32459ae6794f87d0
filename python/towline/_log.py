"""The logger "towline". Without a handler, only errors are shown, on standard error."""

import sys

from towline import _core

_WARNING, _ERROR = 30, 40


def level() -> int:
    """The lowest level worth passing on. Warnings always are: a handler may be added later."""
    if "logging" not in sys.modules:
        return _WARNING
    import logging

    return min(logging.getLogger("towline").getEffectiveLevel(), _WARNING)


def emit(level: int, text: str, error: BaseException | None = None) -> None:
    """Logs a record of the Python package's own."""
    if _core._log_echo(level):
        line = f"{text}: {error!r}" if error else text
        _core._log_echo(level, line.replace("\0", "?").encode(errors="replace").decode())
    forward(level, text, error)


def forward(level: int, text: str, error: BaseException | None = None) -> None:
    """Passes on a record that is on standard error already if TOWLINE_LOG asks for it."""
    if level < _ERROR and "logging" not in sys.modules:
        return
    import logging

    logger = logging.getLogger("towline")
    if logger.hasHandlers():
        logger.log(level, "%s", text, exc_info=error)
    elif level >= _ERROR and (error or not _core._log_echo(level)):
        # The handler of last resort does not say whose record it is.
        logger.log(level, "towline: %s", text, exc_info=error)
