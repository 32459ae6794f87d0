"""GPUDirect, over Soft-RoCE. The stand-in does what nvidia_peermem would, and the processor faults
on its memory: so bytes that arrive were moved by verbs."""

import ctypes
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gpu_kit import Interface, Memory, Stream, count, fetch, holds, on_gpu, place, stand_in, zeros

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern
from harness.verbs import PACKET, counting, registrations, ucx_minor
from towline import weights
from towline._bench.cuda import driver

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

    def hosts(*lacks, transports="rdma,cuda", env=None, first=lambda _: None, **options):
        options = {"transports": transports, "peer_timeout": 1000, **options}  # Some are frozen.
        sides = [remote(env={"STAND_IN_LACKS": lack, **(env or {})}, **options) for lack in lacks]
        for side in sides:
            side.run(come_before_verbs)
        sides[0].run(first)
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


def one_sided(side):
    return side.node.stats()["one_sided_bytes"]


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


def test_cards_move_the_gpu_arrays_of_an_object(capable):
    def receive(side):
        host, memory = side.peer.recv_object().wait()
        crossed = count("host_bytes")
        assert holds(host, pattern(MiB)) and holds(memory, pattern(SIZE))
        return crossed, ways(side)

    sender, receiver = capable("", "")
    sender.start(lambda side: side.peer.send_object([pattern(MiB), on_gpu(pattern(SIZE))]).wait())
    assert receiver.run(receive) == (0, DIRECT)
    sender.hear()


def test_cards_move_weights_between_gpus_unless_told_to_relay(capable):
    def publish(side):
        side.store = towline.serve_store()
        side.publisher = weights.Publisher(side.node.join(side.store.url), "m")
        side.publisher.publish({"w": on_gpu(pattern(MiB))}, version=1).wait()
        return side.store.url

    def pull(side, url):
        directory, crossed = side.node.join(url), []
        for options in {}, {"relay": True}:
            memory, before = Memory(MiB), count("host_bytes")
            with weights.Subscriber(directory, "m", **options) as subscriber:
                subscriber.pull({"w": memory}).wait()
            crossed.append(count("host_bytes") - before)
            assert holds(memory, pattern(MiB))
        directory.close().wait()
        return crossed

    trainer, replica = capable("", "")
    assert replica.run(pull, trainer.run(publish)) == [0, MiB]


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
    assert 1 <= list(registrations(reader.pid).values()).count(2 * MiB) <= 8  # Four each way.
    assert reader.run(one_sided) == 0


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


def expose(side, name="kv", size=SIZE):
    side.memory = on_gpu(pattern(size))
    side.region = side.node.expose(name, side.memory, writable=True)


def await_key(side):
    """Accesses go to the owner until its stream has passed the expose."""
    before = one_sided(side)
    eventually(lambda: side.kv.read(zeros(8 * KiB)).wait() or one_sided(side) > before, 60)


def look_up(side):
    side.kv = side.peer.region("kv").wait()
    await_key(side)


