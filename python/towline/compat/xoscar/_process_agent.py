"""The towline actor that sets a pool's process up, and exports its buffers and files."""

import configparser
import importlib
import logging
import signal
import sys
from collections.abc import Iterator
from typing import Any

from towline import actors

from . import _copies
from ._failures import failure
from .core import BufferRef, FileObjectRef


class ProcessAgent(actors.Actor):
    """Each process makes this actor before any other, also after a restart."""

    def __init__(self, address: str, settings: dict[str, Any], own_process: bool) -> None:
        self._address = address
        if own_process:
            if "" not in sys.path:
                sys.path.append("")  # xoscar starts with `python -m`, so it finds modules here.
            _set_up_logging(settings["logging_conf"] or {})
            if settings["suspend_sigint"]:
                signal.signal(signal.SIGINT, lambda *_: None)
        for module in settings["modules"] or ():
            importlib.import_module(module)

    @actors.concurrent
    def export(self, refs: list[Any], layouts: list[Any]) -> Iterator[list[Any]]:
        """Yields one list, with towline's ref for each target, or None if it needs assign().

        This is a stream so that the refs are closed even if the caller dies.
        """
        exports: list[Any] = []
        try:
            for ref, layout in zip(refs, layouts, strict=True):
                if isinstance(ref, FileObjectRef):
                    exports.append(actors.file_ref(ref._target()))
                elif _copies.takes_bytes(ref._target(), layout):
                    exports.append(actors.buffer_ref(ref._target()))
                else:
                    exports.append(None)
            yield exports
        except Exception as error:
            raise failure(error, self._address) from error
        finally:
            for exported in filter(None, exports):
                exported.close()

    @actors.concurrent
    def assign(self, ref: BufferRef, start: int, block: Any) -> None:
        try:
            ref._target()[start : start + len(block)] = block
        except Exception as error:
            raise failure(error, self._address) from error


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
