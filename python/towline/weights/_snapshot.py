"""A rank's copy of its state: the tensors, each contiguous, and then their manifest.

The copies that are on a GPU come first, in a region of their own. Offsets run through both regions.

Its memory changes only while its region is closed, and no region's name is used twice. So a read
that succeeds has bytes of this version alone.
"""

import functools
import hashlib
import secrets
from collections.abc import Callable

import numpy as np

from towline import _core
from towline.weights import _boxes, _manifest
from towline.weights._arrays import Array, array_in, format_of, opaque
from towline.weights._concurrency import batches, compute_all, thread_count
from towline.weights._gpu import contiguous_strides
from towline.weights._listing import Publication, gpu_region_name, region_name
from towline.weights._manifest import Manifest, Piece
from towline.weights._state import Tensor

_ALIGNMENT = 64

# Each thread takes several jobs, so that they end together. A cancel waits for one job.
_JOBS_PER_THREAD = 16
_JOB_BYTES_MIN, _JOB_BYTES_MAX = 1 << 20, 256 << 20


class Layout:
    """With `use_gpu`, the contiguous tensors of one GPU get their copies on that GPU."""

    def __init__(self, tensors: list[Tensor], *, use_gpu: bool) -> None:
        # Without those that are empty, or tied to an earlier one.
        distinct = {tensor.identity: tensor for tensor in tensors if tensor.nbytes}
        gpus = {
            key: tensor.gpu.memory
            for key, tensor in distinct.items()
            if use_gpu and tensor.gpu and tensor.gpu.contiguous
        }
        self.gpu = next((memory.device for memory in gpus.values()), 0)
        self._on_gpu: list[tuple[int, _core._Bytes]] = []
        self._on_host: list[Tensor] = []
        offsets: dict[object, int] = {}
        end = 0
        # New GPU memory is not cleared, so peers must find no gaps in it.
        for key in sorted(gpus, key=lambda key: gpus[key].nbytes % _ALIGNMENT != 0):
            if gpus[key].device == self.gpu:
                self._on_gpu.append((end, gpus[key]))
                offsets[key], end = end, end + gpus[key].nbytes
        self.gpu_size = end
        for key, tensor in distinct.items():
            if key not in offsets:
                self._on_host.append(tensor)
                offsets[key], end = end, end + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        self.manifest: Manifest = {}
        for each in tensors:
            offset = offsets.get(each.identity, end)
            layout = each.dtype, each.item_size, each.shape, each.box
            self.manifest[each.name] = Piece(*layout, offset, on_gpu=offset < self.gpu_size)
        self.encoded = _manifest.encode(self.manifest)
        self.manifest_offset, self.size = end, end - self.gpu_size + len(self.encoded)

    async def fill(self, memory: memoryview, on_gpu: _core._Bytes | None) -> None:
        memory[self.manifest_offset - self.gpu_size :] = self.encoded
        share = self.size // (thread_count() * _JOBS_PER_THREAD)
        job_bytes = min(max(share, _JOB_BYTES_MIN), _JOB_BYTES_MAX)
        jobs: list[Callable[[], object]] = []
        copies = []
        if on_gpu:
            jobs += [functools.partial(on_gpu.store, *copy) for copy in self._on_gpu]
        for tensor in self._on_host:
            offset = self.manifest[tensor.name].offset - self.gpu_size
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
    def __init__(
        self,
        node: _core.Node,
        version: int,
        layout: Layout,
        memory: memoryview,
        on_gpu: _core._Bytes | None,
    ) -> None:
        digest = hashlib.sha256(layout.encoded).hexdigest()[:32]
        self.publication = Publication(
            version, secrets.token_hex(12), digest, layout.manifest_offset, on_gpu is not None
        )
        self.memory, self.on_gpu, self.is_open = memory, on_gpu, True
        self.size = layout.gpu_size + layout.size
        self._manifest, self._gpu_size = layout.manifest, layout.gpu_size
        self._regions = [node.expose(region_name(self.publication.id), memory)]
        try:
            if on_gpu:
                self._regions.append(node.expose(gpu_region_name(self.publication.id), on_gpu))
        except BaseException:
            self.close()
            raise

    def find(self, name: str, box: _boxes.Box) -> Piece | None:
        """The piece of that tensor, if it has all of the box."""
        piece = self._manifest.get(name)
        if not piece or len(box) != len(piece.box) or _boxes.intersection(box, piece.box) != box:
            return None
        return piece

    def view(self, piece: Piece, box: _boxes.Box) -> tuple[Array, int]:
        """That box in host memory, and its format. It waits for a copy from the GPU."""
        if self.on_gpu and piece.on_gpu:
            return _download(self.on_gpu, piece, box), format_of(piece.dtype)
        offset = piece.offset - self._gpu_size
        whole = array_in(self.memory, offset, _boxes.lengths(piece.box), piece.item_size)
        return _boxes.view(whole, piece.box, box), format_of(piece.dtype)

    def close(self) -> _core.Op[list[None]]:
        self.is_open = False
        return _core.gather([region.close() for region in self._regions])


def _download(memory: _core._Bytes, piece: Piece, box: _boxes.Box) -> Array:
    strides = contiguous_strides(_boxes.lengths(piece.box), piece.item_size)
    first = last = piece.offset
    for (start, stop), (base, _), stride in zip(box, piece.box, strides, strict=True):
        first, last = first + (start - base) * stride, last + (stop - 1 - base) * stride
    span = np.empty(last + piece.item_size - first, np.uint8)
    memory.fetch_into(first, span.data)
    view: Array = np.ndarray(_boxes.lengths(box), opaque(piece.item_size), span, 0, strides)
    return view if view.nbytes == span.nbytes else view.copy()