def shuffled(length, size=SIZE):
    order = np.random.default_rng(0).permutation(size // length)
    return order, np.column_stack([np.arange(len(order)), order, np.ones_like(order)]) * length


def large_keys(side):
    return sorted(length for length in registrations(side.pid).values() if length > 2 * MiB)


def test_gpu_region_is_read_and_written_while_its_owner_is_stopped(capable):
    def use(side, where):
        """Gives how many copies and kernels that took."""
        order, blocks = shuffled(16 * KiB)
        buffer = place("gpu" if where == "region" else where, zeros(SIZE))
        region = where == "region" and side.node.expose("mine", buffer)
        before = np.array([count("begun"), one_sided(side), *ways(side)])
        side.kv.read(buffer, blocks=blocks).wait()
        side.kv.write(buffer).wait()
        begun, *moved = [count("begun"), one_sided(side), *ways(side)] - before
        assert moved == [2 * SIZE, 0, 2 * SIZE]
        side.expected = side.expected.reshape(-1, 16 * KiB)[order].reshape(-1)
        assert holds(buffer, side.expected)
        if region:
            region.close().wait()
        return begun

    def read_into_the_host(side):
        side.kv.read(into := zeros(SIZE)).wait()
        library = ctypes.CDLL(os.environ["TOWLINE_CUDA_LIBRARY"])  # count() would start CUDA.
        assert ctypes.c_long.in_dll(library, "stand_in_inits").value == 0
        assert holds(into, pattern(SIZE))
        side.expected = into

    owner, user = capable("", "", first=expose)
    user.run(look_up)
    calls = owner.run(lambda _: count("calls"))
    owner.freeze()
    user.run(read_into_the_host)
    begun = {where: user.run(use, where) for where in ("host", "region", "gpu", "pieces")}
    owner.thaw()
    assert begun["host"] == begun["region"] == 0 and begun["gpu"] == 6 and begun["pieces"] <= 12
    assert owner.run(lambda side: (count("calls"), ways(side))) == (calls, (0, 0))
    assert holds(owner.run(lambda side: fetch(side.memory)), user.run(lambda side: side.expected))
    assert large_keys(owner) == [SIZE] and 2 * MiB not in registrations(owner.pid).values()


def test_blocks_of_any_size_arrive_and_the_small_ones_are_packed(capable):
    def expose_pieces(side):
        side.memory = [on_gpu(part) for part in np.split(pattern(SIZE), [MiB + 1, MiB + 5000])]
        side.node.expose("kv", side.memory, writable=True)

    def use(side, registered):
        buffer = on_gpu(zeros(SIZE))
        if registered:
            side.node.expose("mine", buffer)

        def served(*rows):
            """Gives whether the owner took part."""
            expected, before = zeros(SIZE), one_sided(side)
            buffer.store(expected)
            for to, start, length in rows:
                expected[to : to + length] = pattern(SIZE)[start : start + length]
            side.kv.read(buffer, blocks=np.array(rows)).wait()
            assert holds(buffer, expected)
            side.kv.write(buffer, blocks=np.array(rows)).wait()
            return one_sided(side) - before != 2 * sum(row[2] for row in rows)

        assert not served((3, 7, 4 * KiB + 1))
        assert not served((1, MiB + 5000, 2 * MiB + 9))
        assert not served((0, MiB + 1 - 512, 512 + 4999 + 600))  # In three of the region's pieces.
        assert served((0, MiB, 8 * KiB))  # One byte is in the first piece.
        assert served((0, MiB + 5000 - 2 * KiB, 4 * KiB))
        assert served((5, 0, 1), (9, 2 * MiB, 64 * KiB), (MiB, 9, 64), (2 * MiB, 99, 64 * KiB))

    owner, user = capable("", "", first=expose_pieces)
    user.run(look_up)
    for registered in False, True:
        user.run(use, registered)
    assert owner.run(lambda side: holds(side.memory, pattern(SIZE)))
    assert owner.run(lambda side: side.node.stats()["region_bytes_served"]) < 100 * KiB


def test_many_accesses_share_a_few_bounce_buffers_and_may_be_cancelled(capable):
    def use(side):
        order, blocks = shuffled(64 * KiB, MiB)
        both, buffers = (
            towline.RemoteRegion.concat([side.kv, side.kv]),
            [Memory(MiB) for _ in range(14)],
        )
        blocks[::2, 1] += SIZE
        before = one_sided(side)
        ops = [both.read(buffer, blocks=blocks) for buffer in buffers]
        for op in ops[::7]:
            op.cancel()
        for number, (op, buffer) in enumerate(zip(ops, buffers, strict=True)):
            if number % 7 or outcome(op) is not towline.Cancelled:
                op.wait()
                assert holds(buffer, pattern(SIZE)[:MiB].reshape(-1, 64 * KiB)[order])
        assert one_sided(side) - before >= 12 * MiB

    _, user = capable("", "", first=expose)
    user.run(look_up)
    user.run(use)
    assert 1 <= list(registrations(user.pid).values()).count(2 * MiB) <= 8


def test_gpu_region_is_registered_by_its_caller_without_the_lock_until_it_closes(capable):
    def expose_watched(side):
        @ctypes.CFUNCTYPE(None, ctypes.c_size_t)
        def on_pin(size):
            pool.submit(side.node.stats).result(60)  # That takes the node's lock.
            side.pins.append((threading.get_ident(), size))

        pool, side.pins, side.on_pin = ThreadPoolExecutor(1), [], on_pin
        hook = ctypes.c_void_p.in_dll(driver(), "stand_in_on_pin")
        hook.value = ctypes.cast(on_pin, ctypes.c_void_p).value
        expose(side)
        side.pins_at_expose = side.pins.copy()

    def read_until_closed(side):
        side.peer.send(b"reading").wait()
        eventually(lambda: outcome(side.kv.read(Memory(SIZE))) is towline.NotFound, 100)
        assert outcome(side.kv.write(zeros(SIZE))) is towline.NotFound

    def close(side):
        side.peer.recv().wait()
        side.region.close().wait()
        assert side.pins == side.pins_at_expose == [(threading.get_ident(), SIZE)]

    owner, user = capable("", "", first=expose_watched)
    user.run(look_up)
    user.start(read_until_closed)
    owner.run(close)
    assert large_keys(owner) == []
    user.hear()
    assert owner.run(lambda side: holds(side.memory, pattern(SIZE)))


def test_read_into_a_region_is_in_place_and_outlives_its_close(capable):
    def read(side):
        region = side.node.expose("mine", memory := Memory(70 * MiB))
        side.node.expose("inside", memory[MiB : 2 * MiB]).close().wait()
        buffer, before = memory[62 * MiB : 62 * MiB + SIZE], count("begun")  # In two registrations.
        side.kv.read(buffer).wait()
        assert count("begun") == before and holds(buffer, pattern(SIZE))
        buffer.store(zeros(SIZE))
        before = one_sided(side)
        op = side.kv.read(buffer)
        region.close().wait()
        op.wait()
        assert holds(buffer, pattern(SIZE)) and one_sided(side) - before == SIZE

    _, user = capable("", "", first=expose)
    user.run(look_up)
    user.run(read)
    assert large_keys(user) == []


def test_cards_wait_for_the_streams_of_the_region_and_of_the_buffer(capable):
    size = 64 * KiB

    def expose_early(side):
        side.memory, source = on_gpu(zeros(size)), on_gpu(pattern(size))
        with Stream() as stream:
            stream.copy(side.memory, source)
            side.node.expose("kv", Interface(side.memory, stream), writable=True)
            side.peer.recv().wait()

    def read_early(side):
        side.kv = side.peer.region("kv", wait=True).wait()
        op = side.kv.read(into := zeros(size))
        side.peer.region("kv").wait()
        assert not op.done()
        side.peer.send(b"go on").wait()
        op.wait()
        assert holds(into, pattern(size))

    def write_early(side):
        buffer, source = on_gpu(zeros(size)), on_gpu(pattern(size, 1))
        side.node.expose("mine", buffer)
        before = one_sided(side)
        with Stream() as stream:
            stream.copy(buffer, source)
            op = side.kv.write(Interface(buffer, stream))
            side.kv.read(zeros(size)).wait()
            assert not op.done()
        op.wait()
        assert one_sided(side) - before == 2 * size

    owner, user = capable("", "")
    owner.start(expose_early)
    user.run(read_early)
    owner.hear()
    user.run(await_key)
    user.run(write_early)
    assert owner.run(lambda side: holds(side.memory, pattern(size, 1)))


def test_write_to_a_gpu_ends_with_a_read_from_it(capable):
    def packets_per_write(side, name):
        region = side.peer.region(name).wait()
        with counting() as sent:
            for _ in range(100):
                region.write(zeros(8 * KiB)).wait()
        return sent["rxe0"] / 100

    owner, user = capable("", "", first=expose)
    owner.run(lambda side: side.node.expose("host", zeros(SIZE), writable=True) and None)
    user.run(look_up)
    # The read takes two.
    assert 1 < user.run(packets_per_write, "kv") - user.run(packets_per_write, "host") < 3


def read_and_write(side, size):
    """Gives whether each was one-sided, and how many copies the read took."""
    kv, buffer = side.peer.region("kv").wait(), Memory(size)
    region, before = side.node.expose("mine", buffer), (one_sided(side), count("begun"))
    kv.read(buffer).wait()
    between, copies = one_sided(side), count("begun") - before[1]
    assert holds(buffer, pattern(size))
    kv.write(buffer).wait()
    region.close().wait()
    return between > before[0], one_sided(side) > between, copies


def test_memory_that_cards_must_not_touch_is_served_by_its_owner(capable):
    def expose_lacking(side, lack):
        if hasattr(side, "region"):
            side.region.close().wait()
        os.environ["STAND_IN_LACKS"] = lack
        expose(side, size=size)

    size, (owner, user) = 64 * KiB, capable("", "write-order")
    for lack in "unmanaged", "rdma-memory", "peer-memory":
        owner.run(expose_lacking, lack)
        assert user.run(read_and_write, size) == (False, False, 1), lack
    # A GPU that does not order a card's writes gets them only in bounce buffers, on both sides.
    owner.run(expose_lacking, "write-order")
    user.run(look_up)
    assert user.run(read_and_write, size) == (True, False, 1)
    assert owner.run(lambda side: holds(side.memory, pattern(size)))


def test_reader_whose_card_cannot_reach_its_gpu_asks_the_owner(capable):
    _, user = capable("", "peer-memory", first=expose)
    user.run(look_up)
    assert user.run(read_and_write, SIZE)[:2] == (False, False)


def test_with_two_cards_only_reads_are_one_sided(capable):
    _, user = capable("", "", first=expose, interfaces="lo,rxe0,rxe1")
    user.run(look_up)
    with counting() as sent:
        assert user.run(read_and_write, SIZE) == (True, False, 0)
    assert min(sent.values()) * PACKET > 0.6 * SIZE


def test_ucx_makes_no_driver_call_even_if_its_cuda_module_is_loaded(capable):
    def use(side):
        side.peer.region("kv").wait().read(zeros(MiB)).wait()
        side.peer.send(zeros(MiB)).wait()

    env = {"UCX_MODULES": "^cma"}
    owner, user = capable("", "", first=expose, env=env, ucx={"TLS": "ib,cuda"})
    user.run(look_up)
    assert owner.run(lambda _: "libuct_cuda" in Path("/proc/self/maps").read_text())
    user.start(use)
    owner.run(lambda side: side.peer.recv().wait() and None)
    user.hear()
    assert user.run(lambda _: count("calls")) == 0


def test_owners_death_ends_the_accesses_that_are_under_way(capable):
    def start(side):
        side.node.expose("mine", mine := Memory(size))
        side.ops = [side.kv.read(Memory(size)), side.kv.write(Memory(size)), side.kv.read(mine)]
        side.ops += [side.kv.read(mine) for _ in range(20)]

    size = 32 * MiB
    owner, user = capable("", "", first=lambda side: expose(side, size=size))
    user.run(look_up)
    user.run(start)
    owner.kill()
    assert towline.PeerLost in user.run(lambda side: [outcome(op) for op in side.ops])


@pytest.mark.parametrize("ending", ["cancel", "death"])
def test_access_does_not_end_while_the_driver_has_its_copy(capable, ending):
    def flag(name):
        return ctypes.c_long.in_dll(driver(), f"stand_in_{name}")

    def start(side):
        side.kv.read(buffer := Memory(SIZE)).wait()
        flag("lock_at_next_copy").value = 1
        side.op = side.kv.read(buffer)
        eventually(lambda: count("waiting"), 60)

    def stop(side):
        if ending == "cancel":
            side.op.cancel()
            side.kv.read(zeros(SIZE)).wait()  # The node goes on meanwhile.
        else:
            eventually(lambda: not side.peer.alive, 60)
            time.sleep(0.5)  # The link would close meanwhile.
        done, flag("locked").value = side.op.done(), 0
        return done, outcome(side.op)

    owner, user = capable("", "", first=expose)
    user.run(look_up)
    user.run(start)
    if ending == "death":
        owner.kill()
    error = towline.Cancelled if ending == "cancel" else towline.PeerLost
    assert user.run(stop) == (False, error)
