"""DMA-BUF regions. A memfd stands in for the buffer, since a real exporter needs a device."""

import ctypes
import mmap
import os
import resource

import pytest
from dlslime import RDMAContext, RDMAEndpoint, RDMAMemoryPool
from dlslime_kit import agents, memory, new_agent, register, url  # noqa: F401

from harness import MiB, eventually, pattern, same

pytestmark = pytest.mark.ours

SIZE = MiB
IOVA = 0xFFFF_8000_0000_0000  # No process has memory at that address.
MEMFD_SECRET = 447  # The number of that system call.


def new_buffer():
    """Like most DMA-BUFs, a secret memfd has pages that the kernel cannot pin for another process.

    It needs Linux 6.5 and room to lock it. A plain memfd serves elsewhere.
    """
    has_room = not 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 4 * SIZE
    if not has_room or (fd := ctypes.CDLL(None).syscall(MEMFD_SECRET, 0)) < 0:
        fd = os.memfd_create("exported")
    os.ftruncate(fd, SIZE)
    return fd


class Exported:
    """`fd` is a descriptor of a buffer whose bytes begin as pattern(SIZE)."""

    def __init__(self):
        self.file = new_buffer()
        self.fd, self._stat = os.dup(self.file), os.fstat(self.file)
        with mmap.mmap(self.file, SIZE) as mapping:
            mapping[:] = bytes(pattern(SIZE))

    def content(self):
        with mmap.mmap(self.file, SIZE) as mapping:
            return mapping[:]

    def close_fd(self):
        os.close(self.fd)
        self.fd = None

    def is_held(self):
        """Whether the process has a descriptor or a mapping of it, besides the test's own."""
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {self.file, self.fd}:
            try:
                if os.path.samestat(os.fstat(fd), self._stat):
                    return True
            except OSError:
                continue
        device = f"{os.major(self._stat.st_dev):02x}:{os.minor(self._stat.st_dev):02x}"
        with open("/proc/self/maps") as maps:
            return [device, str(self._stat.st_ino)] in [line.split()[3:5] for line in maps]

    def close(self):
        for fd in {self.file, self.fd} - {None}:
            os.close(fd)


@pytest.fixture
def exported(link):
    yield (exported := Exported())
    exported.close()


