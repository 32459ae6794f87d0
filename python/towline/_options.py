"""From the forms in which programs give options and addresses, to the text that C takes."""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

from towline._core import parse_size


def node_options(
    *,
    token: object = None,
    interfaces: object = None,
    transports: object = None,
    peer_timeout: object = None,
    unexpected_limit: object = None,
    ucx: object = None,
    allow_anyone: object = None,
    encrypt: object = None,
    port: object = None,
    advertise: object = None,
) -> tuple[object, ...]:
    """The fields of `tow_node_options`, in order. None and 0 leave one to the library."""
    return (
        _token(token),
        _names("interfaces", interfaces),
        _names("transports", transports),
        _peer_timeout(peer_timeout),
        _limit(unexpected_limit),
        _ucx(ucx),
        wheel_ucx(),
        _switch("allow_anyone", allow_anyone),
        _switch("encrypt", encrypt),
        _port(port),
        None if advertise is None else endpoint(advertise),
    )


node_options.__qualname__ = "Node"  # The name in a TypeError about its arguments.


def endpoint(target: object) -> str:
    """Gives "host:port" as it is, and makes one of (host, port)."""
    match target:
        case str():
            return target
        case (str(host), Integral() | str() as port):
            host = host.strip()
            port = str(port).strip()
            return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"
    raise TypeError(f'an address is "host:port" or (host, port), not {target!r}')


def _token(token: object) -> bytes | None:
    if token is None:
        return None
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    encoded = os.fsencode(token)
    if b"\0" in encoded:
        raise ValueError("token must not hold a null byte: use its hex()")
    return encoded or None


def _switch(option: str, value: object) -> int:
    """Text is refused, since "false" would count as true."""
    if not isinstance(value, bool | None):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return {True: 1, False: -1, None: 0}[value]


def _port(value: object) -> str | None:
    if isinstance(value, range) and value.step == 1 and value:
        return f"{value[0]}-{value[-1]}"
    if isinstance(value, bool) or not isinstance(value, Integral | str | None):
        raise TypeError(f'port must be a number, or a range such as "7000-7015", not {value!r}')
    return None if value is None else str(value)


def _names(option: str, value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value or None
    names = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be a string or a list of strings, not {value!r}")
    if not names:
        raise ValueError(f"{option} is empty: name at least one, or leave it out for all")
    return ",".join(map(str, names))


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _peer_timeout(value: object) -> float:
    if _is_blank(value):
        return 0.0
    if not isinstance(value, Real):
        raise TypeError(f"peer_timeout must be a number of seconds, not {value!r}")
    seconds = float(value)
    if not seconds > 0:
        raise ValueError(f"peer_timeout must be more than 0 seconds, not {value!r}")
    return seconds


def _limit(value: object) -> int:
    if _is_blank(value):
        return 0
    if not isinstance(value, str | Real):
        raise TypeError(f'unexpected_limit must be a size, such as 65536 or "64MiB", not {value!r}')
    if str(value).strip().lower() in ("inf", "infinity"):
        return sys.maxsize
    try:
        size = parse_size(str(value))
    except ValueError as error:
        raise ValueError(f"unexpected_limit: {error}") from None
    if size == 0:
        raise ValueError("unexpected_limit must be more than 0: leave it out for the default")
    return size


def _ucx(settings: object) -> str | None:
    if settings is None or isinstance(settings, str):
        return settings or None
    if not isinstance(settings, Mapping):
        raise TypeError(f"ucx must be a dict of UCX's settings, not {settings!r}")
    return ";".join(_ucx_setting(name, value) for name, value in settings.items()) or None


def _ucx_setting(name: object, value: object) -> str:
    if isinstance(value, bool):
        value = "y" if value else "n"
    if not isinstance(name, str) or not isinstance(value, str | Real):
        raise TypeError(f"ucx maps names to strings or numbers, not {name!r} to {value!r}")
    if "=" in name or ";" in f"{name}{value}":
        raise ValueError(f"the UCX setting {name!r} must have no ';', and no '=' in its name")
    return f"{name}={value}"


@functools.cache
def wheel_ucx() -> bytes | None:
    """The library in the UCX wheel, which is not imported since that could load it."""
    spec = importlib.util.find_spec("libucx")
    if spec is None or spec.origin is None:
        return None
    return os.fsencode(os.path.join(os.path.dirname(spec.origin), "lib", "libucp.so.0"))
