"""Ports that no other process takes between a test's choice of one and its use."""

import contextlib
import os
import socket

held = contextlib.ExitStack()  # It is closed after each test.


@contextlib.contextmanager
def reserved_port():
    """The kernel gives it to nobody else, and refuses connections to it until a server listens."""
    with socket.socket(socket.AF_INET6) as reservation:
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("::", 0))
        port = reservation.getsockname()[1]
        if os.environ.get("REAL_LIBRARY"):  # Not all set SO_REUSEADDR, and they run by themselves.
            reservation.close()
        yield port


def free_port():
    """A port that is reserved until the test ends."""
    return held.enter_context(reserved_port())
