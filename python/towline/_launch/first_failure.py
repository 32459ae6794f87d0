"""Telling the rank that failed first from those that failed because they lost it.

A rank leaves its group before its process ends, so the others can fail and exit sooner than it
does. They therefore leave a note in the directory of `towline run`.
"""

import atexit
import contextlib
import functools
import os
import sys
from pathlib import Path

import towline

DIRECTORY = "TOWLINE_RUN_DIRECTORY"


def note_lost_peer() -> None:
    if directory := os.environ.get(DIRECTORY, "").strip():
        with contextlib.suppress(OSError):
            _note(directory, os.environ.get("RANK", "").strip()).touch()


@functools.cache
def note_lost_peer_at_exit() -> None:
    """Leaves the note if the program ends with an uncaught PeerLost."""

    @atexit.register
    def look() -> None:
        if isinstance(getattr(sys, "last_value", None), towline.PeerLost):
            note_lost_peer()


def has_lost_peer(directory: str, rank: int) -> bool:
    return _note(directory, rank).exists()


def _note(directory: str, rank: object) -> Path:
    return Path(directory, f"lost-peer-{rank}")
