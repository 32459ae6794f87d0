"""The debug options of this process. DEBUG_OSCAR sets them: "1", or their fields as JSON."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

logger = logging.getLogger("xoscar.debug")

_UNWATCHED = contextlib.nullcontext()


@dataclass
class DebugOptions:
    """`log_unhandled_errors` logs what methods raise, and `log_cycle_send` turns local refs off.

    A warning is logged for a call that waits, is processed or holds the lock past its timeout.
    """

    actor_call_timeout: float = 10
    process_message_timeout: float = 30
    actor_lock_timeout: float = 30
    log_unhandled_errors: bool = True
    log_cycle_send: bool = True


_options: DebugOptions | None = None


def get_debug_options() -> DebugOptions | None:
    """What set_debug_options() was last given."""
    return _options


def set_debug_options(options: DebugOptions | None) -> None:
    """Turns debugging on, or with None off."""
    global _options
    _options = options


def reload_debug_opts_from_env() -> None:
    """Sets the options from DEBUG_OSCAR, as importing xoscar does."""
    setting = os.environ.get("DEBUG_OSCAR", "").strip() or "0"
    fields = {} if setting in ("0", "1") else json.loads(setting)
    set_debug_options(None if setting == "0" else DebugOptions(**fields))


def _watch(option: str, method: object, uid: object) -> contextlib.AbstractContextManager[None]:
    """Warns each time that the block has lasted for another of that option's timeouts."""
    if _options is None or (seconds := getattr(_options, option) or 0) <= 0:
        return _UNWATCHED
    return _warning_every(seconds, option, method, uid)


@contextlib.contextmanager
def _warning_every(seconds: float, option: str, method: object, uid: object) -> Iterator[None]:
    async def warn() -> None:
        waited = 0.0
        while True:
            await asyncio.sleep(seconds)
            waited += seconds
            logger.warning("%.200s() of %r is past %s, at %g s", method, uid, option, waited)

    warning = asyncio.create_task(warn())
    try:
        yield
    finally:
        warning.cancel()


reload_debug_opts_from_env()
