"""Large messages out of `node.allocate` memory, which the receiver maps."""

import ctypes
import gc

import numpy as np
import pytest

import towline
from harness import MiB, eventually, mapped_allocations, only, outcome, pattern, same

pytestmark = only("shm")

SIZE = 8 * MiB
PROT_NONE = 0


def allocate(side, size):
    side.memory = np.frombuffer(side.node.allocate(size), np.uint8)
    side.memory[:] = pattern(size)


def test_parts_of_an_allocation_arrive_exactly_and_leave_no_mapping(connected):
    parts = [slice(0, SIZE - 1), slice(0, SIZE), slice(4099, SIZE + 5000), slice(-SIZE - 1, None)]

    def send(side):
        towline.gather([side.peer.send(side.memory[part]) for part in parts]).wait()

    peer, other = connected()
    other.run(allocate, 2 * SIZE)
    gc.collect()
    before, whole = mapped_allocations(), pattern(2 * SIZE)
    intos = [np.zeros(len(whole[part]) + 2, np.uint8) for part in parts]
    ops = [peer.recv([into[1:70_001], into[70_001:-1]]) for into in intos]
    other.run(send)
    towline.gather(ops).wait()
    for part, into in zip(parts, intos, strict=True):
        assert same(into[1:-1], whole[part]) and into[0] == into[-1] == 0
    eventually(lambda: mapped_allocations() <= before)


def test_the_receiver_reads_an_allocation_through_a_mapping_of_its_own(connected):
    def send_what_the_kernel_cannot_read(side):
        address = ctypes.c_void_p(side.memory.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, SIZE, PROT_NONE) == 0
        side.peer.send(side.memory).wait()

    peer, other = connected()
    other.run(allocate, SIZE)
    op = peer.recv()
    other.run(send_what_the_kernel_cannot_read)
    assert same(np.frombuffer(op.wait().data, np.uint8), pattern(SIZE))


@pytest.mark.parametrize("ending", ["cancel", "abort", "kill"])
def test_a_transfer_that_is_cut_short_leaves_no_mapping(connected, ending):
    def send(side):
        side.sent = [side.peer.send(side.memory) for _ in range(500)]

    peer, other = connected()
    other.run(allocate, 4 * SIZE)
    other.run(send)
    gc.collect()
    before, into = mapped_allocations(), np.zeros(4 * SIZE, np.uint8)
    ops = [peer.recv(into) for _ in range(500)]
    eventually(lambda: mapped_allocations() > before or ops[-1].done())
    if ending == "cancel":
        for op in reversed(ops):
            op.cancel()
    elif ending == "abort":
        peer.close(abort=True).wait()
    else:
        other.kill()
    for op in ops:
        assert outcome(op) in (None, towline.Cancelled, towline.Closed, towline.PeerLost)
    eventually(lambda: mapped_allocations() <= before)
