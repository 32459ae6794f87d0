"""Mapped memory, puts and gets."""

import io
import pickle

import numpy as np
import pytest
from ucp._libs import ucx_api
from ucp._libs.utils_test import blocking_flush, blocking_recv, blocking_send
from ucp.exceptions import UCXBaseException, UCXCloseError, UCXError
from ucp_kit import Calls, drive, each_transport, link_child, new_worker  # noqa: F401

from harness import MiB, pattern, same

over_each_transport = pytest.mark.usefixtures("each_transport")


@pytest.fixture
def ctx():
    context = ucx_api.UCXContext()
    yield context
    context.close()


def own_rkey(ctx, handle):
    """The worker is younger than the handle, and connects to itself."""
    worker = ucx_api.UCXWorker(ctx)
    ep = ucx_api.UCXEndpoint.create_from_worker_address(worker, worker.get_address(), True)
    return ep, ep.unpack_rkey(handle.pack_rkey())


def own_memory(ctx, handle):
    ep, rkey = own_rkey(ctx, handle)
    return ep, ucx_api.RemoteMemory(rkey, handle.address, handle.length)


def owner(parent, worker, ep, size):
    """Maps memory after its worker was made, and then makes no call until it is told to."""
    memory = pattern(size)
    handle = worker._context.map(memory)
    parent.tell((handle.pack_rkey(), handle.address))
    while request := parent.hear():
        if request == "unmap":
            handle.close()
        parent.tell(bytes(memory))


def remote_memory(spawn, size):
    worker = new_worker()
    ep, child = link_child(worker, spawn, owner, size)
    packed, address = child.hear()
    return ep, child, ucx_api.RemoteMemory(ep.unpack_rkey(packed), address, size)


@pytest.mark.parametrize("buffer", [b"", bytearray(), b"read-only", np.ones((3, 5), order="F")])
def test_buffer_maps_without_a_worker(ctx, buffer):
    for handle in ctx.map(buffer), ucx_api.UCXMemoryHandle.map(ctx, buffer):
        assert handle.length == memoryview(buffer).nbytes
        assert bytes(handle.pack_rkey())
    if isinstance(buffer, np.ndarray):
        assert handle.address == buffer.ctypes.data


def test_allocated_memory_has_a_key_that_pickles_and_is_a_buffer(ctx):
    handle = ucx_api.UCXMemoryHandle.alloc(ctx, 1024)
    packed = handle.pack_rkey()
    assert handle.length == ctx.alloc(1024).length == 1024
    assert handle.address > 0
    assert bytes(memoryview(pickle.loads(pickle.dumps(packed)))) == bytes(packed)


@over_each_transport
@pytest.mark.parametrize("size", [10, 4 * MiB])
def test_implicit_transfers_are_done_at_once_or_by_a_flush(ctx, size):
    handle = ctx.alloc(size)
    ep, memory = own_memory(ctx, handle)
    if not memory.put_nbi(bytes(pattern(size))):
        blocking_flush(ep)
    if not memory.get_nbi(into := bytearray(size)):
        blocking_flush(ep.worker)
    assert same(into, pattern(size))


@over_each_transport
@pytest.mark.parametrize("size", [10, 4 * MiB])
def test_explicit_transfers_return_like_a_send(ctx, size):
    handle = ctx.alloc(size)
    ep, memory = own_memory(ctx, handle)
    for transfer, buffer in (memory.put_nb, pattern(size)), (memory.get_nb, bytearray(size)):
        request = transfer(buffer, calls := Calls(), (1,), {"two": 2})
        blocking_flush(ep)
        assert calls == ([(request, None, 1, {"two": 2})] if request else [])
    assert same(buffer, pattern(size))


@over_each_transport
def test_small_local_puts_finish_at_once(ctx):
    handle = ctx.map(target := bytearray(1024))
    _, memory = own_memory(ctx, handle)
    for value in range(50):
        assert memory.put_nb(bytes([value]) * 1024, Calls()) is None
        assert target == bytes([value]) * 1024


def test_size_offset_and_base_choose_the_bytes(ctx):
    handle = ctx.map(target := bytearray(b"." * 12))
    ep, rkey = own_rkey(ctx, handle)
    memory = ucx_api.RemoteMemory(rkey, handle.address + 2, 8)
    memory.put_nbi(b"abcd", 2, 1)
    memory.put_nb(b"wxyz", Calls(), None, None, 5, 3)
    blocking_flush(ep)
    assert target == b"...ab..wxy.."
    memory.get_nbi(into := bytearray(b"----"), size=3, offset=4)
    blocking_flush(ep)
    assert into == b".wx-"


