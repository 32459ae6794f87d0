"""GPU buffers between two nodes of one process, which need neither IPC nor host memory."""

import ctypes
import itertools

import numpy as np
import pytest
from gpu_kit import (
    Interface,
    Memory,
    Stream,
    count,
    driver,
    holds,
    layered,
    on_gpu,
    place,
    stand_in,
    virtual,
    zeros,
)

import towline
from harness import KiB, eventually, only, outcome, pattern

pytestmark = [only("ipc"), pytest.mark.usefixtures("link")]

SIZE = 1536 * KiB
SHAPES = {
    "flat": on_gpu,
    "pieces": lambda array: place("pieces", array),
    "layered": layered,
    "virtual": virtual,
    "other GPU": lambda array: on_gpu(array, device=1),
}


def ways(node):
    return node.stats()["gpu_staged_bytes"], node.stats()["gpu_ipc_bytes"]


def in_child(spawn, test):
    """There the stand-in's counters and settings are the test's alone."""

    def main(parent):
        with towline.Node() as a, towline.Node() as b:
            to_a = b.connect(a.listen().address).wait()
            test(a, a.accept().wait(), to_a)

    spawn(main).join()


def test_messages_reads_and_writes_stay_on_the_gpu(node, pair):
    shapes = itertools.product(["flat", "pieces"], ["flat", "pieces", "layered"])
    for seed, (here, there) in enumerate(shapes):
        pool, buffer = SHAPES[here](zeros(SIZE)), SHAPES[there](pattern(SIZE, seed))
        towline.gather([pair[1].send(buffer), pair[0].recv(pool)]).wait()
        assert holds(pool, pattern(SIZE, seed))
        region = node.expose(str(seed), pool, writable=True)
        remote, halves = pair[1].region(str(seed)).wait(), SIZE // 2
        remote.read(buffer, blocks=[(0, halves, halves), (halves, 0, halves)]).wait()
        remote.write(buffer).wait()
        assert holds(pool, np.roll(pattern(SIZE, seed), halves))
        region.close().wait()
    assert ways(node) == (0, 6 * 3 * SIZE)


@stand_in
def test_bytes_are_copied_once_unless_small_pieces_go_to_another_gpu(spawn):
    def test(node, to_b, to_a):
        for here, there, expected in [
            ("flat", "flat", 1),
            ("layered", "pieces", 1),
            ("virtual", "flat", 1),
            ("virtual", "other GPU", 1),
            ("other GPU", "virtual", 1),
            ("pieces", "other GPU", 2),
            ("other GPU", "pieces", 2),
        ]:
            source, into = SHAPES[here](pattern(SIZE)), SHAPES[there](zeros(SIZE))
            before = count("copied_bytes")
            towline.gather([to_b.send(source), to_a.recv(into)]).wait()
            assert count("copied_bytes") - before == expected * SIZE, (here, there)
            assert holds(into, pattern(SIZE))

    in_child(spawn, test)


def test_copy_waits_for_the_streams_of_both_buffers(pair):
    source, result = on_gpu(zeros(SIZE)), on_gpu(pattern(SIZE))
    into, earlier = on_gpu(pattern(SIZE, 1)), Memory(SIZE)
    towline.gather([pair[0].send(result), pair[1].recv(earlier)]).wait()
    with Stream() as sending:
        sending.copy(source, result)
        with Stream() as receiving:
            receiving.copy(earlier, into)
            sent = pair[0].send(Interface(source, sending))
            received = pair[1].recv(Interface(into, receiving))
            with pytest.raises(TimeoutError):
                received.wait(0.02)
        with pytest.raises(TimeoutError):
            received.wait(0.02)
    towline.gather([sent, received]).wait()
    assert holds(into, pattern(SIZE)) and holds(earlier, pattern(SIZE, 1))


@stand_in
@pytest.mark.parametrize("pieces", [1, 12 * KiB], ids=["one copy", "several kernels"])
@pytest.mark.parametrize("ending", ["cancel", "abort", "region closes"])
def test_source_may_be_freed_as_soon_as_its_transfer_was_cut_short(spawn, ending, pieces):
    """The stand-in crashes, or fails for good, if a copy meets memory that was freed."""

    def test(node, to_b, to_a):
        memory, into = on_gpu(pattern(SIZE)), Memory(SIZE)
        source = [memory[at : at + SIZE // pieces] for at in range(0, SIZE, SIZE // pieces)]
        delay, begun = ctypes.c_long.in_dll(driver(), "stand_in_delay_us"), count("begun")
        delay.value = 300_000
        if ending == "region closes":
            region = node.expose("kv", source)
            taking = to_a.region("kv").wait().read(into)
        else:
            giving, taking = to_b.send(source), to_a.recv(into)
        eventually(lambda: count("begun") > begun, 30)
        if ending == "region closes":
            giving = region.close()
        else:
            giving.cancel() if ending == "cancel" else to_b.close(abort=True)
        failure = outcome(giving)
        del memory, source
        delay.value = 0
        if ending == "cancel" and failure:
            to_b.send(on_gpu(pattern(SIZE))).wait()
        assert outcome(taking) or holds(into, pattern(SIZE))
        assert holds(on_gpu(pattern(8)), pattern(8))

    in_child(spawn, test)
