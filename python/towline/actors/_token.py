"""Choosing the token with which to reach a pool."""

import os

from towline._core import _user_token

known: dict[str, bytes] = {}  # By the address of a pool that this process has started or reached.
inherited: bytes | None = None  # In a pool's process: that pool's.
hosted: list[bytes] = []  # The token of each pool that this process owns or belongs to.


def choose(given: str | bytes | None = None) -> bytes:
    if not isinstance(given, str | bytes | None):
        raise TypeError(f"token must be a string, not {type(given).__name__}")
    from_environment = os.environb.get(b"TOWLINE_TOKEN", b"").strip()
    return os.fsencode(given or "").strip() or inherited or from_environment or _user_token()


def of_pool(address: str) -> bytes:
    """A pool that an actor has started has the token of that actor's, unless it was given one."""
    return known.get(address) or inherited or (hosted[-1] if hosted else choose())
