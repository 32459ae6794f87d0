"""The call by which a replica gets checksums and patches from a rank, for the boxes that it names.

The rank casts first, so a change that the replica's type cannot show does not travel.

request  JSON: the publication's id, and for each box its tensor's name, the box, the format to cast
         to, and the version that its patch starts from or null
reply    a checksum and a patch's size for each box, of 64 bits each, and then the patches; or
         nothing, if the publication was withdrawn
"""

import asyncio
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from towline import _core
from towline.weights._arrays import format_of
from towline.weights._boxes import Box, volume
from towline.weights._concurrency import compute, thread_count
from towline.weights._manifest import Piece
from towline.weights._snapshot import Snapshot

METHOD = "compare"

_REQUEST_BYTES_MAX = 64 << 20  # Of tensors.
_CACHE_BYTES_MIN = 1 << 20
_CACHE_SHARE = 8  # The cache may grow to the size of a snapshot, divided by this.


def encode_request(publication_id: str, boxes: Sequence[tuple[str, Box, int, int | None]]) -> bytes:
    return json.dumps([publication_id, boxes], separators=(",", ":")).encode()


def decode_reply(reply: memoryview, count: int) -> tuple[list[int], list[memoryview]]:
    """The checksums and the patches."""
    if not reply:
        raise _core.NotFound("the rank has withdrawn that version")
    checksums, sizes = np.frombuffer(reply, np.uint64, 2 * count).reshape(2, count).tolist()
    patches, at = [], 16 * count
    for size in sizes:
        patches.append(reply[at : at + size])
        at += size
    return checksums, patches


class Comparer:
    """A rank's side. Replicas that are alike ask alike, so each answer is computed once."""

    def __init__(self, snapshots: dict[str, Snapshot]) -> None:
        self._snapshots = snapshots
        self._threads = asyncio.Semaphore(thread_count())
        self._answers: dict[bytes, asyncio.Task[bytes]] = {}
        self._sizes: dict[bytes, int] = {}  # Of those that are ready, the oldest first.
        self._total = 0

    async def answer(self, message: _core.Message) -> bytes:
        request = bytes(message.data)
        if request not in self._answers:
            self._answers[request] = asyncio.ensure_future(self._compute(request))
        return await asyncio.shield(self._answers[request])

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, most: int) -> None:
        while self._total > most:
            oldest = next(iter(self._sizes))
            self._total -= self._sizes.pop(oldest)
            del self._answers[oldest]

    async def _compute(self, request: bytes) -> bytes:
        reply = b""
        try:
            async with self._threads:
                reply = await self._compare(*json.loads(request))
            return reply
        finally:
            self._sizes[request] = len(request) + len(reply)
            self._total += self._sizes[request]
            largest = max((each.size for each in self._snapshots.values()), default=0)
            self._shrink_to(max(largest // _CACHE_SHARE, _CACHE_BYTES_MIN))

    async def _compare(self, publication_id: str, boxes: list[Any]) -> bytes:
        if not (snapshot := self._snapshots.get(publication_id)):
            return b""
        older = {each.publication.version: each for each in self._snapshots.values()}
        items: list[tuple[Any, Any, int]] = []
        size = 0
        for name, ranges, cast_to, base in boxes:
            box = tuple(map(tuple, ranges))
            if not (after := snapshot.find(name, box)):
                raise ValueError(f"this rank does not hold that box of {name!r}")
            before = older[base].find(name, box) if base in older else None
            old = None
            if before and _element_type(before) == _element_type(after):
                old = functools.partial(older[base].view, before, box)
            items.append((old, functools.partial(snapshot.view, after, box), cast_to))
            size += volume(box) * after.item_size
        if size > _REQUEST_BYTES_MAX and len(items) > 1:
            raise ValueError(f"one request may name {_REQUEST_BYTES_MAX} bytes, not {size}")
        reply = await compute(functools.partial(_reply_for, items), size)
        # A patch from a base that was overwritten meanwhile is wrong, which its checksum shows.
        return reply if snapshot.is_open else b""


def _element_type(piece: Piece) -> tuple[int, int]:
    return format_of(piece.dtype), piece.item_size


def _reply_for(views: list[tuple[Any, Any, int]]) -> bytes:
    """A box gets no patch if that would take more than half of the box's own size."""
    items = [(before and before(), after(), cast_to) for before, after, cast_to in views]
    rooms = [
        np.empty(after[0].nbytes // 2 if before else 0, np.uint8) for before, after, _ in items
    ]
    diffs = [(*item, room.data) for item, room in zip(items, rooms, strict=True) if item[0]]
    found = iter(_core._diff_arrays(diffs))
    sizes = [next(found) if before else 0 for before, _, _ in items]
    checksums = _core._checksum_arrays([(after, cast_to) for _, after, cast_to in items])
    patches = [room.data[:size] for room, size in zip(rooms, sizes, strict=True)]
    return b"".join([np.array([checksums, sizes], np.uint64).data, *patches])
