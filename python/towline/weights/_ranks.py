"""A replica's view of the ranks that hold a version."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar

from towline import _core
from towline.weights import _compare, _manifest
from towline.weights._concurrency import together
from towline.weights._connections import GONE, Connections
from towline.weights._listing import (
    Listing,
    Publication,
    Version,
    call_name,
    gpu_region_name,
    region_name,
)
from towline.weights._manifest import Manifest
from towline.weights._plan import Part
from towline.weights._targets import Targets

T = TypeVar("T")


class Unavailable(Exception):
    """A version cannot be had now, since a rank has failed or has withdrawn it."""

    def __init__(self, number: int, listing: Listing, error: Exception) -> None:
        super().__init__(f"rank {number} cannot be read: {error}")
        self.listing, self.error = listing, error


class Rank(NamedTuple):
    listing: Listing
    publication: Publication
    peer: _core.Peer
    region: _core.RemoteRegion
    manifest: Manifest
    on_this_host: bool
    over_rdma: bool

    async def compare(
        self, parts: list[Part], targets: Targets, bases: Mapping[str, int]
    ) -> tuple[list[int], list[memoryview]]:
        """The checksum that each part should have, and its patch from its tensor's base."""
        boxes = [(p.name, p.box, targets.view(p)[1], bases.get(p.name)) for p in parts]
        request = _compare.encode_request(self.publication.id, boxes)
        reply = await self.peer.call(call_name(self.listing.id, _compare.METHOD), request)
        return _compare.decode_reply(reply, len(parts))


class Ranks:
    def __init__(self, version: Version) -> None:
        self.version = version
        self.open: dict[int, Rank] = {}
        self.failures: dict[int, Unavailable] = {}
        self.manifests: dict[str, Manifest] = {}
        """By their digests."""

    async def connect(self, connections: Connections, known: Mapping[str, Manifest]) -> None:
        """A rank that fails is left out, since others may hold all that is wanted."""

        async def connect(number: int, listing: Listing) -> None:
            publication = listing.find(self.version.number)
            try:
                peer = await connections.to(listing.address)
                region = await peer.region(region_name(publication.id))
                if publication.on_gpu:
                    on_gpu = await peer.region(gpu_region_name(publication.id))
                    region = _core.RemoteRegion.concat([on_gpu, region])
                if (manifest := known.get(publication.digest)) is None:
                    encoded = bytearray(region.size - publication.manifest_offset)
                    await region.read(encoded, offset=publication.manifest_offset)
                    manifest = self.manifests.get(publication.digest) or _manifest.decode(encoded)
            except GONE as error:
                self.failures[number] = Unavailable(number, listing, error)
                return
            self.manifests[publication.digest] = manifest
            kinds = {kind for kind, _ in peer.transports}
            local, rdma = "shm" in kinds, kinds.isdisjoint({"shm", "tcp"})
            self.open[number] = Rank(listing, publication, peer, region, manifest, local, rdma)

        await together(connect(*each) for each in enumerate(self.version.ranks))
        self.open = dict(sorted(self.open.items()))

    def check_all_open(self) -> None:
        for failure in self.failures.values():
            raise failure

    async def from_any(self, numbers: tuple[int, ...], use: Callable[[Rank], Awaitable[T]]) -> T:
        """Tries those ranks in turn, first those on this host."""
        for number in sorted(numbers, key=lambda number: not self.open[number].on_this_host):
            if number not in self.failures:
                try:
                    return await use(self.open[number])
                except GONE as error:
                    self.failures[number] = Unavailable(number, self.open[number].listing, error)
        raise self.failures[numbers[0]]
