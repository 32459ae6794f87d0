"""Filling the targets from one version.

Every part is either read from a rank's region of that version, or has the checksum that such a rank
gave for it. That is why a pull never ends well with tensors from two versions.
"""

import functools
from collections.abc import Mapping

from towline import _core
from towline.weights._concurrency import batches, compute, in_lanes
from towline.weights._plan import Part, Plan
from towline.weights._ranks import Rank, Ranks
from towline.weights._reading import BATCH_BYTES, Reader
from towline.weights._targets import Targets

LANES = 8  # Chunks in flight.


def cost_of(parts: list[Part]) -> int:
    return sum(part.cost for part in parts)


def in_batches(parts: list[Part]) -> list[list[Part]]:
    return list(batches(parts, lambda part: part.cost, BATCH_BYTES))


class Transfer:
    def __init__(self, plan: Plan, ranks: Ranks, targets: Targets) -> None:
        self.plan, self.ranks, self.targets = plan, ranks, targets
        self.reader = Reader(targets)
        self.missing = [chunk.parts for chunk in plan.chunks]
        """For each chunk, the parts that are not known to be right."""

    async def patch_all(self, bases: Mapping[str, int]) -> None:
        """Applies what has changed since each tensor's base, and notes which parts are right."""

        async def patch(number: int) -> None:
            wrong = []
            for parts in in_batches(self.missing[number]):
                ask = functools.partial(
                    Rank.compare, parts=parts, targets=self.targets, bases=bases
                )
                expected, patches = await self.ranks.from_any(self.plan.chunks[number].ranks, ask)
                items = list(zip(map(self.targets.view, parts), patches, strict=True))
                found = await compute(functools.partial(_core._patch_arrays, items), cost_of(parts))
                wrong += [p for p, a, b in zip(parts, found, expected, strict=True) if a != b]
            self.missing[number] = wrong

        await in_lanes(patch, range(len(self.missing)), LANES)

    async def fetch(self, number: int) -> None:
        """Reads what is missing of a chunk from its ranks."""
        for parts in in_batches(self.missing[number]):
            read = functools.partial(self._read, parts)
            await self.ranks.from_any(self.plan.chunks[number].ranks, read)
        self.missing[number] = []

    async def _read(self, parts: list[Part], rank: Rank) -> None:
        await self.reader.read(rank.region, rank.manifest, parts)

    async def fetch_all(self) -> None:
        await in_lanes(self.fetch, [n for n, parts in enumerate(self.missing) if parts], LANES)
