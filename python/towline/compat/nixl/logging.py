"""NIXL's loggers, which programs also use for their own output."""

import functools
import logging
import os
import sys

_LEVELS = {"TRACE": logging.DEBUG, **logging.getLevelNamesMapping()}


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    name = os.environ.get("NIXL_LOG_LEVEL", "").strip().upper()
    if name in _LEVELS:
        nixl_logger.setLevel(_LEVELS[name])
    elif name:
        nixl_logger.warning("NIXL_LOG_LEVEL is %r: use DEBUG, INFO, WARN, ERROR or FATAL", name)


@functools.cache
def setup_logging() -> None:
    handler = logging.StreamHandler(sys.stdout)
    layout = "%(asctime)s NIXL %(levelname)-7s %(filename)s:%(lineno)d %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
    root = logging.getLogger("nixl")
    root.addHandler(handler)
    root.setLevel(logging.INFO)
    root.propagate = False
    set_log_level_by_env(root)


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger(f"nixl.{name.lstrip('_')}")
