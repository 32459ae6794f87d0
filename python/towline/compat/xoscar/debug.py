"""The debug options of this process."""

from dataclasses import dataclass


@dataclass
class DebugOptions:
    """`log_unhandled_errors` logs what methods raise, and `log_cycle_send` turns local refs off.

    The three timeouts have no effect.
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
