"""What the ranks say of themselves in the directory, and which version that makes the newest.

The ranks of a name are the members of a scope of their own, in the store of the directory that they
were given. So they leave the program's own members and metadata alone.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from towline import _core
from towline._stores import Directory
from towline._stores.store import Native, text

_NAME_BYTES_MAX = 240  # With the directory's scope.


class Publication(NamedTuple):
    """One rank's part of one version."""

    version: int
    id: str
    """Never used twice, so it tells a version from one of the same number after a restart."""
    digest: str
    """Of its manifest."""
    manifest_offset: int
    on_gpu: bool
    """Whether its first bytes are in a region of their own, on a GPU."""


class Listing(NamedTuple):
    """A rank's metadata."""

    id: str
    address: str
    """Its node's, in hexadecimal."""
    size: int
    lease: float
    serial: int
    """Counts the changes. The rank exposes a marker for each, which wakes those who wait."""
    publications: list[Publication]
    """The oldest first."""

    def find(self, version: int) -> Publication:
        return next(each for each in self.publications if each.version == version)


def region_name(identifier: str) -> str:
    """That of a publication, or of a replica's tensors."""
    return f"towline.weights/{identifier}"


def gpu_region_name(publication_id: str) -> str:
    return f"towline.weights/{publication_id}/gpu"


def marker_name(rank_id: str, serial: int) -> str:
    return f"towline.weights/{rank_id}/{serial}"


def call_name(rank_id: str, method: str) -> str:
    return f"towline.weights/{rank_id}/{method}"


class Scope:
    """Where the ranks of one name are listed."""

    def __init__(self, directory: Directory, name: str) -> None:
        if not isinstance(directory, Directory):
            raise TypeError(
                f"directory must be what node.join(url) gives, not {type(directory).__name__}"
            )
        if not text("name", name) or len(f"{directory._scope}{name}".encode()) > _NAME_BYTES_MAX:
            raise ValueError(
                f"name must not be empty, and may have {_NAME_BYTES_MAX} bytes together with the "
                "directory's scope"
            )
        self.name, self.node, self.lease = name, directory._handle.node(), directory._lease
        self._directory = directory
        self._scope = f"weights/{len(directory._scope)}:{directory._scope}/{name}"

    def _store(self) -> Native:
        """Raises Closed once the directory or its node has closed."""
        return Native(self._directory._handle.store())

    def join(self, rank: int, listing: Listing) -> Directory:
        try:
            return self.node.join(
                self._store(),
                scope=self._scope,
                name=f"rank {rank}",
                metadata=listing,
                lease=self.lease,
            )
        except _core.AccessDenied as error:
            raise _core.AccessDenied(
                f"another publisher is rank {rank} of {self.name!r}: close that one, or give each "
                f"its own rank ({error})"
            ) from None

    def read(self) -> dict[int, Listing]:
        """By rank. It blocks."""
        rows = _core._members(self._store(), self._scope)
        return {int(row[1].removeprefix("rank ")): _decode(json.loads(row[2])) for row in rows}


def _decode(fields: list[Any]) -> Listing:
    listing = Listing(*fields)
    return listing._replace(publications=[Publication(*each) for each in listing.publications])


class Version(NamedTuple):
    number: int
    ranks: list[Listing]


class Absence(NamedTuple):
    """Why there is no version yet."""

    reason: str
    laggard: Listing | None = None
    """A rank that has to publish before there can be one."""
    conflict: Listing | None = None
    """A rank that disagrees with rank 0 on the size."""


def newest(listings: Mapping[int, Listing], after: int | None) -> Version | Absence:
    """The newest version above `after` that every rank lists."""
    ranks: list[Listing] = []
    while not ranks or len(ranks) < ranks[0].size:
        if (listing := listings.get(len(ranks))) is None:
            return Absence(
                f"rank {len(ranks)} is not listed. Check that it runs, and that it uses the same "
                "name, store and scope"
            )
        if ranks and listing.size != ranks[0].size:
            return Absence(
                f"rank 0 was given size={ranks[0].size}, and rank {len(ranks)} "
                f"size={listing.size}. Give all ranks the same",
                conflict=listing,
            )
        ranks.append(listing)
    versions = [[each.version for each in rank.publications] for rank in ranks]
    common = set(versions[0]).intersection(*versions[1:])
    if common and (after is None or max(common) > after):
        return Version(max(common), ranks)
    last = min(range(len(ranks)), key=lambda rank: versions[rank][-1:])
    has = f"up to version {versions[last][-1]}" if versions[last] else "nothing"
    return Absence(f"rank {last} has published {has}", ranks[last])
