"""One side of one scenario at one size, and what all of them have in common."""

import contextlib
import ipaddress
from dataclasses import dataclass

import numpy as np

import towline
from towline._bench.payload import Bytes, Inbox

KIB = 1 << 10
MIB = 1 << 20

DATA = 1
ACK = 2

# A batch is as many messages as fit both limits, or one.
BATCH_MESSAGES = 1024
BATCH_BYTES = 8 * MIB


def batch_count(size: int) -> int:
    return max(1, min(BATCH_MESSAGES, BATCH_BYTES // size))


def host_of(address: str | None) -> str:
    return address.rpartition(":")[0] if address else "127.0.0.1"


@dataclass(frozen=True)
class Link:
    """The connection between the driver and the responder. Without `token`, the default holds."""

    node: towline.Node
    peer: towline.Peer
    token: str | None = None

    @property
    def here(self) -> str:
        return host_of(self.peer.local_address)

    @property
    def there(self) -> str:
        return host_of(self.peer.remote_address)

    def settings(self) -> dict[str, str]:
        """Options of Node, with which a further connection goes the same way as this one."""
        settings = {}
        if (names := {name for name, _ in self.peer.transports}) in ({"shm"}, {"tcp"}):
            settings["transports"] = names.pop()
        if ipaddress.ip_address(self.here.strip("[]")).is_loopback:
            settings["interfaces"] = "lo"
        return settings


class Trial(contextlib.ExitStack):
    """Each side prepares, then both `meet`, and then they run batches.

    A batch is `advance`, then `drive` or `answer`, then `check`. Leaving frees what it took.
    """

    def __init__(self, link: Link, size: int, driver: bool) -> None:
        super().__init__()
        self.link, self.peer, self.size, self.driver = link, link.peer, size, driver
        self.count = batch_count(size)
        self.out: Bytes = np.empty((0, size), np.uint8)
        self.inbox = Inbox(self.out.copy())

    def prepare(self) -> int:
        """Makes `out` and `inbox`, alone. Gives the port that the driver is to meet at, or 0."""
        raise NotImplementedError

    def meet(self, port: int) -> None:
        """Connects whatever else the scenario uses."""

    def advance(self) -> None:
        self.out += 1
        self.inbox.advance()

    def drive(self) -> list[float]:
        """Gives samples: the seconds of one step, over the messages that it moved."""
        raise NotImplementedError

    def answer(self) -> None:
        """Takes the responder's part in the loop, if it has one."""

    def check(self) -> None:
        self.inbox.check()