@pytest.mark.parametrize("length", [100, SIZE * 3 // 4])
def test_another_process_reads_and_writes_the_range_after_its_fd_is_closed(link, spawn, length):
    offset = mmap.PAGESIZE + 24

    def own(parent):
        endpoint, exported = RDMAEndpoint(), Exported()
        endpoint.get_pool().register_dmabuf_memory_region(
            exported.fd, offset, length, IOVA + 24, "kv"
        )
        exported.close_fd()
        parent.tell(endpoint.endpoint_info())
        parent.hear()
        endpoint.shutdown()
        return exported.content()

    child, endpoint = spawn(own), RDMAEndpoint()
    endpoint.connect(info := child.hear())
    entry = info["mr_info"]["kv"]
    assert (entry["addr"], entry["length"]) == (IOVA + 24, length)
    local, here = register(endpoint, "local", length)
    row = here, endpoint.register_remote_memory_region("kv", entry), 0, 0, length
    assert endpoint.read([row]).wait() == 0
    assert same(local, pattern(SIZE)[offset : offset + length])
    local[:] = pattern(length, 1)
    assert endpoint.write([row]).wait() == 0
    with pytest.raises(RuntimeError, match="out of range"):
        endpoint.read([(*row[:2], 1, 0, length)])
    child.tell()
    expected = pattern(SIZE).copy()
    expected[offset : offset + length] = local
    assert same(child.join(), expected)
    endpoint.shutdown()


@pytest.mark.parametrize("length", [100, SIZE * 3 // 4])
def test_range_is_the_local_side_of_transfers_with_another_process(exported, spawn, length):
    def own(parent):
        endpoint = RDMAEndpoint()
        array, _ = register(endpoint, "kv", bytes(pattern(2 * length, 1)))
        parent.tell(endpoint.endpoint_info())
        parent.hear()
        endpoint.shutdown()
        return array

    child, endpoint = spawn(own), RDMAEndpoint()
    endpoint.connect(info := child.hear())
    here = endpoint.get_pool().register_dmabuf_memory_region(exported.fd, 8, length, IOVA + 8)
    there = endpoint.register_remote_memory_region("kv", info["mr_info"]["kv"])
    endpoint.write([(here, there, length, 0, length)])
    read = endpoint.read([(here, there, 0, 0, length)])
    # The read may still be queued behind the write. It keeps the memory mapped.
    assert endpoint.get_pool().unregister_memory_region(here) == 0
    assert read.wait() == 0
    assert same(exported.content()[8 : 8 + length], pattern(2 * length, 1)[:length])
    child.tell()
    assert same(child.join()[length:], pattern(SIZE)[8 : 8 + length])
    endpoint.shutdown()


@pytest.mark.parametrize("how", ["unregister", "shutdown"])
def test_agent_holds_the_buffer_until_it_lets_go_of_the_region(exported, agents, how):  # noqa: F811
    a, b = agents
    handle = a.register_dmabuf_memory_region("kv", exported.fd, 0, SIZE, IOVA)
    assert a.get_handle("kv") == handle
    for name in "kv", "":
        with pytest.raises(ValueError, match=r"already registered|empty"):
            a.register_dmabuf_memory_region(name, exported.fd, 0, SIZE, IOVA)
    local, _ = register(b, "kv", 16)
    assert b.read("a", [("kv", 0, 5, 16)]).wait() == 0
    assert same(local, pattern(SIZE)[5:21])
    assert b.get_mr_info("a", "kv")["addr"] == IOVA
    assert exported.is_held()
    a.unregister_memory_region("kv") if how == "unregister" else a.shutdown()
    eventually(lambda: not exported.is_held())
    os.fstat(exported.fd)  # The caller's descriptor is still open.


def test_iova_is_not_taken_for_an_address_of_the_process(exported):
    pool, address = RDMAMemoryPool(RDMAContext()), 1 << 40
    handle = pool.register_dmabuf_memory_region(exported.fd, 0, 64, address, name="kv")
    assert pool.register_dmabuf_memory_region(exported.fd, 0, 32, address, "kv") == handle
    for length, iova in (128, address), (64, IOVA):
        with pytest.raises(ValueError, match="different range"):
            pool.register_dmabuf_memory_region(exported.fd, 0, length, iova, "kv")
    assert pool.register_memory_region(address, 64, "kv") == -1
    assert pool.register_memory_region(address, 64, "plain") not in (-1, handle)


def test_bad_range_is_refused_and_nothing_is_kept(exported):
    pool, fd = RDMAMemoryPool(RDMAContext()), exported.fd
    for arguments in (-1, 0, 8, 0), (fd, -8, 8, 0), (fd, 0, 0, 0), (fd, 0, 8, -8), (fd, 8, 8, 0):
        with pytest.raises(ValueError, match=r"negative|host-page offset"):
            pool.register_dmabuf_memory_region(*arguments, "kv")
    for offset, length in (0, SIZE + 1), (SIZE, 1), (0, 1 << 70):
        with pytest.raises(RuntimeError, match="hold that range"):
            pool.register_dmabuf_memory_region(fd, offset, length, 0, "kv")
    assert not pool.mr_info()
    assert not exported.is_held()


def test_exporter_without_mmap_is_refused_with_the_cure():
    fd = os.eventfd(0)
    with pytest.raises(RuntimeError, match=r"allows mmap.*CUDA address"):
        RDMAMemoryPool(RDMAContext()).register_dmabuf_memory_region(fd, 0, 8, 0)
    os.close(fd)
