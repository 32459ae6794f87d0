"""Payloads, and checks on ops and on time."""

import contextlib
import os
import threading
import time

import numpy as np

import towline

SLOWNESS = "TESTS_SLOWNESS"  # A variable that stretches time bounds, for an emulated machine.


def stretched(seconds):
    return seconds * int(os.environ.get(SLOWNESS, 1))


def short_timeout():
    """Seconds that a test can wait out, and that outlast a living process's pauses under load.

    Like every timeout, it is to be stretched on an emulated machine.
    """
    return 1 if SLOWNESS in os.environ else 5


def shrunk(amount):
    """Scales an amount of work down on an emulated machine."""
    return max(amount // 8, 1) if SLOWNESS in os.environ else amount


def pattern(size, seed=0):
    """`size` writable bytes, in which no 8-byte word repeats."""
    words = np.arange((size + 7) // 8, dtype=np.uint64)
    words += np.uint64((seed * 0x1000_0001_0001 + 1) % 2**64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)[:size]


def same(a, b):
    """Whether two buffers hold the same bytes."""
    a, b = np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)
    words = a.size // 8 * 8  # Compared eight bytes at a time, which is several times faster.
    return (
        a.size == b.size
        and np.array_equal(a[:words].view(np.uint64), b[:words].view(np.uint64))
        and np.array_equal(a[words:], b[words:])
    )


def eventually(condition, seconds=10):
    """Polls for a state that no op announces, and returns the first true value."""
    seconds = stretched(seconds)
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.001)
    return value


@contextlib.contextmanager
def within(seconds, *, at_least=0):
    start, seconds = time.monotonic(), stretched(seconds)
    yield
    took = time.monotonic() - start
    assert at_least <= took <= seconds, f"took {took:.3f} s, not {at_least} to {seconds} s"


def outcome(op):
    """Waits for `op`, and gives the class of its error, or None."""
    try:
        op.wait()
    except towline.Error as error:
        return type(error)
    return None


def wait_and_announce(op, announce):
    """op.wait(). Another thread calls `announce()` once this one is inside it."""
    waiting = False
    threading.Thread(target=lambda: (eventually(lambda: waiting), announce())).start()
    waiting = True  # This thread next gives up the GIL inside the wait.
    return op.wait()
