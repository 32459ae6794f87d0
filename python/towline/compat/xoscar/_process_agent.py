"""The towline actor that sets a pool's process up, and lends out its buffers and files."""

import configparser
import importlib
import logging
import signal
from collections.abc import Iterator
from typing import Any

from towline import actors

from ._failures import failure
from .core import BufferRef, FileObjectRef


class ProcessAgent(actors.Actor):
    """It is the first actor of its process, and so also the first to be made after a restart."""

    def __init__(self, address: str, settings: dict[str, Any], own_process: bool) -> None:
        self._address = address
        if own_process:
            _set_up_logging(settings["logging_conf"] or {})
            if settings["suspend_sigint"]:
                signal.signal(signal.SIGINT, lambda *_: None)
        for module in settings["modules"] or ():
            importlib.import_module(module)

    @actors.concurrent
    def export(self, refs: list[BufferRef | FileObjectRef]) -> Iterator[list[Any]]:
        """Yields towline's refs once. As a stream, it takes them back even if the borrower dies."""
        exports: list[Any] = []
        try:
            for ref in refs:
                export = actors.buffer_ref if isinstance(ref, BufferRef) else actors.file_ref
                exports.append(export(ref._target()))
            yield exports
        except Exception as error:
            raise failure(error, self._address) from error
        finally:
            for exported in exports:
                exported.close()


def _set_up_logging(conf: Any) -> None:
    if isinstance(conf, configparser.RawConfigParser):
        importlib.import_module("logging.config").fileConfig(conf)
    elif conf.get("dict"):
        importlib.import_module("logging.config").dictConfig(conf["dict"])
    elif conf.get("file"):
        importlib.import_module("logging.config").fileConfig(conf["file"])
    elif conf.get("level"):
        for name in "__main__", "xoscar":
            logging.getLogger(name).setLevel(conf["level"])
        if conf.get("format"):
            logging.basicConfig(format=conf["format"])
