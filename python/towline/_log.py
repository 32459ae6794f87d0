"""The logger "towline". Without a handler, only errors are shown, on standard error."""

import sys

_WARNING, _ERROR = 30, 40


def level() -> int:
    """The lowest level worth passing on. Warnings always are: a handler may be added later."""
    if "logging" not in sys.modules:
        return _WARNING
    import logging

    return min(logging.getLogger("towline").getEffectiveLevel(), _WARNING)


def emit(level: int, text: str, error: BaseException | None = None) -> None:
    if level < _ERROR and "logging" not in sys.modules:
        return
    import logging

    logger = logging.getLogger("towline")
    if logger.hasHandlers():
        logger.log(level, "%s", text, exc_info=error)
    elif level >= _ERROR:  # The handler of last resort does not say whose record it is.
        logger.log(level, "towline: %s", text, exc_info=error)
