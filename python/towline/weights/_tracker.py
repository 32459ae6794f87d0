"""A rank tells replicas where to get each of its chunks, as a BitTorrent tracker would.

Replicas that want the same boxes in the same types cut them into the same chunks, and are one
swarm. The rank sends a chunk to the first that asks, and the others read it from any that has it.
Nothing here bears on correctness, since a reader checks what another replica gave it.

A replica says how long it is willing to wait, by its own speed. So a slow one delays nobody for
longer than that.
"""

import asyncio
import collections
import contextlib
import dataclasses
import json
import random
import time
from typing import Literal, NamedTuple

from towline import _core

METHOD = "assign"

LONGEST_WAIT = 0.25  # Seconds, after which a request is answered with "wait".
_SUSPECTED_FOR = 2.0  # Seconds for which a replica that failed a reader is passed over.
_BUSY = 2  # A replica with this many readers comes after a chunk that nobody has yet.
SWARMS_MAX, REPLICAS_MAX = 256, 4096

_random = random.Random()  # The module's own generator is the trainer's, which may have seeded it.


class Relay(NamedTuple):
    """A replica, as others find it."""

    id: str
    address: str
    host: str


class Request(NamedTuple):
    """A lane has one chunk in flight, and asks for the next when that has ended."""

    swarm: str
    replica: Relay
    lane: int
    chunks: int
    has: str
    """A bit for each of the chunks, in hexadecimal."""
    patience: float
    """Seconds in which it expects a chunk to move."""
    avoid: list[str]
    """The replicas that have failed it."""


class Answer(NamedTuple):
    action: Literal["read", "wait", "stop"]
    chunk: int = 0
    source: Relay | None = None
    """None stands for the rank."""


def decode_answer(data: memoryview) -> Answer:
    action, chunk, source = json.loads(bytes(data))
    return Answer(action, chunk, source and Relay(*source))


@dataclasses.dataclass
class _Replica:
    relay: Relay
    has: int = 0
    suspected_until: float = 0.0
    lanes: dict[int, tuple[Answer, float]] = dataclasses.field(default_factory=dict)
    """What each is reading, and since when."""


class _Swarm:
    def __init__(self) -> None:
        self.replicas: dict[str, _Replica] = {}
        # For each chunk that the rank is sending: to how many, and when the last began.
        self._claims: dict[int, tuple[int, float]] = {}
        self._progress = asyncio.Event()

    async def assign(self, request: Request) -> Answer:
        asker = self._take_note(request)
        deadline = time.monotonic() + LONGEST_WAIT
        while (answer := self._choose(asker, request)).action == "wait":
            if (left := deadline - time.monotonic()) <= 0:
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, request.patience / 4)):
                    await self._progress.wait()
        return answer

    def _take_note(self, request: Request) -> _Replica:
        asker = self.replicas.setdefault(request.replica.id, _Replica(request.replica))
        asker.has |= int(request.has, 16)
        asker.suspected_until = 0.0
        last, _ = asker.lanes.pop(request.lane, (None, 0.0))
        if last and asker.has >> last.chunk & 1:
            self._claims.pop(last.chunk, None)
            self._progress.set()
            self._progress = asyncio.Event()
        elif last and last.source:
            self.replicas[last.source.id].suspected_until = time.monotonic() + _SUSPECTED_FOR
        return asker

    def _choose(self, asker: _Replica, request: Request) -> Answer:
        now = time.monotonic()
        needs = (1 << request.chunks) - 1 & ~asker.has
        for reading, _ in asker.lanes.values():
            needs &= ~(1 << reading.chunk)
        if not needs:
            return Answer("stop")
        holders = [
            each
            for each in self.replicas.values()
            if each.has & needs
            and each.suspected_until < now
            and each.relay.id not in request.avoid
        ]
        fresh = needs
        for holder in holders:
            fresh &= ~holder.has
        for chunk, (count, since) in self._claims.items():
            if now < since + request.patience * 2 ** (count - 1):
                fresh &= ~(1 << chunk)
        best, busy = self._best_of(holders, asker, now - request.patience)
        if best and not (busy and fresh):
            answer = Answer("read", _any_bit(best.has & needs), best.relay)
        elif fresh:
            answer = Answer("read", (fresh & -fresh).bit_length() - 1)
            self._claims[answer.chunk] = self._claims.get(answer.chunk, (0, 0.0))[0] + 1, now
        else:
            return Answer("wait")
        asker.lanes[request.lane] = answer, now
        return answer

    def _best_of(
        self, holders: list[_Replica], asker: _Replica, recent: float
    ) -> tuple[_Replica | None, bool]:
        """One that is not busy, best on the asker's host; and whether it is busy after all."""
        if not holders:
            return None, False
        readers = collections.Counter(
            reading.source.id
            for replica in self.replicas.values()
            for reading, since in replica.lanes.values()
            if reading.source and since > recent
        )

        def cost(holder: _Replica) -> tuple[bool, bool, int, float]:
            load = readers[holder.relay.id]
            return load >= _BUSY, holder.relay.host != asker.relay.host, load, _random.random()

        best = min(holders, key=cost)
        return best, readers[best.relay.id] >= _BUSY


def _any_bit(bits: int) -> int:
    start = _random.randrange(bits.bit_length())
    return start + (bits >> start & -(bits >> start)).bit_length() - 1


class Tracker:
    def __init__(self) -> None:
        self._publications: dict[str, dict[str, _Swarm]] = {}

    def add(self, publication_id: str) -> None:
        self._publications[publication_id] = {}

    def remove(self, publication_id: str) -> None:
        del self._publications[publication_id]

    async def answer(self, message: _core.Message) -> bytes:
        """A replica that is told to stop reads what it still lacks from the ranks."""
        publication_id, fields = json.loads(bytes(message.data))
        request = Request(*fields)
        request = request._replace(replica=Relay(*request.replica))
        swarm = self._swarm_for(publication_id, request)
        return json.dumps(await swarm.assign(request) if swarm else Answer("stop")).encode()

    def _swarm_for(self, publication_id: str, request: Request) -> _Swarm | None:
        swarms = self._publications.get(publication_id)
        if swarms is None or (request.swarm not in swarms and len(swarms) >= SWARMS_MAX):
            return None
        swarm = swarms.get(request.swarm) or swarms.setdefault(request.swarm, _Swarm())
        has_room = request.replica.id in swarm.replicas or len(swarm.replicas) < REPLICAS_MAX
        return swarm if has_room else None
