"""The logger "towline". A program that has not imported `logging` has nowhere to log to."""

import sys

_WARNING = 30
_silenced = False


def level() -> int:
    """The lowest level worth passing on. Warnings always are: a handler may be added later."""
    if "logging" not in sys.modules:
        return _WARNING
    import logging

    return min(logging.getLogger("towline").getEffectiveLevel(), _WARNING)


def emit(level: int, text: str, error: BaseException | None) -> None:
    global _silenced
    if "logging" not in sys.modules:
        return
    import logging

    logger = logging.getLogger("towline")
    if not _silenced:
        _silenced = True
        logger.addHandler(logging.NullHandler())
    logger.log(level, "%s", text, exc_info=error)
