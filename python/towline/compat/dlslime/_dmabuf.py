"""A DMA-BUF, mapped into this process.

DLSlime hands the descriptor to the network card. towline reaches memory by its address, so it needs
an exporter that allows mmap().
"""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
import weakref

# From linux/dma-buf.h.
_IOCTL_SYNC = 0x40086200
_SYNC_RW, _SYNC_START, _SYNC_END = 3, 0, 4


def check_range(fd: int, offset: int, length: int, iova: int) -> None:
    if min(fd, offset, iova) < 0 or length <= 0:
        raise ValueError(
            "a DMA-BUF's fd, offset and iova must not be negative, and its length must be "
            f"positive: they are {fd}, {offset}, {iova} and {length}"
        )
    if (offset - iova) % mmap.PAGESIZE:
        raise ValueError(
            f"the offset {offset:#x} and the iova {iova:#x} must have the same host-page offset"
        )


def map_range(fd: int, offset: int, length: int) -> memoryview:
    """The mapping lasts as long as any view of it. The caller may close `fd` at once.

    Peers reach the memory at any moment and without Python, so the exporter is told of one access
    by the CPU, which lasts as long as the mapping.
    """
    with contextlib.ExitStack() as undo:
        try:
            undo.callback(os.close, own := os.dup(fd))
            mapping = undo.enter_context(mmap.mmap(own, offset + length))
            _sync(own, _SYNC_START)
        except (OSError, ValueError, OverflowError) as error:
            raise RuntimeError(
                f"cannot map {length} bytes at offset {offset} of the DMA-BUF {fd}: {error}. It "
                "must be open for reading and writing, hold that range, and come from an exporter "
                "that allows mmap(). For GPU memory, pass its CUDA address to "
                "register_memory_region()"
            ) from error
        undo.pop_all()
    weakref.finalize(mapping, _release, own).atexit = False
    # Some exporters, such as Linux 6.1's vgem, resolve a page fault by its distance from the start
    # of the mapping alone. So the mapping starts at 0, and each page is touched now, before a
    # registration for RDMA can split it.
    _ = mapping[offset - offset % mmap.PAGESIZE :: mmap.PAGESIZE]
    return memoryview(mapping)[offset:]


def _sync(fd: int, phase: int) -> None:
    while True:
        try:
            fcntl.ioctl(fd, _IOCTL_SYNC, struct.pack("Q", _SYNC_RW | phase))
            return
        except OSError as error:
            if error.errno == errno.ENOTTY:  # Plain shared memory, such as a memfd, needs none.
                return
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                raise


def _release(fd: int) -> None:
    try:
        _sync(fd, _SYNC_END)
    finally:
        os.close(fd)
