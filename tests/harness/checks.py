"""Payloads, and checks on time and on the process."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np


def pattern(size, seed=0):
    """`size` writable bytes, none of whose 8-byte words repeats, in this seed or in a nearby one."""
    words = np.arange((size + 7) // 8, dtype=np.uint64)
    words += np.uint64((seed * 0x1000_0001_0001 + 1) % 2**64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)[:size]


def same(a, b):
    """Whether two buffers hold the same bytes."""
    return np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8))


def eventually(condition, seconds=10):
    """Polls for a state that no op announces, and returns the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.001)
    return value


@contextlib.contextmanager
def within(seconds, *, at_least=0):
    start = time.monotonic()
    yield
    took = time.monotonic() - start
    assert at_least <= took <= seconds, f"took {took:.3f} s, not {at_least} to {seconds} s"


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def resident():
    """This process's resident memory, in bytes."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
