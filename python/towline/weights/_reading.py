"""Reading boxes out of a region."""

import collections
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
        """The buffers of one read are all on one GPU, or all in host memory."""
        on_gpus, by_gpu = self._targets.on_gpus, collections.defaultdict(list)
        for part in parts:
            by_gpu[on_gpus[part.name].device if part.name in on_gpus else None].append(part)
        for gpu, its_parts in by_gpu.items():
            read = self._read_to_host if gpu is None else self._read_to_gpu
            await read(region, manifest, its_parts)

    async def _read_to_gpu(
        self, region: _core.RemoteRegion, manifest: Manifest, parts: list[Part]
    ) -> None:
        into: list[Any] = []
        starts: dict[str, int] = {}
        blocks, end = [], 0
        for name, box, _ in parts:
            tensor = self._targets.tensors[name]
            if name not in starts:
                into.append(self._targets.on_gpus[name])
                starts[name], end = end, end + tensor.nbytes
            blocks.append(_blocks(manifest[name], box, starts[name], tensor.box))
        await region.read(into, blocks=np.concatenate(blocks, dtype=np.int64))

    async def _read_to_host(
        self, region: _core.RemoteRegion, manifest: Manifest, parts: list[Part]
    ) -> None:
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
            blocks.append(_blocks(piece, part.box, local, part.box))
            local += array.nbytes
        await region.read(into, blocks=np.concatenate(blocks, dtype=np.int64))
        if staging is not None:
            await compute(functools.partial(_core._copy_arrays, copies), staged)
            self._spare.append(staging)

    def _take_staging(self, size: int) -> Array:
        if self._spare and len(spare := self._spare.pop()) >= size:
            return spare
        return np.empty(max(size, BATCH_BYTES), np.uint8)


def _blocks(piece: Piece, box: Box, local: int, outer: Box) -> Any:
    """The rows that read `box` into a contiguous array of `outer`, at the local offset `local`."""
    size = piece.item_size
    run = min(_boxes.run_length(box, piece.box), _boxes.run_length(box, outer)) * size
    to, source = (
        _starts(local, outer, box, size, run),
        _starts(piece.offset, piece.box, box, size, run),
    )
    if isinstance(source, int):
        return [(to, source, run)]
    rows = np.empty((len(source), 3), np.int64)
    rows[:, 0], rows[:, 1], rows[:, 2] = to, source, run
    return rows


def _starts(first: int, outer: Box, box: Box, item_size: int, run: int) -> Any:
    """Where each run of `box` starts, in an array of `outer` at `first`. For one run, an int."""
    stride, steps, covered = item_size, [], item_size
    for (start, stop), (base, end) in zip(reversed(box), reversed(outer), strict=True):
        first += (start - base) * stride
        covered *= stop - start
        if covered > run and stop - start > 1:
            steps.append(np.arange(stop - start) * stride)
        stride *= end - base
    return first + functools.reduce(np.add.outer, reversed(steps)).reshape(-1) if steps else first
