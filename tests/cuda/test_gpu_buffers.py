"""What counts as a GPU buffer, what is refused, and that the stand-in is as strict as it claims."""

import ctypes
import gc
import importlib.util
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from gpu_kit import (
    Both,
    Interface,
    Memory,
    Stream,
    Tensor,
    count,
    each_protocol,
    filled_late,
    holds,
    on_gpu,
    raw,
    stand_in,
    zeros,
)

import towline
from harness import LARGE, only, pattern, ucx
from harness.system import loaded

pytestmark = only("shm")


def self_connected():
    node = towline.Node()
    return node.connect(node.listen().address).wait(), node.accept().wait()


@each_protocol
def test_each_protocol_sends_and_receives(pair, wrap):
    source, into = on_gpu(pattern(1000)), Memory(1000)
    pair[0].send(wrap(source)).wait()
    assert pair[1].recv(wrap(into)).wait().size == 1000
    assert holds(into, pattern(1000))


@pytest.mark.parametrize(
    ("wrap", "changes", "start", "size"),
    [
        (Interface, {"shape": (4, 5), "typestr": "<f4"}, 0, 80),
        (Interface, {"shape": (4, 1, 5), "typestr": "<i2", "strides": (10, 99, 2)}, 0, 40),
        (Interface, {"shape": (), "typestr": "<c16", "version": 2}, 0, 16),
        (Interface, {"shape": (3,), "typestr": "|V2"}, 0, 6),
        (Interface, {"shape": (0, 3), "data": (0, False)}, 0, 0),
        (Tensor, {"shape": lambda array: array[16:].view(np.float32).reshape(3, 7)}, 16, 84),
        (Tensor, {"shape": lambda array: array[:0]}, 0, 0),
        (Tensor, {"kind": 13}, 0, 100),
    ],
)
def test_shape_and_type_give_the_size(pair, wrap, changes, start, size):
    pair[0].send(wrap(on_gpu(pattern(100)), **changes)).wait()
    assert bytes(pair[1].recv().wait().data) == bytes(pattern(100)[start : start + size])


@pytest.mark.parametrize(
    ("wrap", "changes", "error", "text"),
    [
        (Interface, {"shape": (10,), "strides": (2,)}, ValueError, "not C-contiguous"),
        (Interface, {"shape": (2, 5), "strides": (1, 2)}, ValueError, "not C-contiguous"),
        (Interface, {"typestr": "|O"}, ValueError, "holds objects"),
        (Interface, {"mask": object()}, ValueError, "mask"),
        (Interface, {"stream": 0}, ValueError, "stream 0"),
        (Interface, {"shape": (-1,)}, ValueError, "no array of shape"),
        (Interface, {"data": (0, False)}, ValueError, "no array of shape"),
        (Interface, {"data": None}, ValueError, "is of no use"),
        (Interface, {"data": (0x1000, False)}, ValueError, "knows of none at 0x1000"),
        (Tensor, {"shape": lambda array: array[::2]}, ValueError, "not C-contiguous"),
        (Tensor, {"kind": 10}, towline.Unsupported, "only host and CUDA memory"),
    ],
)
def test_wrong_buffer_is_refused_at_the_call(pair, wrap, changes, error, text):
    wrong = wrap(Memory(100), **changes)
    for buffer in wrong, [b"x", Memory(8), wrong]:
        with pytest.raises(error, match=text):
            pair[0].send(buffer)


def test_read_only_array_is_sent_and_not_received_into(pair):
    memory = on_gpu(pattern(8))
    array = Interface(memory, data=(memory.address, True))
    pair[0].send(array).wait()
    with pytest.raises(ValueError, match="read-only"):
        pair[1].recv(array)


def test_raw_address_is_found_to_be_on_the_gpu_or_not(link):
    memory, array = Memory(8), zeros(8)
    assert len(raw(memory)) == 8 and hasattr(raw(memory), "__cuda_array_interface__")
    assert isinstance(towline.buffer(array.ctypes.data, 8), memoryview)
    with pytest.raises(TypeError, match="stream must be"):
        raw(memory, "main")


def test_op_keeps_its_array_and_then_lets_go(pair):
    array = Interface(on_gpu(pattern(LARGE)))
    alive, sent = weakref.ref(array), pair[0].send(array)
    del array
    gc.collect()
    assert alive() and holds(np.asarray(pair[1].recv().wait().data), pattern(LARGE))
    sent.wait()
    assert not alive()


@stand_in
def test_list_takes_one_event_and_frees_it(link, spawn):
    def send(parent):
        memory, (peer, _) = on_gpu(pattern(LARGE)), self_connected()
        pieces = [memory[at : at + 100] for at in range(0, 100_000, 200)]
        peer.send(pieces[0]).wait()
        before = count("events")
        sent = peer.send(pieces, tag=1)
        assert count("events") == before + 1
        sent.cancel()
        with pytest.raises(towline.Cancelled):
            sent.wait()
        assert count("events") == before

    spawn(send).join()  # In this process, what earlier tests have left frees events at any time.


@stand_in
def test_buffers_may_be_on_any_gpu_but_a_list_on_one(pair):
    first, second = on_gpu(pattern(LARGE), 0), Memory(LARGE, 1)
    towline.gather([pair[0].send(first), pair[1].recv(second)]).wait()
    assert holds(second, pattern(LARGE))
    with pytest.raises(towline.Unsupported, match="GPUs 0 and 1: make one buffer for each"):
        pair[0].send([first, second])


