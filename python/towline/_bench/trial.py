"""One side of one scenario at one size, and what all of them have in common."""

import contextlib
import ipaddress
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

import towline
from towline._bench.cuda import Memory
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
    transports: str | None = None
    """The responder's `--transports`."""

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
            allowed = self.transports or os.environ.get("TOWLINE_TRANSPORTS", "").strip() or "cuda"
            if "cuda" in allowed.lower():
                settings["transports"] += ",cuda"
        if ipaddress.ip_address(self.here.strip("[]")).is_loopback:
            settings["interfaces"] = "lo"
        return settings


class Trial(contextlib.ExitStack):
    """Each side prepares, then both `meet`, and then they run batches.

    A batch is `advance`, then `drive` or `answer`, then `check`. Leaving frees what it took.
    """

    def __init__(self, link: Link, size: int, driver: bool, on_gpu: bool = False) -> None:
        super().__init__()
        self.link, self.peer, self.size, self.driver = link, link.peer, size, driver
        self.count = batch_count(size)
        self.out: Bytes = np.empty((0, size), np.uint8)
        self.inbox = Inbox(self.out.copy())
        self._on_gpu = on_gpu
        self._gpu_copies: dict[int, Memory] = {}  # By the id of the array.

    def whole(self, array: Bytes) -> Any:
        """The buffer to move for `out` or the inbox's array: that array, or its copy on the GPU."""
        if not self._on_gpu:
            return array
        if id(array) not in self._gpu_copies:
            self._gpu_copies[id(array)] = Memory(array.nbytes)
            self._gpu_copies[id(array)].store(array)
        return self._gpu_copies[id(array)]

    def each(self, array: Bytes) -> list[Any]:
        """The same, message by message."""
        if not self._on_gpu:
            return list(array)
        gpu_copy, size = self.whole(array), array.shape[1]
        return [gpu_copy[start : start + size] for start in range(0, array.size, size)]

    def prepare(self) -> int:
        """Makes `out` and `inbox`, alone. Gives the port that the driver is to meet at, or 0."""
        raise NotImplementedError

    def meet(self, port: int) -> None:
        """Connects whatever else the scenario uses."""

    def moving_node(self) -> towline.Node:
        """For the driver, once they have met: the node that moves its bytes."""
        return self.link.node

    def serve_store(self) -> int:
        """For the responder. Gives the port."""
        store = towline.serve_store(f"{self.link.here}:0", token=self.link.token)
        self.store = self.enter_context(store)
        return int(str(store.url).rpartition(":")[2])

    def meet_at_store(self, port: int) -> towline.Node:
        """Opens the responder's store, and gives a node whose peers go the link's way."""
        if self.driver:
            store = towline.open_store(f"tcp://{self.link.there}:{port}", token=self.link.token)
            self.store = self.enter_context(store)
        settings = self.link.settings()
        node = towline.Node(
            token=self.link.token,
            transports=settings.get("transports"),
            interfaces=settings.get("interfaces"),
        )
        return self.enter_context(node)

    def advance(self) -> None:
        self.out += 1
        if id(self.out) in self._gpu_copies:
            self.whole(self.out).store(self.out)
        self.inbox.advance()

    def drive(self) -> list[float]:
        """Gives samples: the seconds of one step, over the messages that it moved."""
        raise NotImplementedError

    def answer(self) -> None:
        """Takes the responder's part in the loop, if it has one."""

    def check(self) -> None:
        if id(array := self.inbox.array) in self._gpu_copies:
            array[:] = self.whole(array).fetch().reshape(array.shape)
        self.inbox.check()
