"""What a subscriber does, and what it keeps from one pull to the next."""

import asyncio
import contextlib
import logging

from towline import _core, _log
from towline.weights._arrays import Array
from towline.weights._connections import Connections
from towline.weights._finder import Finder
from towline.weights._listing import Scope, Version
from towline.weights._manifest import Manifest, Piece
from towline.weights._plan import Plan, Want, agreed_piece
from towline.weights._ranks import Ranks, Unavailable
from towline.weights._relay import Offer, Swarm
from towline.weights._state import Tensor
from towline.weights._targets import Targets, is_filled_on_gpu, untie, want_of
from towline.weights._transfer import Transfer

_OVERTAKEN_WARNING = 3  # Versions that were withdrawn under one pull.
_CLOSE_PATIENCE = 1.0  # Seconds for which a close waits for other replicas' reads.


class Replica:
    def __init__(self, scope: Scope, relay: bool | None) -> None:
        self._scope, self._relay = scope, relay
        self._connections = Connections(scope.node)
        self._turn = asyncio.Lock()
        self._manifests: dict[str, Manifest] = {}
        self._plan: tuple[object, Plan] | None = None
        self._mirrors: dict[Want, Array] = {}
        self._offer: Offer | None = None
        self._bases: dict[str, int] = {}  # The version that each name was last pulled at.

    def new_finder(self, *, waits: bool) -> Finder:
        return Finder(self._scope, self._connections, waits=waits)

    async def describe(self, finder: Finder) -> dict[str, Piece]:
        while True:
            try:
                ranks = await self._connect(await finder.find(None))
                ranks.check_all_open()
                break
            except Unavailable as failure:
                await finder.recover(failure)
        holders: dict[str, dict[int, Piece]] = {}
        for number, rank in ranks.open.items():
            for name, piece in rank.manifest.items():
                holders.setdefault(name, {})[number] = piece
        return {name: agreed_piece(name, pieces) for name, pieces in holders.items()}

    async def pull(
        self, finder: Finder, state: list[Tensor], after: int | None, delta: bool
    ) -> int:
        overtaken: set[int] = set()
        if self._turn.locked():
            finder.give_up_unless_waiting()
        async with self._turn:
            while True:
                version = await finder.find(after)
                if not state:  # It only waits, and the last tensors stay on offer.
                    return version.number
                try:
                    await self._fill(finder, state, await self._connect(version), delta)
                    break
                except Unavailable as failure:
                    if isinstance(failure.error, _core.NotFound):
                        self._note_overtaken(overtaken, version.number)
                    await finder.recover(failure)
            self._bases |= {tensor.name: version.number for tensor in state}
            self._connections.close_unused()
            return version.number

    def _note_overtaken(self, versions: set[int], version: int) -> None:
        if version not in versions and len(versions) == _OVERTAKEN_WARNING - 1:
            _log.emit(
                logging.WARNING,
                f"{_OVERTAKEN_WARNING} versions of {self._scope.name!r} were withdrawn before this "
                "replica had read them: give the publishers a higher keep, or publish less often",
            )
        versions.add(version)

    async def _connect(self, version: Version) -> Ranks:
        ranks = Ranks(version)
        await ranks.connect(self._connections, self._manifests)
        self._manifests = ranks.manifests or self._manifests
        return ranks

    def _make_plan(self, tensors: list[Tensor], aliases: list[Tensor], ranks: Ranks) -> Plan:
        wants = list(map(want_of, tensors)), list(map(want_of, aliases))
        key = wants, {number: rank.publication.digest for number, rank in ranks.open.items()}
        if not self._plan or self._plan[0] != key:
            try:
                plan = Plan(*wants, {number: rank.manifest for number, rank in ranks.open.items()})
            except _core.NotFound:
                ranks.check_all_open()  # One that cannot be read may have what is missing.
                raise
            self._plan = key, plan
        return self._plan[1]

    def _relays(self, tensors: list[Tensor], plan: Plan, ranks: Ranks, delta: bool) -> bool:
        holders = [[ranks.open[number] for number in chunk.ranks] for chunk in plan.chunks]
        far = [each[0] for each in holders if not any(rank.on_this_host for rank in each)]
        if self._relay is not None or not far:
            return bool(self._relay and far)
        # Relaying would take through the host what cards can move between GPUs.
        direct = not delta and any(is_filled_on_gpu(tensor, plan.on_gpus) for tensor in tensors)
        return not (direct and all(rank.over_rdma for rank in far))

    async def _fill(self, finder: Finder, state: list[Tensor], ranks: Ranks, delta: bool) -> None:
        tensors, aliases = untie(state)
        plan = self._make_plan(tensors, aliases, ranks)
        relays = self._relays(tensors, plan, ranks, delta)
        self._stop_offering()
        # Checksums and patches need the bytes in host memory.
        on_gpus = () if delta or relays else plan.on_gpus
        targets = Targets(tensors, self._mirrors, contiguous=relays, on_gpus=on_gpus)
        self._mirrors = targets.mirrors
        transfer = Transfer(plan, ranks, targets)
        try:
            if delta:
                await targets.download(self._bases)
                await transfer.patch_all(self._bases)
            if relays:
                self._offer = Offer(self._scope.node, targets)
                await Swarm(transfer, self._connections, self._offer).run()
            await transfer.fetch_all()
            await targets.finish(plan.copies)
        except BaseException as error:
            if isinstance(error, Unavailable):
                finder.broken_off = error
            self._stop_offering()
            raise

    def _stop_offering(self) -> _core.Op[None] | None:
        offer, self._offer = self._offer, None
        return offer.close() if offer else None

    def discard(self) -> None:
        """Lets go of everything. Any thread may call it while no op is pending."""
        with contextlib.suppress(_core.Closed):  # In a forked child.
            self._stop_offering()
            self._connections.close()
        self._mirrors, self._manifests, self._plan = {}, {}, None

    async def close(self) -> None:
        if (offer := self._offer) and (closing := self._stop_offering()):
            await asyncio.wait([asyncio.ensure_future(closing)], timeout=_CLOSE_PATIENCE)
            if closing.done():
                offer.release()
        self.discard()
