"""The helpers of xoscar's that programs import."""

import errno
import importlib
import importlib.util
import secrets
import socket
from collections.abc import Callable
from typing import Any

_PORTS = range(10000, 65536)
_given_out: set[int] = set()


def get_next_port(typ: int | None = None, occupy: bool = True) -> int:
    """A port from 10000 up that is free now, for sockets of that type (by default TCP).

    With `occupy`, this process is not given it again.
    """
    start = secrets.randbelow(len(_PORTS))
    for offset in range(len(_PORTS)):
        port = _PORTS[(start + offset) % len(_PORTS)]
        if port not in _given_out and _is_free(port, typ or socket.SOCK_STREAM):
            if occupy:
                _given_out.add(port)
            return port
    raise SystemError("every port from 10000 to 65535 is in use")


def _is_free(port: int, kind: int) -> bool:
    for family in socket.AF_INET, socket.AF_INET6:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            if error.errno != errno.EAFNOSUPPORT:
                raise
    return True


class _LazyModule:
    def __init__(self, name: str, package: str | None) -> None:
        self.__names = name, package
        self.__handlers: list[Callable[[], object]] = []

    def add_load_handler(self, handler: Callable[[], object]) -> Callable[[], object]:
        self.__handlers.append(handler)
        return handler

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_pytest", "_LazyModule")) or name in ("__bases__", "__test__"):
            raise AttributeError(name)  # Test runners and copy() look for these.
        module = importlib.import_module(*self.__names)
        while self.__handlers:
            self.__handlers.pop(0)()
        return getattr(module, name)


class _MissingModule:
    def __init__(self, name: str) -> None:
        self.__dict__["_problem"] = f"{name} is required but not installed"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.__dict__.get("_problem", name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise AttributeError(self._problem)


def lazy_import(
    name: str,
    package: str | None = None,
    globals: object = None,
    locals: object = None,
    rename: str | None = None,
    placeholder: bool = False,
) -> Any:
    """Stands for a module, and imports it when an attribute is first used.

    If the module is not installed, this gives None, or with `placeholder` an object whose use
    raises AttributeError. The caller's variable is not rebound, so `globals`, `locals` and `rename`
    have no effect.
    """
    top = name.partition(".")[0]
    if importlib.util.find_spec(top):
        return _LazyModule(name, package)
    return _MissingModule(top) if placeholder else None


def to_binary(text: str | bytes | None, encoding: str = "utf-8") -> bytes | None:
    """Encodes a string. Bytes and None pass through."""
    return text.encode(encoding) if isinstance(text, str) else text


def to_str(text: str | bytes | None, encoding: str = "utf-8") -> str | None:
    """Decodes bytes. A string and None pass through."""
    return text.decode(encoding) if isinstance(text, bytes) else text
