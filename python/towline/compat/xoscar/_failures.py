"""How errors reach a caller.

An error that a program raises travels inside a Failure. That keeps it apart from towline's own
errors, which are about the connection or the pool and are translated into xoscar's.
"""

import builtins
import functools
import os
import pickle
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

import towline

from .errors import SendMessageFailed, ServerClosed


class Failure(Exception):
    """Its one argument is the error, marked with where it was raised."""

    def __str__(self) -> str:
        return "the call failed"


def failure(error: BaseException, address: str) -> Failure:
    if not isinstance(error, _Marked):
        error = _mark(error, address, os.getpid(), str(error))
    return Failure(error)


def translate(error: Exception) -> BaseException:
    """What xoscar raises in place of the error of a towline call."""
    # A PeerLost with a remote traceback comes from the pool, which knows that the process is dead.
    known_dead = isinstance(error, towline.PeerLost) and isinstance(
        error.__cause__, towline.RemoteError
    )
    result: BaseException
    if isinstance(error, Failure):
        result = error.args[0]
    elif isinstance(error, towline.ConnectError | towline.NotFound) or known_dead:
        result = ConnectionRefusedError(str(error))
    elif isinstance(error, towline.PeerLost | towline.Closed | towline.Cancelled):
        result = ServerClosed(str(error))
    elif isinstance(error, towline.AuthError):
        result = ServerClosed(f"{error}. XOSCAR_AUTH_KEY, where it is set, is the token")
    elif isinstance(error, towline.RemoteError):
        result = SendMessageFailed(str(error))
    else:
        return error
    if result is not error.__cause__:
        result.__cause__ = error.__cause__
    return result


class _Marked:
    _origin: tuple[BaseException, str, int, str]

    def __str__(self) -> str:
        return "[address={}, pid={}] {}".format(*self._origin[1:])

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        error, *place = self._origin
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:  # This happens if `__init__` does not take the error's `args`.
            return _rebuild_marked, (type(error), *_parts(error), *place)
        return _mark, self._origin


@functools.lru_cache(256)
def _marked_class(kind: type) -> Any:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (_Marked, kind), names)


def _builtin_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if getattr(builtins, base.__name__, None) is base)


def _parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    _, args, *state = _builtin_base(type(error)).__reduce__(error)
    return args, state[0] if state else {}


def _assemble(kind: type, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    """Makes an exception without running the program's `__init__`."""
    base = _builtin_base(kind)
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    BaseException.__setstate__(error, state)
    return error


def _mark(error: BaseException, address: str, pid: int, text: str) -> BaseException:
    """A copy of `error`, of a subclass whose text tells where it was raised."""
    kind: type = type(error)
    try:
        marked: BaseException = _assemble(_marked_class(kind), *_parts(error))
    except (TypeError, AttributeError):  # An extension's class may allow no subclass.
        return error
    vars(marked).update({"address": address, "pid": pid, **vars(marked)})
    vars(marked)["_origin"] = error, address, pid, text
    return marked


def _rebuild_marked(
    kind: type, args: tuple[Any, ...], state: dict[str, Any], *place: Any
) -> BaseException:
    return _mark(_assemble(kind, args, state), *place)
