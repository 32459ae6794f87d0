"""What the Starway tests share."""

import asyncio
import contextlib
import os

import numpy as np
import pytest
from ports import free_port
from starway import Client, Server

from harness import eventually

HOST = "127.0.0.1"
PATIENCE = 60  # Seconds, for what is sure to come.
EXACT = 2**64 - 1
SMALL, LARGE = 100, 4 << 20

both_styles = pytest.mark.parametrize("style", ["port", "address"])
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
both_directions = pytest.mark.parametrize("to", ["server", "client"])

_kept = []


def blank(size=SMALL):
    array = np.zeros(size, np.uint8)
    if os.environ.get("REAL_LIBRARY"):  # It would go on using a temporary that has been freed.
        _kept.append(array)
    return array


def listen(server, style="port"):
    """Gives the target for `connect`."""
    if style == "address":
        return server.listen_address()
    port = free_port()
    assert server.listen(HOST, port) is None
    return port


async def connect(target):
    client = Client()
    by_address = isinstance(target, bytes)
    assert (
        await (client.aconnect_address(target) if by_address else client.aconnect(HOST, target))
        is None
    )
    return client


async def close(*ends):
    for end in ends:
        with contextlib.suppress(RuntimeError):  # The test has closed it.
            await end.aclose()


async def stays_pending(future):
    """Nothing announces that nothing happened, so this gives it time to."""
    done, _ = await asyncio.wait([future], timeout=0.05)
    return not done


class Pair:
    """A server and its one client, in this process."""

    def __init__(self, style="port"):
        self._style = style

    async def __aenter__(self):
        self.server = Server()
        self.target = listen(self.server, self._style)
        self.client = await connect(self.target)
        self.ep = eventually(self.server.list_clients).pop()
        return self

    async def __aexit__(self, *_):
        await close(self.client, self.server)

    def towards(self, to):
        """The sender's `asend` and the receiver's `arecv`."""
        if to == "server":
            return self.client.asend, self.server.arecv
        return (lambda *args, **kw: self.server.asend(self.ep, *args, **kw)), self.client.arecv


def in_loop(function):
    """For `spawn`: runs an async function in the child."""

    def run(parent, *args):
        return asyncio.run(function(parent, *args))

    run.__name__ = function.__name__
    return run
