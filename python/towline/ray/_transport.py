"""Ray's TensorTransportManager, on regions.

A source exposes each object as a region, named for the object, until Ray drops it. A receiver
connects to the address in the object's metadata, and reads. Ray calls from several threads.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)
from torch import Tensor

import towline
from towline.ray import _pages
from towline.ray._layout import Integers, Layout, describe

T = TypeVar("T")

MOST_EARLY_ABORTS = 4096  # Those that are remembered for a transfer that has not begun.


@dataclass
class Metadata(TensorTransportMetadata):
    """An object without tensors has no layout, and no region."""

    address: bytes = field(default=b"", repr=False)  # It holds a secret.
    layout: Layout | None = field(default=None, repr=False)


@dataclass
class Transfer(CommunicatorMetadata):
    """Ray makes one for each transfer, so an abort cannot hit a later one of the same object."""

    key: bytes


@dataclass
class Fetch(FetchRequest):
    """`tensors` are the program's own to fill, if it gave some. Nothing moves before the wait."""

    metadata: Metadata
    key: bytes
    deadline: float | None = None
    op: towline.Op[Any] | None = None  # The one that is being waited for.
    aborted: bool = False


class Transport(TensorTransportManager):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._node: towline.Node | None = None
        self._exposed: dict[str, tuple[towline.Region, Metadata]] = {}
        self._sources: dict[bytes, towline.Peer] = {}
        self._running: dict[bytes, Fetch] = {}
        self._early_aborts: deque[bytes] = deque(maxlen=MOST_EARLY_ABORTS)

    @property
    def node(self) -> towline.Node:
        """It is made when first needed, so a process that only hands refs on has none."""
        with self._lock:
            if self._node is None:
                self._node = towline.Node()
                self._node.accept().on_done(self._accept_next)
            return self._node

    def _accept_next(self, accepted: towline.Op[towline.Peer]) -> None:
        """Readers need no accept, but only so many may wait for one."""
        if accepted.exception() is None:
            self.node.accept().on_done(self._accept_next)

    def tensor_transport_backend(self) -> str:
        return "TOWLINE"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        """Ray imports this class in the actor before the first call, and reports if that fails."""
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> Transfer:
        return Transfer(os.urandom(16))

    # The source

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Tensor]) -> Metadata:
        if known := self._exposed.get(obj_id):  # Ray has retried the task, and kept its tensors.
            return known[1]
        if not rdt_object:
            return Metadata([])
        layout, pieces = describe(rdt_object)
        neighbours = any(peer.transports[0][0] == "shm" for peer in self.node.peers)
        _pages.prepare_offered(pieces, read_on_this_host=neighbours)
        device = rdt_object[0].device.type
        metadata = Metadata(layout.shapes_and_dtypes(), device, self.node.address, layout)
        self._exposed[obj_id] = self.node.expose(obj_id, pieces), metadata
        return metadata

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object) -> None:
        """It waits, since Ray then tells the program that it may change the tensors."""
        if known := self._exposed.pop(obj_id, None):
            known[0].close().wait()

    def send_multiple_tensors(self, *args: object) -> None:
        raise NotImplementedError("the transport is one-sided, so its source sends nothing")

    # The receiver

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: Transfer,
        target_buffers: list[Tensor] | None = None,
    ) -> list[Tensor]:
        arguments = obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        return self.wait_fetch_complete(self.fetch_multiple_tensors(*arguments))

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: Transfer,
        target_buffers: list[Tensor] | None = None,
    ) -> Fetch:
        """Ray may never wait for a fetch, and a read must not then go on filling the targets."""
        return Fetch(obj_id, target_buffers, tensor_transport_metadata, communicator_metadata.key)

    def wait_fetch_complete(self, fetch_request: Fetch, timeout: float = -1) -> list[Tensor]:
        """Once it has returned or raised, nothing touches the targets."""
        fetch = fetch_request
        fetch.deadline = None if timeout < 0 else time.monotonic() + timeout
        with self._lock:
            fetch.aborted = fetch.key in self._early_aborts
            self._running[fetch.key] = fetch
        try:
            return self._receive(fetch)
        except towline.Error as error:
            cause = "Ray has aborted the transfer" if fetch.aborted else error
            raise RayDirectTransportError(
                f"towline could not read the object {fetch.obj_id} from the process that made it, "
                f"which must keep running until the object has been read: {cause}"
            ) from error
        finally:
            with self._lock:
                del self._running[fetch.key]

    def abort_transport(self, obj_id: str, communicator_metadata: Transfer) -> None:
        with self._lock:
            if (fetch := self._running.get(communicator_metadata.key)) is None:
                self._early_aborts.append(communicator_metadata.key)
                return
            fetch.aborted = True
            if fetch.op:
                fetch.op.cancel()

    def _receive(self, fetch: Fetch) -> list[Tensor]:
        layout, targets = fetch.metadata.layout, fetch.tensors
        if layout is None:
            return []
        # Heartbeats alone would report a frozen source up to one beat after peer_timeout.
        lookup = self._source(fetch).region(fetch.obj_id, timeout=self.node.peer_timeout)
        region = self._wait(fetch, lookup)
        if targets and (blocks := layout.blocks_for_contiguous()) is not None:
            with _reading(region, targets, blocks) as reading:
                self._wait(fetch, reading)
            return list(targets)
        storages = layout.allocate()
        with _reading(region, storages, layout.blocks) as reading:
            tensors = layout.tensors_in(storages)  # Meanwhile the bytes move.
            self._wait(fetch, reading)
        if not targets:
            return tensors
        with torch.inference_mode():  # In which any tensor may be written.
            for target, tensor in zip(targets, tensors, strict=True):
                target.copy_(tensor.detach())
        return list(targets)

    def _source(self, fetch: Fetch) -> towline.Peer:
        address = fetch.metadata.address
        if (peer := self._sources.get(address)) and peer.alive:
            return peer
        peer = self._wait(fetch, self.node.connect(address, timeout=self.node.peer_timeout))
        with self._lock:
            self._sources = {key: each for key, each in self._sources.items() if each.alive}
            if (kept := self._sources.setdefault(address, peer)) is not peer:
                peer.close().on_done(towline.Op.exception)  # Another thread was quicker.
        return kept

    def _wait(self, fetch: Fetch, op: towline.Op[T]) -> T:
        """Raises the built-in TimeoutError at the fetch's deadline, once the op has ended."""
        with self._lock:
            fetch.op = op
            if fetch.aborted:
                op.cancel()
        left = None if fetch.deadline is None else max(fetch.deadline - time.monotonic(), 0)
        try:
            result = op.wait(left)
        except TimeoutError as expiry:
            if isinstance(expiry, towline.Error):
                raise
            op.cancel()
            try:
                return op.wait()
            except towline.Cancelled:
                raise expiry from None
        if fetch.aborted:
            raise towline.Cancelled("aborted")
        return result


@contextlib.contextmanager
def _reading(
    region: towline.RemoteRegion, into: list[Tensor], blocks: Integers
) -> Iterator[towline.Op[Any]]:
    """Starts a read, which has ended when the block is left."""
    reading = region.read(into, blocks=blocks)
    try:
        yield reading
    finally:
        reading.cancel()
        with contextlib.suppress(towline.Error):
            reading.wait()
