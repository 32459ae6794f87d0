"""A replica's part in a swarm: it serves its tensors, and reads from whom the trackers name."""

import asyncio
import collections
import functools
import json
import logging
import secrets
import socket
import statistics
import time

from towline import _core, _log
from towline.weights import _tracker
from towline.weights._concurrency import compute, together
from towline.weights._connections import GONE, Connections
from towline.weights._listing import call_name, region_name
from towline.weights._plan import Part
from towline.weights._ranks import Rank
from towline.weights._targets import Targets
from towline.weights._tracker import Answer, Relay, Request
from towline.weights._transfer import LANES, Transfer, cost_of, in_batches

_LANES_PER_RANK = 3

# Another replica gets this many seconds, or four times what the bytes have lately taken.
PATIENCE = 0.25
_FIRST_GUESS = 100e6  # Bytes in a second.

# A tracker needs its trainer's GIL. After this many seconds the replica does without it.
TRACKER_PATIENCE = 1.0


class Offer:
    """The region by which a replica serves its tensors. It lasts beyond the pull."""

    def __init__(self, node: _core.Node, targets: Targets) -> None:
        self.relay = Relay(secrets.token_hex(12), node.address.hex(), socket.gethostname())
        self._region = node.expose(region_name(self.relay.id), list(targets.arrays.values()))
        self._holds = [tensor.hold for tensor in targets.tensors.values()]

    def close(self) -> _core.Op[None]:
        """The tensors are held until the region has closed, which over RDMA may take a while."""
        closing = self._region.close()
        if closing.done():
            self.release()
        else:
            closing.on_done(lambda _: self.release())
        return closing

    def release(self) -> None:
        self._holds.clear()


class Swarm:
    def __init__(self, transfer: Transfer, connections: Connections, offer: Offer) -> None:
        self._transfer, self._connections, self._relay = transfer, connections, offer.relay
        self._manifest = transfer.targets.manifest()  # It is every other replica's too.
        self._slots = asyncio.Semaphore(LANES)
        self._regions: dict[str, _core.RemoteRegion] = {}
        self._avoid: list[str] = []
        self._speeds: collections.deque[float] = collections.deque(maxlen=8)
        self._silent: set[int] = set()

    async def run(self) -> None:
        """Leaves the chunks of ranks on this host, and of trackers that have failed."""
        ranks, tracked = self._transfer.ranks.open, collections.defaultdict(list)
        for number, chunk in enumerate(self._transfer.plan.chunks):
            if not any(ranks[each].on_this_host for each in chunk.ranks):
                tracked[chunk.ranks[0]].append(number)
        await together(
            self._run_lane(rank, numbers, lane)
            for lane in range(_LANES_PER_RANK)
            for rank, numbers in tracked.items()
            if lane < len(numbers)
        )

    async def _run_lane(self, rank_number: int, numbers: list[int], lane: int) -> None:
        rank, chunks = self._transfer.ranks.open[rank_number], self._transfer.plan.chunks
        size = cost_of(chunks[numbers[0]].parts)
        while rank_number not in self._silent:
            async with self._slots:
                try:
                    answer = await self._ask(rank, numbers, lane, self._patience(size))
                    if answer.action == "stop":
                        return
                    if answer.action == "read":
                        await self._read(rank, numbers[answer.chunk], answer.source)
                except (*GONE, _core.RemoteError, TimeoutError):
                    self._silent.add(rank_number)

    async def _ask(self, rank: Rank, numbers: list[int], lane: int, patience: float) -> Answer:
        missing, swarm = self._transfer.missing, self._transfer.plan.digest
        has = sum(1 << bit for bit, number in enumerate(numbers) if not missing[number])
        request = Request(swarm, self._relay, lane, len(numbers), f"{has:x}", patience, self._avoid)
        reply = await rank.peer.call(
            call_name(rank.listing.id, _tracker.METHOD),
            json.dumps([rank.publication.id, request]).encode(),
            timeout=_tracker.LONGEST_WAIT + TRACKER_PATIENCE,
        )
        return _tracker.decode_answer(reply)

    def _patience(self, size: int) -> float:
        if self._speeds:
            return max(PATIENCE, 4 * size / statistics.median(self._speeds))
        # Until a chunk has arrived, it may be this replica that is slow.
        return max(PATIENCE, 4 * size / _FIRST_GUESS) * (1 + len(self._avoid))

    async def _read(self, rank: Rank, number: int, source: Relay | None) -> None:
        missing = self._transfer.missing
        began, size = time.monotonic(), cost_of(missing[number])
        if not source:
            await self._transfer.fetch(number)
        else:
            for parts in in_batches(missing[number]):
                if not await self._read_relayed(rank, source, parts):
                    return
            missing[number] = []
        if size:
            self._speeds.append(size / (time.monotonic() - began))

    async def _read_relayed(self, rank: Rank, source: Relay, parts: list[Part]) -> bool:
        """That replica may have changed its tensors, so only the rank's checksums count."""
        targets = self._transfer.targets
        found, expected = await together(
            [self._read_and_sum(source, parts), self._checksums(rank, parts, targets)]
        )
        if found != expected and source.id not in self._avoid:
            self._avoid.append(source.id)
        return found == expected

    async def _checksums(self, rank: Rank, parts: list[Part], targets: Targets) -> list[int] | None:
        async with asyncio.timeout(self._patience(cost_of(parts)) + TRACKER_PATIENCE):
            return (await rank.compare(parts, targets, {}))[0]

    async def _read_and_sum(self, source: Relay, parts: list[Part]) -> list[int] | None:
        """None if the replica fails, in whatever way."""
        try:
            async with asyncio.timeout(self._patience(cost_of(parts))):
                if source.id not in self._regions:
                    peer = await self._connections.to(source.address)
                    self._regions[source.id] = await peer.region(region_name(source.id))
                await self._transfer.reader.read(self._regions[source.id], self._manifest, parts)
        except (_core.Error, TimeoutError) as error:
            why = str(error) or "it is too slow"
            _log.emit(logging.INFO, f"a replica on {source.host!r} is passed over: {why}")
            return None
        views = [(view, view[1]) for view in map(self._transfer.targets.view, parts)]
        return await compute(functools.partial(_core._checksum_arrays, views), cost_of(parts))
