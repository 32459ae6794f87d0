"""The helpers for raw memory that NIXL's examples use."""

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_size_t


def malloc_passthru(size: int) -> int:
    return int(_libc.malloc(ctypes.c_size_t(size)))


def free_passthru(address: int) -> None:
    _libc.free(ctypes.c_size_t(address))


def ba_buf(address: int, size: int) -> None:
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    if _libc.memcmp(ctypes.c_size_t(first), ctypes.c_size_t(second), ctypes.c_size_t(size)):
        raise AssertionError(f"the {size} bytes at {first:#x} differ from those at {second:#x}")
