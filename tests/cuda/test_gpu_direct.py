"""GPUDirect, over Soft-RoCE. The stand-in does what nvidia_peermem would, and the processor faults
on its memory: so bytes that arrive were moved by verbs."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gpu_kit import Memory, count, holds, on_gpu, place, stand_in, zeros

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern
from harness.verbs import PACKET, counting, registrations, ucx_minor

pytestmark = [only("rdma"), stand_in, pytest.mark.newer_ucx, pytest.mark.usefixtures("link")]

SIZE = 5 * MiB
STAGED, DIRECT = (SIZE, 0), (0, SIZE)


@pytest.fixture
def peer_memory():
    """The file by which UCX knows of the kernel's module."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/sys/kernel/mm"], check=True)
    folder = Path("/sys/kernel/mm/memory_peers/nv_mem")
    folder.mkdir(parents=True)
    (folder / "version").write_text("1.0\n")
    yield
    subprocess.run(["umount", "/sys/kernel/mm"], check=True)


@pytest.fixture
def hosts(remote):
    def come_before_verbs(_):
        ctypes.CDLL(os.environ["TOWLINE_CUDA_LIBRARY"], os.RTLD_GLOBAL)

    def connect(side, address):
        side.peer = side.node.connect(address).wait()

    def hosts(*lacks, transports="rdma,cuda"):
        sides = [remote(env={"STAND_IN_LACKS": lack}, transports=transports) for lack in lacks]
        for side in sides:
            side.run(come_before_verbs)
        sides[1].run(connect, sides[0].run(lambda side: side.node.listen().address))
        sides[0].run(lambda side: setattr(side, "peer", side.node.accept().wait()))
        return sides

    return hosts


@pytest.fixture
def capable(peer_memory, hosts):
    def capable(*lacks, **options):
        sides = hosts(*lacks, **options)
        if sides[0].run(lambda _: ucx_minor()) < 16:
            pytest.skip("GPUDirect needs UCX 1.16: name one in TOWLINE_UCX_LIBRARY")
        return sides

    return capable


def ways(side):
    return tuple(side.node.stats()[f"gpu_{way}_bytes"] for way in ("staged", "direct"))


def move(sender, receiver, source="gpu", into="gpu", size=SIZE):
    """Gives the bytes that each side has staged, and moved directly."""

    def send(side):
        side.peer.send(place(source, pattern(size))).wait()

    def receive(side):
        side.peer.recv(buffer := place(into, zeros(size))).wait()
        assert holds(buffer, pattern(size))

    before = np.array([sender.run(ways), receiver.run(ways)])
    with counting() as sent:
        sender.start(send)
        receiver.run(receive)
        sender.hear()
    assert sent["rxe0"] >= size // PACKET
    # A sender counts a staged chunk once UCX has let go of it, which may be after the send's end.
    eventually(lambda: sum(sender.run(ways)) - before[0].sum() >= size)
    return list(map(tuple, [sender.run(ways), receiver.run(ways)] - before))


@pytest.mark.parametrize("transports", ["rdma,cuda", "tcp,rdma,cuda"])
def test_cards_move_messages_between_gpus(capable, transports):
    sides = capable("", "", transports=transports)
    assert move(*sides) == move(*sides[::-1], "pieces", "pieces") == [DIRECT, DIRECT]
    assert move(*sides, size=2 * MiB + 9) == [(9, 2 * MiB)] * 2
    assert move(*sides, size=32 * KiB + 1) == [(0, 32 * KiB + 1)] * 2
    assert move(*sides, "mixed", "gpu") == [STAGED, STAGED]
    assert move(*sides, "gpu", "host") == [STAGED, (0, 0)]


def test_scattered_blocks_take_few_calls_and_no_more_keys(capable):
    def read(side):
        order = np.random.default_rng(0).permutation(SIZE // KiB)
        blocks = np.stack([np.arange(len(order)), order, np.ones_like(order)], axis=1) * KiB
        kv, into, before = side.peer.region("kv").wait(), Memory(SIZE), count("calls")
        kv.read(into, blocks=blocks).wait()
        assert count("calls") - before < 100
        assert holds(into, pattern(SIZE).reshape(-1, KiB)[order])
        kv.write(into, blocks=blocks).wait()

    owner, reader = capable("", "")
    owner.run(lambda side: side.node.expose("kv", on_gpu(pattern(SIZE)), writable=True) and None)
    for _ in range(3):
        reader.run(read)
    assert reader.run(ways) == (0, 6 * SIZE)
    assert 1 <= list(registrations(reader.pid).values()).count(2 * MiB) <= 4


def test_card_that_cannot_reach_its_gpu_uses_host_memory(capable):
    able, unable = capable("", "peer-memory")
    assert move(able, unable) == [DIRECT, STAGED]
    assert move(unable, able) == [STAGED, STAGED]


def test_without_the_kernels_module_bytes_are_staged(hosts):
    assert move(*hosts("peer-memory", "peer-memory")) == [STAGED, STAGED]


def test_without_cuda_among_the_transports_bytes_are_staged(peer_memory, hosts):
    assert move(*hosts("", "", transports="rdma")) == [STAGED, STAGED]


@pytest.mark.parametrize("dies", [0, 1], ids=["sender", "receiver"])
def test_death_in_mid_transfer_ends_the_other_side(capable, dies):
    sides = capable("", "")
    sides[0].run(lambda side: setattr(side, "op", side.peer.send(Memory(256 * MiB))))
    sides[1].run(lambda side: setattr(side, "op", side.peer.recv(Memory(256 * MiB))))
    sides[1].run(lambda side: eventually(lambda: ways(side)[1]))
    sides[dies].kill()
    assert sides[1 - dies].run(lambda side: outcome(side.op)) is towline.PeerLost
