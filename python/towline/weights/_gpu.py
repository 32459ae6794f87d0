"""Tensors on a GPU, and their copies from and to host memory."""

import math
import threading
from typing import Any

import numpy as np

from towline import _core
from towline._gpu import GpuBuffer
from towline.weights._arrays import Array, opaque

# Views may interleave, so those with gaps are written one at a time.
_gaps = threading.Lock()


def contiguous_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) * item_size for dim in range(len(shape)))


class GpuTensor:
    """`memory` is all from its first byte to its last. Copies and ops that get that wait for what
    `stream` had queued when this was made."""

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        item_size: int,
        stream: object,
        owner: object,
    ) -> None:
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        self._first = -sum(reach for reach in reaches if reach < 0)
        self._size = sum(map(abs, reaches)) + item_size
        self.memory = _core._Bytes(GpuBuffer(address - self._first, self._size, stream))
        self._shape, self._strides, self._item_size = shape, strides, item_size
        self._owner = owner
        self.contiguous = all(
            length == 1 or stride == usual
            for length, stride, usual in zip(
                shape, strides, contiguous_strides(shape, item_size), strict=True
            )
        )

    def download(self, to: Array) -> None:
        """`to` is contiguous, like the source of upload()."""
        if self.contiguous:
            self.memory.fetch_into(0, _bytes_of(to))
            return
        span, tensor = self._on_host()
        self.memory.fetch_into(0, span)
        _core._copy_arrays([((to, 0), (tensor, 0))])

    def upload(self, source: Array) -> None:
        if self.contiguous:
            self.memory.store(0, _bytes_of(source))
            return
        span, tensor = self._on_host()
        with _gaps:
            if tensor.nbytes < self._size:
                self.memory.fetch_into(0, span)
            _core._copy_arrays([((tensor, 0), (source, 0))])
            self.memory.store(0, span)

    def _on_host(self) -> tuple[Any, Array]:
        """Room for all from its first byte to its last, and the tensor's place in that."""
        span = np.empty(self._size, np.uint8)
        dtype = opaque(self._item_size)
        return span, np.ndarray(self._shape, dtype, span, self._first, self._strides)


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8)