@pytest.mark.parametrize(
    ("library", "text"), [("/no/libcuda.so", "cannot be loaded"), ("libm.so.6", "lacks a function")]
)
def test_without_a_driver_gpu_memory_is_unsupported(link, spawn, library, text):
    def send(parent):
        nowhere = Memory(8, within=(type("At", (), {"address": 0x1000}), 0))
        peer, _ = self_connected()
        for buffer in nowhere, Tensor(nowhere):
            with pytest.raises(towline.Unsupported, match=f"{text}.*copy the buffer to the host"):
                peer.send(buffer)
        peer.send(nowhere[:0]).wait()

    spawn(send, env={"TOWLINE_CUDA_LIBRARY": library}).join()


@stand_in
@pytest.mark.parametrize(
    ("lack", "text"), [("gpu", "CUDA_ERROR_NO_DEVICE"), ("eager-streams", "CUDA graph")]
)
def test_unusable_gpu_is_unsupported(link, spawn, lack, text):
    def send(parent):
        memory = Memory(8)
        os.environ["STAND_IN_LACKS"] = lack
        with pytest.raises(towline.Unsupported, match=text):
            self_connected()[0].send(memory)

    spawn(send).join()


def test_forked_child_is_told_to_spawn(link, spawn):
    def fork(parent):
        memory = Memory(8)
        self_connected()[0].send(memory).wait()
        if not (child := os.fork()):
            try:
                self_connected()[0].send(memory)
            except towline.Unsupported as error:
                os._exit("spawn" not in str(error))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    spawn(fork).join()


def test_child_forked_before_any_use_of_the_gpu_may_use_it(link, spawn):
    def fork(parent):
        ctypes.CDLL(os.environ.get("TOWLINE_CUDA_LIBRARY", "libcuda.so.1"))
        assert isinstance(towline.buffer(id(parent), 8), memoryview)
        if not (child := os.fork()):
            try:
                memory = Memory(8)
                self_connected()[0].send(raw(memory)).wait()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    spawn(fork).join()


@stand_in
def test_child_forked_while_the_driver_loads_may_use_it(link, spawn, tmp_path):
    def load():
        with pytest.raises(towline.Unsupported):
            towline._core._allocate_on_gpu(0, 1, 0)

    def fork(parent):
        real = os.environ["TOWLINE_CUDA_LIBRARY"]
        os.environ["TOWLINE_CUDA_LIBRARY"] = str(slow)
        (loading := threading.Thread(target=load)).start()
        with slow.open("w"):
            if not (child := os.fork()):
                try:
                    signal.alarm(30)
                    os.environ["TOWLINE_CUDA_LIBRARY"] = real
                    towline._core._allocate_on_gpu(0, 1, 0)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
        loading.join()

    os.mkfifo(slow := tmp_path / "libcuda.so.1")
    spawn(fork).join()


def test_copy_from_a_gpu_stops_at_the_end_of_a_shorter_host_buffer(link):
    host = zeros(4096)
    towline._core._Bytes(host[:8]).store(0, on_gpu(pattern(4096)))
    assert np.array_equal(host[:8], pattern(4096)[:8]) and not host[8:].any()


@stand_in
def test_stand_in_faults_the_cpu_and_keeps_streams_apart(link, spawn):
    def touch(parent):
        memory = Memory(8)
        if not (child := os.fork()):
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            ctypes.string_at(memory.address, 8)
            os._exit(0)
        assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV

    spawn(touch).join()
    memory = on_gpu(zeros(8))
    with Stream() as stream:
        stream.copy(memory, on_gpu(pattern(8)))
        assert holds(memory, zeros(8))
    assert holds(memory, pattern(8))


@pytest.mark.parametrize("wrap", [Interface, Both])
def test_array_that_its_interface_calls_read_only_is_sent_but_never_written(node, pair, wrap):
    memory = on_gpu(pattern(100))
    fixed = wrap(memory, data=(memory.address, True))
    pair[0].send(fixed).wait()
    with pytest.raises(ValueError, match="read-only"):
        pair[1].recv(fixed)
    with pytest.raises(ValueError, match="read-only"):
        node.expose("fixed", fixed, writable=True)
    assert holds(pair[1].recv().wait().data, pattern(100))


@stand_in
def test_array_follows_a_stream_of_another_gpu(pair):
    """CuPy names the current device's stream for an array on any device."""
    source = on_gpu(zeros(100), device=1)
    with filled_late(source, pattern(100)) as stream:
        pair[0].send(Both(source, stream)).wait()
    assert holds(pair[1].recv().wait().data, pattern(100))


@stand_in
def test_ucx_starts_no_cuda(link, spawn, tmp_path):
    def connect(parent):
        driver = ctypes.CDLL(os.environ["TOWLINE_CUDA_LIBRARY"])
        with towline.Node() as a, towline.Node() as b:
            b.connect(a.listen().address).wait()
        return bool(loaded("libucp")), ctypes.c_long.in_dll(driver, "stand_in_inits").value

    if not importlib.util.find_spec("libucx"):
        pytest.skip("needs the package libucx-cu12, whose UCX has CUDA")
    options = ucx.stand_in_ports(tmp_path)
    options["env"]["TOWLINE_UCX_LIBRARY"] = ucx.wheel_library()
    assert spawn(connect, **options).join() == (True, 0)