@pytest.mark.parametrize("how", [{"offset": 5}, {"offset": -1}, {"size": 2, "offset": 7}])
def test_transfer_out_of_range_is_an_index_error(ctx, how):
    handle = ctx.map(target := bytearray(8))
    _, memory = own_memory(ctx, handle)
    for transfer in memory.put_nbi, memory.get_nbi:
        with pytest.raises(IndexError):
            transfer(bytearray(b"abcd"), **how)
    for transfer in memory.put_nb, memory.get_nb:
        with pytest.raises(IndexError):
            transfer(bytearray(b"abcd"), Calls(), **how)
    assert target == bytes(8)


@pytest.mark.ours
def test_nothing_outside_the_mapping_or_read_only_is_written(ctx):
    handle = ctx.map(memoryview(target := bytearray(8))[:4])
    _, rkey = own_rkey(ctx, handle)
    with pytest.raises(IndexError, match="outside the rkey's memory"):
        ucx_api.RemoteMemory(rkey, handle.address, 8).put_nbi(b"12345")
    handle = ctx.map(memoryview(target).toreadonly())
    with pytest.raises(UCXError, match="read-only"):
        own_memory(ctx, handle)[1].put_nbi(b"1")
    assert target == bytes(8)


@pytest.mark.ours
def test_key_of_closed_or_dropped_memory_and_other_bytes_are_refused(ctx):
    handle = ctx.alloc(8)
    ep, rkey = own_rkey(ctx, handle)
    with pytest.raises(UCXError, match="no packed rkey"):
        ep.unpack_rkey(b"nonsense")
    with pytest.raises(UCXError, match="no mapped memory"):
        ep.unpack_rkey(ctx.alloc(8).pack_rkey())
    handle.close()
    with pytest.raises(UCXError, match="no mapped memory"):
        ucx_api.UCXIO(handle.address, 8, rkey).read(8)
    with pytest.raises(UCXCloseError):
        handle.pack_rkey()


@pytest.mark.ours
@over_each_transport
def test_memory_of_another_process_is_reached_while_it_makes_no_call(spawn):
    ep, child, memory = remote_memory(spawn, 4 * MiB)
    memory.get_nbi(into := bytearray(4 * MiB))
    blocking_flush(ep)
    assert same(into, pattern(4 * MiB))
    memory.put_nbi(pattern(4 * MiB, seed=1))
    ep.close()
    child.tell("show")
    assert same(child.hear(), pattern(4 * MiB, seed=1))


@over_each_transport
def test_fence_puts_a_message_after_a_put(ctx):
    handle = ctx.map(target := bytearray(16 * MiB))
    ep, memory = own_memory(ctx, handle)
    memory.put_nbi(np.ones(16 * MiB, np.uint8))
    ep.worker.fence()
    blocking_send(ep.worker, ep, b"!")
    blocking_recv(ep.worker, ep, bytearray(1))
    assert target[-1] == 1


@pytest.mark.ours
@over_each_transport
@pytest.mark.parametrize("fault", ["unmap", "kill"])
def test_failed_transfer_is_reported_by_its_call_callback_or_flush(spawn, fault):
    ep, child, memory = remote_memory(spawn, MiB)
    if fault == "kill":
        child.kill()
    else:
        child.tell("unmap")
        child.hear()
    with pytest.raises(UCXBaseException):
        memory.put_nbi(bytes(MiB))
        blocking_flush(ep)
    calls = Calls()
    with pytest.raises(UCXBaseException):
        assert memory.get_nb(bytearray(MiB), calls)
        raise drive(ep.worker, lambda: calls)[0][1]


@pytest.mark.ours
@over_each_transport
def test_failed_put_that_no_flush_has_reported_fails_the_close(spawn):
    ep, child, memory = remote_memory(spawn, MiB)
    child.tell("unmap")
    child.hear()
    with pytest.raises(UCXBaseException, match="no mapped memory"):
        memory.put_nbi(bytes(MiB))
        ep.close()


def test_file_reads_back_what_it_wrote_and_stops_at_the_end(ctx):
    handle = ctx.map(target := bytearray(b"." * 10))
    file = ucx_api.UCXIO(handle.address + 1, 8, own_rkey(ctx, handle)[1])
    assert isinstance(file, io.RawIOBase)
    assert [file.write(b"abcde"), file.write(b"fghij"), file.write(b"k")] == [5, 3, 0]
    file.seek(0)
    assert [file.read(2), file.read(), file.read(1)] == [b"ab", b"cdefgh", b""]
    assert target == b".abcdefgh."


def test_seeks_clamp_and_the_end_counts_from_the_position(ctx):
    handle = ctx.alloc(100)
    file = ucx_api.UCXIO(handle.address, 100, own_rkey(ctx, handle)[1])
    moves = [(-5, 0), (500, 0), (40, 0), (10, 1), (-20, 2), (-500, 1), (500, 2)]
    assert [file.seek(*move) for move in moves] == [0, 100, 40, 50, 30, 0, 100]
    assert file.tell() == 100
