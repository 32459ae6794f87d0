"""GPU arrays and streams that need only the driver, whether that is real or the stand-in."""

import contextlib
import ctypes
import gc
import itertools
import os
import threading
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

import towline
from harness import KiB, pattern
from towline._bench.cuda import Memory, call, driver

every_path = pytest.mark.parametrize("link", ["ipc", "shm", "ring", "tcp", "rdma"], indirect=True)
main_paths = pytest.mark.parametrize("link", ["ipc", "shm", "tcp"], indirect=True)
stand_in = pytest.mark.stand_in

_libc = ctypes.CDLL(None)


def on_gpu(array, device=0):
    memory = Memory(array.nbytes, device)
    memory.store(np.ascontiguousarray(array))
    return memory


def virtual(array, block=0):
    """In what the stand-in takes for a virtual mapping. Without `block`, it cannot be shared."""
    memory = on_gpu(array)
    driver().stand_in_make_virtual(c_void_p(memory.address), c_size_t(block))
    return memory


def place(where, array):
    """The bytes of `array`, in a buffer of that kind."""
    if where == "host":
        return array.copy()
    if where == "gpu":
        return on_gpu(array)
    # Pieces of odd sizes, with gaps between them. In a mixed list, every third is on the host.
    cuts = sorted({0, len(array), *(len(array) * n // 61 + n % 3 for n in range(1, 30))})
    cuts = [cut for cut in cuts if cut <= len(array)]
    bounds = list(itertools.pairwise(cuts))
    spread = np.zeros(len(array) + 5 * len(bounds), np.uint8)
    for n, (start, end) in enumerate(bounds):
        spread[start + 5 * n : end + 5 * n] = array[start:end]
    memory = on_gpu(spread)
    return [
        (spread if where == "mixed" and n % 3 == 1 else memory)[start + 5 * n : end + 5 * n]
        for n, (start, end) in enumerate(bounds)
    ]


def layered(array):
    """In blocks that take turns among three allocations."""
    blocks = array.reshape(-1, KiB)
    layers = [on_gpu(blocks[n::3]) for n in range(3)]
    return [layers[n % 3][n // 3 * KiB : (n // 3 + 1) * KiB] for n in range(len(blocks))]


def fetch(buffer):
    if isinstance(buffer, list):
        return np.concatenate([fetch(piece) for piece in buffer])
    return buffer.fetch() if isinstance(buffer, Memory) else np.frombuffer(buffer, np.uint8)


def holds(buffer, expected):
    return np.array_equal(fetch(buffer), expected.view(np.uint8).reshape(-1))


def zeros(size):
    return np.zeros(size, np.uint8)


def gpu_bytes(node):
    return node.stats()["gpu_staged_bytes"] + node.stats()["gpu_ipc_bytes"]


def count(name):
    """One of the stand-in's counters."""
    return ctypes.c_long.in_dll(driver(), f"stand_in_{name}").value


def set_free_memory(size):
    ctypes.c_long.in_dll(driver(), "stand_in_capacity").value = count("allocated_bytes") + size


def warm_up(peer, other):
    """A real driver may wait for every stream while it allocates, so that is done beforehand."""
    size = 1 << 16 if "TOWLINE_CUDA_LIBRARY" in os.environ else 16 << 20
    other.start(lambda side: side.peer.send(side.peer.recv(Memory(size)).wait().data).wait())
    peer.send(on_gpu(pattern(size))).wait()
    peer.recv(Memory(size)).wait()
    other.hear()


class Stream:
    """A stream that is held up from its start until release(), as if by a long kernel."""

    def __init__(self):
        self.handle, self._gate, self._kept = c_void_p(), ctypes.create_string_buffer(64), []
        _libc.sem_init(self._gate, 0, 0)
        call("cuStreamCreateWithPriority", byref(self.handle), 1, 0)
        call("cuLaunchHostFunc", self.handle, _libc.sem_wait, self._gate)
        self.cuda_stream = self.handle.value
        self._rescue = threading.Timer(60, self.release)  # A test that is stuck behind it fails.
        self._rescue.start()

    def copy(self, to, source):
        self._kept += [to, source]
        addresses = c_void_p(to.address), c_void_p(source.address)
        call("cuMemcpyAsync", *addresses, c_size_t(source.nbytes), self.handle)

    def release(self):
        _libc.sem_post(self._gate)

    def __enter__(self):
        gc.disable()  # To free GPU memory would wait for this stream.
        return self

    def __exit__(self, *_):
        self.release()
        call("cuStreamSynchronize", self.handle)
        gc.enable()
        rescued = self._rescue.finished.is_set()
        self._rescue.cancel()
        assert not rescued, "something waited for the stream"


@contextlib.contextmanager
def filled_late(memory, array):
    """For calls that themselves wait: gives a stream that fills `memory` a moment later."""
    source = on_gpu(array)
    with Stream() as stream:
        stream.copy(memory, source)
        timer = threading.Timer(0.02, stream.release)
        timer.start()
        try:
            yield stream
        finally:
            timer.join()


class Interface:
    """An array with only the CUDA array interface."""

    def __init__(self, memory, stream=None, **changes):
        self.memory = memory
        stream = getattr(stream, "cuda_stream", stream)
        interface = {**memory.__cuda_array_interface__, "stream": stream, **changes}
        self.__cuda_array_interface__ = interface


class Tensor:
    """An array with only DLPack. `shape` makes other views of the bytes, as NumPy would."""

    def __init__(self, memory, stream=None, shape=lambda array: array, kind=2):
        self.memory, self._stream, self._shape, self._kind = memory, stream, shape, kind

    def __dlpack_device__(self):
        return self._kind, self.memory.device

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if self._stream and stream != -1:
            event = c_void_p()
            call("cuEventCreate", byref(event), 2)
            call("cuEventRecord", event, self._stream.handle)
            call("cuStreamWaitEvent", c_void_p(stream or 1), event, 0)
            call("cuEventDestroy_v2", event)
        # NumPy describes the address without touching it, and its device is then put right.
        untouched = (ctypes.c_uint8 * self.memory.nbytes).from_address(self.memory.address)
        untouched.memory = self.memory
        capsule = self._shape(np.frombuffer(untouched, np.uint8)).__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


class Both(Tensor):
    """An array with both protocols, as CuPy's are."""

    def __init__(self, memory, stream=None, **changes):
        super().__init__(memory, stream)
        self.__cuda_array_interface__ = Interface(
            memory, stream or 1, **changes
        ).__cuda_array_interface__


def raw(memory, stream=None):
    return towline.buffer(memory.address, memory.nbytes, stream=stream)


each_protocol = pytest.mark.parametrize("wrap", [Interface, Tensor, Both, raw])
