"""UCX-Py's helpers."""

import asyncio
import hashlib

from towline.compat.ucp._libs.utils import get_address

__all__ = ["get_address", "get_event_loop", "hash64bits"]


def get_event_loop() -> asyncio.AbstractEventLoop:
    """The running loop, or else a new one."""
    return asyncio._get_running_loop() or asyncio.new_event_loop()


def hash64bits(*args: object) -> int:
    """A hash of the arguments' repr(), which is the same in every process."""
    return int.from_bytes(hashlib.sha1(repr(args).encode(), usedforsecurity=False).digest()[:8])
