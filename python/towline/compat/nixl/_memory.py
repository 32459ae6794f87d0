"""This agent's registered memory. Each registration is a writable region."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

import towline
from towline.compat.nixl._descriptors import Rows, nixlRegDList
from towline.compat.nixl._registrations import COLUMNS, NUMBER, Registrations
from towline.compat.nixl._types import DRAM_SEG, VRAM_SEG, nixlBackendError, nixlNotFoundError

_Key = tuple[int, int, int, int]  # The columns of a row, without its number.


@dataclass
class _Registration:
    number: int
    region: towline.Region
    count: int = 0  # The same range may be registered several times.


def _keys(descs: nixlRegDList) -> list[_Key]:
    memory = int(descs.getType())
    return [(memory, device, start, size) for start, size, device in descs._rows.tolist()]


class Memory:
    def __init__(self, node: towline.Node) -> None:
        self._node = node
        self._by_key: dict[_Key, _Registration] = {}
        self.lock = threading.RLock()
        self.table = Registrations()
        self.last_number = 0
        self.gpu_buffers: dict[int, Any] = {}  # By number.

    def register(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        if descs.getType() not in (DRAM_SEG, VRAM_SEG):
            raise nixlNotFoundError(
                f"no plug-in takes {descs.getType().name}: towline moves only DRAM and VRAM"
            )
        if descs.isEmpty():
            raise nixlBackendError("the list has no descriptors: give at least one")
        keys = _keys(descs)
        with self.lock:
            new = [key for key in dict.fromkeys(keys) if key not in self._by_key]
            try:
                for key in new:
                    self._expose(key)
            except BaseException:
                self._close([key for key in new if key in self._by_key])
                raise
            for key in keys:
                self._by_key[key].count += 1
            self.table = self.table.plus(self._rows(new))

    def _expose(self, key: _Key) -> None:
        memory, _, start, size = key
        self.last_number += 1
        try:
            buffer: Any = towline.buffer(start, size)
            on_gpu = not isinstance(buffer, memoryview)
            if memory == VRAM_SEG and size and not on_gpu:
                raise ValueError("it is not in GPU memory. Register host memory as DRAM")
            region = self._node.expose(str(self.last_number), buffer, writable=True)
        except (towline.Error, ValueError) as error:
            raise nixlBackendError(f"cannot register {size} bytes at {start:#x}: {error}") from None
        self._by_key[key] = _Registration(self.last_number, region)
        if on_gpu:
            self.gpu_buffers[self.last_number] = buffer

    def deregister(self, descs: nixlRegDList) -> Rows:
        """All of them, or none. Gives the numbers that have gone, and are out of peers' reach."""
        keys = _keys(descs)
        with self.lock:
            self.rows_of(descs)
            for key in keys:
                self._by_key[key].count -= 1
            unused = [key for key in dict.fromkeys(keys) if self._by_key[key].count <= 0]
            numbers = self._rows(unused)[:, NUMBER]
            self.table = self.table.minus(numbers)
            self._close(unused)
        return numbers

    def _close(self, keys: list[_Key]) -> None:
        gone = [self._by_key.pop(key) for key in keys]
        for registration in gone:
            self.gpu_buffers.pop(registration.number, None)
        towline.gather([registration.region.close() for registration in gone]).wait()

    def _rows(self, keys: list[_Key]) -> Rows:
        rows = [(self._by_key[key].number, *key) for key in keys]
        return np.array(rows, np.int64).reshape(-1, COLUMNS)

    def rows_of(self, descs: nixlRegDList) -> Rows:
        """Of the registrations that are exactly these descriptors. The caller holds the lock."""
        keys = list(dict.fromkeys(_keys(descs)))
        for _, device, start, size in (key for key in keys if key not in self._by_key):
            raise nixlNotFoundError(
                f"{size} bytes at {start:#x} ({descs.getType().name} {device}) are not a "
                "registration: pass what register_memory() gave"
            )
        return self._rows(keys)
