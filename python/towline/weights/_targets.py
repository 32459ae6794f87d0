"""The memory that a pull fills.

That is a tensor's own, or else a contiguous mirror of it in host memory, which is copied to the
tensor at the end. Mirrors are kept from pull to pull, so patches apply to them.
"""

import functools
from collections.abc import Callable, Container, Mapping

import numpy as np

from towline import _core
from towline.weights import _boxes
from towline.weights._arrays import Array, format_of, opaque
from towline.weights._concurrency import compute_all
from towline.weights._manifest import Manifest, Piece
from towline.weights._plan import Part, Want
from towline.weights._state import Tensor


def want_of(tensor: Tensor) -> Want:
    return Want(tensor.name, tensor.dtype, tensor.item_size, tensor.shape, tensor.box)


def untie(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those to fill, sorted by name, and the others. Of tied ones the last counts, as in torch."""
    last = {tensor.identity: tensor for tensor in tensors}
    aliases = [tensor for tensor in tensors if last[tensor.identity] is not tensor]
    return sorted(last.values(), key=lambda tensor: tensor.name), aliases


def is_filled_on_gpu(tensor: Tensor, on_gpus: Container[str]) -> bool:
    return bool(tensor.gpu and tensor.gpu.contiguous) and tensor.name in on_gpus


class Targets:
    def __init__(
        self,
        tensors: list[Tensor],
        old_mirrors: Mapping[Want, Array],
        *,
        contiguous: bool,
        on_gpus: Container[str],
    ) -> None:
        """With `contiguous`, every array here is, so that other replicas can read it. The
        contiguous GPU tensors among `on_gpus` get no array."""
        self.tensors = {tensor.name: tensor for tensor in tensors if tensor.nbytes}
        self.arrays: dict[str, Array] = {}
        self.mirrors: dict[Want, Array] = {}
        self.on_gpus: dict[str, _core._Bytes] = {}
        self._fresh: list[Tensor] = []  # Those whose mirrors are new.
        for name, tensor in self.tensors.items():
            if tensor.gpu and is_filled_on_gpu(tensor, on_gpus):
                self.on_gpus[name] = tensor.gpu.memory
                continue
            array = tensor.array
            if array is None or (contiguous and not array.flags.c_contiguous):
                array = old_mirrors.get(want := want_of(tensor))
                if array is None:
                    array = np.zeros(tensor.local_shape, opaque(tensor.item_size))
                    self._fresh.append(tensor)
                self.mirrors[want] = array
            self.arrays[name] = array

    async def download(self, names: Container[str]) -> None:
        """Fills the new mirrors of those GPU tensors, so that patches apply to them."""
        await compute_all(
            functools.partial(tensor.gpu.download, self.arrays[tensor.name])
            for tensor in self._fresh
            if tensor.gpu and tensor.name in names
        )

    def view(self, part: Part) -> tuple[Array, int]:
        """Its memory and its format."""
        tensor = self.tensors[part.name]
        return _boxes.view(self.arrays[part.name], tensor.box, part.box), format_of(tensor.dtype)

    def manifest(self) -> Manifest:
        """That of the arrays as one region."""
        manifest, offset = {}, 0
        for name, each in self.tensors.items():
            manifest[name] = Piece(each.dtype, each.item_size, each.shape, each.box, offset)
            offset += each.nbytes
        return manifest

    async def finish(self, copies: list[tuple[str, str]]) -> None:
        """Fills the tensors that are copies of others, and then those that have mirrors."""
        await compute_all(functools.partial(self._copy_tied, *names) for names in copies)
        jobs: list[Callable[[], object]] = []
        for want, mirror in self.mirrors.items():
            tensor = self.tensors[want.name]
            if tensor.gpu:
                jobs.append(functools.partial(tensor.gpu.upload, mirror))
            else:
                jobs.append(_copy(tensor.array, mirror))
        await compute_all(jobs)

    def _copy_tied(self, to: str, source: str) -> None:
        if to in self.on_gpus and source in self.on_gpus:
            self.on_gpus[to].store(0, self.on_gpus[source])
            return
        tensor = self.tensors[source]
        if (array := self.arrays.get(source)) is None:
            assert tensor.gpu
            tensor.gpu.download(array := np.empty(tensor.local_shape, opaque(tensor.item_size)))
        if to in self.on_gpus:
            self.on_gpus[to].store(0, np.ascontiguousarray(array))
        else:
            _copy(self.arrays[to], array)()


def _copy(to: Array | None, source: Array) -> Callable[[], object]:
    return functools.partial(_core._copy_arrays, [((to, 0), (source, 0))])
