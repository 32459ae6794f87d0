"""Which boxes a replica reads from which ranks. A plan holds no address, so it is reused."""

import collections
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from towline import _core
from towline.weights import _boxes
from towline.weights._arrays import format_of
from towline.weights._boxes import Box
from towline.weights._concurrency import batches
from towline.weights._manifest import Manifest, Piece

# A part has one checksum. A chunk is what a replica is told to get from one source.
PART_BYTES = 4 << 20
_CHUNKS, _CHUNK_BYTES_MIN, _CHUNK_BYTES_MAX = 64, 256 << 10, 256 << 20

# These count as that many bytes, which limits how many of them one read has.
_RUN_COST, _PART_COST = 64, 4096


class Want(NamedTuple):
    """A tensor of a replica's state."""

    name: str
    dtype: str
    item_size: int
    shape: tuple[int, ...]
    box: Box


class Part(NamedTuple):
    name: str
    box: Box
    cost: int
    """Its bytes in the larger of the two types, or more."""


class Chunk(NamedTuple):
    ranks: tuple[int, ...]
    """Those that hold all of it. The first tracks it."""
    parts: list[Part]


class Plan:
    """Raises NotFound or Mismatch if the ranks cannot fill the state."""

    def __init__(
        self, wants: list[Want], aliases: list[Want], manifests: Mapping[int, Manifest]
    ) -> None:
        """`aliases` are filled by way of the tensors that they are tied to."""
        self.copies: list[tuple[str, str]] = []
        """Pairs of names. The first is a copy of the second, since the trainer's two are tied."""
        self.on_gpus: set[str] = set()
        """The names that every holder has on a GPU, in the type that is wanted."""
        for alias in aliases:
            _holders(alias, manifests)
        first_names: dict[object, str] = {}
        by_ranks: dict[tuple[int, ...], list[tuple[Want, Piece, Box]]] = {}
        for want in wants:
            holders = _holders(want, manifests)
            if not _boxes.volume(want.box):
                continue
            pieces = (piece for piece in holders.values() if _boxes.volume(piece.box))
            if all(piece.on_gpu and piece.dtype == want.dtype for piece in pieces):
                self.on_gpus.add(want.name)
            first = first_names.setdefault((want[1:], *holders.items()), want.name)
            if first != want.name:
                self.copies.append((want.name, first))
                continue
            for ranks, box in _cover(want, holders):
                by_ranks.setdefault(ranks, []).append((want, holders[ranks[0]], box))
        self.chunks = _cut(by_ranks)
        self.digest = hashlib.sha256(json.dumps([wants, self.chunks]).encode()).hexdigest()[:32]


def agreed_piece(name: str, holders: Mapping[int, Piece]) -> Piece:
    (first_rank, first), *others = holders.items()
    for rank, piece in others:
        if piece[:3] != first[:3]:
            raise _core.Mismatch(
                f"rank {first_rank} has published {name!r} as {first.dtype} of shape "
                f"{first.shape}, and rank {rank} as {piece.dtype} of shape {piece.shape}: for a "
                "part of a tensor, publish Shard(local, offsets, shape)"
            )
    return first


def _holders(want: Want, manifests: Mapping[int, Manifest]) -> dict[int, Piece]:
    name = want.name
    holders = {rank: manifest[name] for rank, manifest in manifests.items() if name in manifest}
    if not holders:
        raise _core.NotFound(
            f"no rank has published {name!r}{_hint(name, manifests)}: leave it out of the state, "
            "or see manifest() for the names"
        )
    piece = agreed_piece(name, holders)
    if piece.shape != want.shape:
        raise _core.Mismatch(
            f"{name!r} was published with shape {piece.shape}, and the state's has {want.shape}: "
            "for a part of it, pass Shard(local, offsets, shape)"
        )
    same = (piece.dtype, piece.item_size) == (want.dtype, want.item_size)
    if not same and not (format_of(piece.dtype) and format_of(want.dtype)):
        raise _core.Mismatch(
            f"{name!r} was published as {piece.dtype}, and the state's is {want.dtype}: a pull "
            f"casts only among {', '.join(_core._FLOAT_FORMATS)}"
        )
    return holders


def _hint(name: str, manifests: Mapping[int, Manifest]) -> str:
    """Wrappers such as DistributedDataParallel put a prefix before each name."""
    for other in itertools.chain(*manifests.values()):
        if other.endswith(f".{name}") or name.endswith(f".{other}"):
            return f", but there is {other!r}"
    return ""


def _cover(want: Want, holders: Mapping[int, Piece]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Boxes that make up what is wanted, each with the ranks that have published it alike."""
    ranks_of = collections.defaultdict(list)
    for rank, piece in holders.items():
        if _boxes.volume(piece.box):
            ranks_of[piece.box].append(rank)
    missing = [want.box]
    for held, ranks in ranks_of.items():
        rest: list[Box] = []
        for box in missing:
            if (common := _boxes.intersection(box, held)) is None:
                rest.append(box)
            else:
                yield tuple(ranks), common
                rest += _boxes.difference(box, common)
        missing = rest
    if missing:
        raise _core.NotFound(
            f"no rank has published {want.name!r}{_boxes.text(missing[0])}: check the offsets of "
            "the shards, and the publishers' size"
        )


def _cut(by_ranks: Mapping[tuple[int, ...], list[tuple[Want, Piece, Box]]]) -> list[Chunk]:
    """The chunks of different ranks alternate, so that all ranks are read at once."""
    total = sum(
        _boxes.volume(box) * max(want.item_size, piece.item_size)
        for want, piece, box in itertools.chain(*by_ranks.values())
    )
    chunk_bytes = min(max(total // _CHUNKS, _CHUNK_BYTES_MIN), _CHUNK_BYTES_MAX)
    rows = []
    for ranks, boxes in by_ranks.items():
        parts = (part for each in boxes for part in _parts(*each, min(chunk_bytes, PART_BYTES)))
        row = []
        for number, batch in enumerate(batches(parts, lambda part: part.cost, chunk_bytes)):
            turn = number % len(ranks)
            row.append(Chunk(ranks[turn:] + ranks[:turn], batch))
        rows.append(row)
    return [chunk for column in itertools.zip_longest(*rows) for chunk in column if chunk]


def _parts(want: Want, piece: Piece, box: Box, most: int) -> Iterator[Part]:
    run = _boxes.run_length(box, piece.box)
    each = max(want.item_size, piece.item_size, _RUN_COST // run)
    for part in _boxes.split(box, most // each):
        yield Part(want.name, part, max(_boxes.volume(part) * each, _PART_COST))
