"""UCX's settings, read without starting UCX."""

import math
import os
import re
from collections.abc import Mapping

from towline.compat._settings import read_list
from towline.compat.ucp._libs.exceptions import UCXConfigError

_SIZE = r"auto|inf|\d+ ?([kmgt]b?|b)?", "a size, such as 8K"
_SIZES = rf"(\w+:)?({_SIZE[0]})(,(\w+:)?({_SIZE[0]}))*", _SIZE[1]
_COUNT = r"auto|inf|\d+", "a number"
_NAMES = r".+", "a list of names"
_SCHEMES = "auto|get_zcopy|put_zcopy|get_ppln|put_ppln|am|rkey_ptr"

# The settings that programs commonly set or read, with UCX's default and the form of a value.
_KNOWN = {
    "TLS": ("all", _NAMES),
    "NET_DEVICES": ("all", _NAMES),
    "SEG_SIZE": ("8K", _SIZE),
    "BCOPY_THRESH": ("auto", _SIZE),
    "ZCOPY_THRESH": ("auto", _SIZE),
    "RNDV_THRESH": ("auto", _SIZES),
    "RNDV_SCHEME": ("auto", (_SCHEMES, f"one of {_SCHEMES}")),
    "MAX_EAGER_RAILS": ("1", _COUNT),
    "MAX_RNDV_RAILS": ("2", _COUNT),
}

# UCX's transports that need no special hardware, with the aliases that include each.
_HOST_TRANSPORTS = {
    "self": (),
    "tcp": (),
    "posix": ("sm", "shm", "mm"),
    "sysv": ("sm", "shm", "mm"),
    "cma": ("sm", "shm"),
}


def host_transports(tls: str) -> set[str]:
    """Returns the transports without special hardware that a value of UCX_TLS chooses."""
    names, left_out = read_list(tls.lower())
    bare = {name.lstrip("\\").partition(":")[0] for name in names}
    named = {name for name, aliases in _HOST_TRANSPORTS.items() if bare & {name, *aliases}}
    return _HOST_TRANSPORTS.keys() - named if left_out else named


def rendezvous_threshold(text: str) -> float:
    """Returns the largest size in a valid RNDV_THRESH, which may give several. "auto" is 0."""
    if re.search(r"\binf\b(?!:)", text := text.lower()):
        return math.inf
    sizes = re.findall(r"(?:^|[:,])(\d+) ?([kmgt]?)", text)
    return max((int(n) << 10 * " kmgt".index(unit or " ") for n, unit in sizes), default=0)


def read(options: Mapping[str, object]) -> dict[str, str]:
    """The defaults, then the environment, then `options`."""
    config = {name: default for name, (default, _) in _KNOWN.items()}
    variables = {name[4:]: text.strip() for name, text in os.environ.items() if name[:4] == "UCX_"}
    config |= {name: text for name, text in variables.items() if text}
    config |= {name: str(value).strip() for name, value in options.items()}
    for name, (_, (pattern, form)) in _KNOWN.items():
        if not re.fullmatch(pattern, config[name], re.IGNORECASE):
            raise UCXConfigError(f"the UCX setting {name} must be {form}, not {config[name]!r}")
    return config


def get_current_options() -> dict[str, str]:
    return read({})
