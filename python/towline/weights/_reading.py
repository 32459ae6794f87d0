"""Reading boxes out of a region."""

import functools
from typing import Any

import numpy as np

from towline import _core
from towline.weights import _boxes
from towline.weights._arrays import Array, array_in, format_of
from towline.weights._boxes import Box
from towline.weights._concurrency import compute
from towline.weights._manifest import Manifest, Piece
from towline.weights._plan import Part
from towline.weights._targets import Targets

BATCH_BYTES = 16 << 20  # The cost of the parts in one read, or in one request for their checksums.


class Reader:
    """Reads straight into the targets where it can. Parts that need a cast or a strided copy go
    through a staging buffer, of which there is one for each read in flight."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._spare: list[Array] = []

    async def read(self, region: _core.RemoteRegion, manifest: Manifest, parts: list[Part]) -> None:
        into: list[Any] = []
        blocks, copies, staging = [], [], None
        local = staged = 0
        for part in parts:
            piece, to = manifest[part.name], self._targets.view(part)
            array, source_format = to[0], format_of(piece.dtype)
            if source_format != to[1] or not array.flags.c_contiguous:
                if staging is None:
                    staging = self._take_staging(sum(each.cost for each in parts))
                array = array_in(staging, staged, array.shape, piece.item_size)
                staged += array.nbytes
                copies.append((to, (array, source_format)))
            into.append(array)
            blocks.append(_blocks(piece, part.box, local))
            local += array.nbytes
        await region.read(into, blocks=np.concatenate(blocks, dtype=np.int64))
        if staging is not None:
            await compute(functools.partial(_core._copy_arrays, copies), staged)
            self._spare.append(staging)

    def _take_staging(self, size: int) -> Array:
        if self._spare and len(spare := self._spare.pop()) >= size:
            return spare
        return np.empty(max(size, BATCH_BYTES), np.uint8)


def _blocks(piece: Piece, box: Box, local: int) -> Any:
    """The rows that read `box`, in C order, to the local offset `local` on."""
    run = _boxes.run_length(box, piece.box) * piece.item_size
    first, stride, steps, covered = piece.offset, piece.item_size, [], piece.item_size
    for (start, stop), (base, end) in zip(reversed(box), reversed(piece.box), strict=True):
        first += (start - base) * stride
        covered *= stop - start
        if covered > run and stop - start > 1:
            steps.append(np.arange(stop - start) * stride)
        stride *= end - base
    if not steps:
        return [(local, first, run)]
    starts = functools.reduce(np.add.outer, reversed(steps)).reshape(-1)
    rows = np.empty((len(starts), 3), np.int64)
    rows[:, 0], rows[:, 1], rows[:, 2] = local + np.arange(len(starts)) * run, first + starts, run
    return rows
