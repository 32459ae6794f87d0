"""DLSlime's loggers, which are "slime" and its children."""

import logging

_ROOT = "slime"

logging.getLogger(_ROOT).addHandler(logging.NullHandler())


def get_logger(name: str | None = None) -> logging.Logger:
    """Gives "slime.rpc" for both "rpc" and "slime.rpc"."""
    name = name or _ROOT
    return logging.getLogger(name if name.partition(".")[0] == _ROOT else f"{_ROOT}.{name}")


def set_log_level(
    level: int | str, *, logger_name: str = _ROOT, configure_handler: bool = True
) -> logging.Logger:
    """With `configure_handler`, a logger that has no handler also gets one for standard error."""
    logger = get_logger(logger_name)
    logger.setLevel(level)
    if configure_handler and all(isinstance(h, logging.NullHandler) for h in logger.handlers):
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(name)s] %(message)s"))
    return logger
