"""A rank's copy of its state: the tensors, each contiguous, and then their manifest.

Its memory changes only while its region is closed, and no region's name is used twice. So a read
that succeeds has bytes of this version alone.
"""

import functools
import hashlib
import secrets
from collections.abc import Callable

from towline import _core
from towline.weights import _boxes, _manifest
from towline.weights._arrays import Array, array_in, format_of
from towline.weights._concurrency import batches, compute_all, thread_count
from towline.weights._listing import Publication, region_name
from towline.weights._manifest import Manifest, Piece
from towline.weights._state import Tensor

_ALIGNMENT = 64

# Each thread takes several jobs, so that they end together. A cancel waits for one job.
_JOBS_PER_THREAD = 16
_JOB_BYTES_MIN, _JOB_BYTES_MAX = 1 << 20, 256 << 20


class Layout:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.manifest: Manifest = {}
        self.tensors: list[Tensor] = []  # Without those that are empty, or tied to an earlier one.
        offsets: dict[object, int] = {}
        end = 0
        for tensor in tensors:
            offset = offsets.setdefault(tensor.identity, end)
            if offset == end and (size := tensor.nbytes):
                self.tensors.append(tensor)
                end += size + -size % _ALIGNMENT
            piece = Piece(tensor.dtype, tensor.item_size, tensor.shape, tensor.box, offset)
            self.manifest[tensor.name] = piece
        self.encoded = _manifest.encode(self.manifest)
        self.manifest_offset, self.size = end, end + len(self.encoded)

    async def fill(self, memory: memoryview) -> None:
        memory[self.manifest_offset :] = self.encoded
        share = self.size // (thread_count() * _JOBS_PER_THREAD)
        job_bytes = min(max(share, _JOB_BYTES_MIN), _JOB_BYTES_MAX)
        jobs: list[Callable[[], object]] = []
        copies = []
        for tensor in self.tensors:
            offset = self.manifest[tensor.name].offset
            to = array_in(memory, offset, tensor.local_shape, tensor.item_size)
            if tensor.gpu:
                jobs.append(functools.partial(tensor.gpu.download, to))
                continue
            for box in _boxes.split(tensor.box, job_bytes // tensor.item_size):
                source = _boxes.view(tensor.array, tensor.box, box)
                copies.append(((_boxes.view(to, tensor.box, box), 0), (source, 0)))
        for batch in batches(copies, lambda copy: copy[0][0].nbytes, job_bytes):
            jobs.append(functools.partial(_core._copy_arrays, batch))
        await compute_all(jobs)


class Snapshot:
    def __init__(self, node: _core.Node, version: int, layout: Layout, memory: memoryview) -> None:
        digest = hashlib.sha256(layout.encoded).hexdigest()[:32]
        self.publication = Publication(
            version, secrets.token_hex(12), digest, layout.manifest_offset
        )
        self.memory, self.is_open = memory, True
        self._manifest = layout.manifest
        self._region = node.expose(region_name(self.publication.id), memory)

    def find(self, name: str, box: _boxes.Box) -> tuple[Array, int] | None:
        """That box of a tensor and its format, if this holds all of it."""
        piece = self._manifest.get(name)
        if not piece or len(box) != len(piece.box) or _boxes.intersection(box, piece.box) != box:
            return None
        whole = array_in(self.memory, piece.offset, _boxes.lengths(piece.box), piece.item_size)
        return _boxes.view(whole, piece.box, box), format_of(piece.dtype)

    def close(self) -> _core.Op[None]:
        self.is_open = False
        return self._region.close()
