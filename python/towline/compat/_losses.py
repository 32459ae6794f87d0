"""Losses that no call of the program's can raise, as at collection or exit."""

import sys


def print_loss(error: Exception) -> None:
    """Writes where towline's own exit does, since its logger is silent by default."""
    print(f"towline: {error}", file=sys.stderr)
