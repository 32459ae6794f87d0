"""The tags of one connection: a private one each way, into which the program's are mixed."""

import enum
import functools
from collections.abc import Hashable

from towline.compat.ucp.utils import hash64bits


@functools.lru_cache(maxsize=4096)
def digest(tag: Hashable) -> int:
    """64 bits to mix in, which are the same for equal tags, in any process."""
    return hash64bits(_canonical(tag))


def _canonical(tag: Hashable) -> object:
    """Something with a stable repr(). hash() differs between processes for all that holds text."""
    match tag:
        case str():
            return str.__str__(tag)
        case bytes():
            return bytes(tag)
        case tuple():
            return tuple(map(_canonical, tag))
        case frozenset():
            return sorted(map(digest, tag))
        case None | enum.Enum() if not isinstance(tag, int):
            return [repr(tag)]
    try:
        whole = int(tag)  # type: ignore[call-overload]
    except (TypeError, ValueError, OverflowError):
        whole = None
    return whole if whole == tag else [hash(tag)]
