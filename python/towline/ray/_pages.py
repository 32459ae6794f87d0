"""Huge pages, which torch does not ask for. The kernel may decline, and then a read is slower."""

import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25  # From Linux 6.1.

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Whether each large storage that has been offered has also been moved into huge pages.
_collapsed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def prepare_fresh(memory: Tensor) -> None:
    """The faults on small fresh pages would cost several times as much as the copy."""
    if _is_large(memory):
        _madvise(*_whole_pages(memory), mmap.MADV_HUGEPAGE)


def prepare_offered(pieces: Iterable[Tensor], *, read_on_this_host: bool) -> None:
    """Moves storages that are offered again into huge pages, in the background.

    A reader on this host has the kernel pin each page, which for small ones takes about as long as
    the copy. The move costs several reads, and changes no byte.
    """
    ranges = []
    for piece in filter(_is_large, pieces):
        if (storage := piece.untyped_storage()) not in _collapsed:
            _collapsed[storage] = False
        elif read_on_this_host and not _collapsed[storage]:
            _collapsed[storage] = True
            ranges.append(_whole_pages(piece))
    if ranges:
        with contextlib.suppress(RuntimeError):  # No thread could start.
            threading.Thread(target=_collapse, args=[ranges], daemon=True).start()


def _collapse(ranges: list[tuple[int, int]]) -> None:
    for address, size in ranges:
        _madvise(address, size, MADV_COLLAPSE)


def _is_large(memory: Tensor) -> bool:
    return bool(memory.nbytes >= 2 * HUGE_PAGE and memory.is_cpu)


def _whole_pages(memory: Tensor) -> tuple[int, int]:
    lead = -memory.data_ptr() % HUGE_PAGE
    return memory.data_ptr() + lead, (memory.nbytes - lead) // HUGE_PAGE * HUGE_PAGE
