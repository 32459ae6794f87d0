"""Reads, writes, atomics and notifications, while all goes well."""

import asyncio
import ctypes
import random

import numpy as np
import pytest
from region_kit import apply, each_memory, expose, filled, scatter

import towline
from harness import KiB, MiB, every_path, only, outcome, pattern, same, shrunk, within


def found(trio, buffer, **options):
    _, theirs, owner = trio
    owner.expose("kv", buffer, **options)
    return theirs.region("kv").wait()


@pytest.fixture
def trio(pair, node):
    """The owner's peer, the reader's peer, and the owner."""
    return *pair, node


def cut(rng, array):
    if rng.random() < 0.6:
        return array
    count = rng.choice([1, 5, 2000])
    return np.split(array, sorted(rng.choices(range(len(array) + 1), k=count)))


def random_blocks(rng, local_size, remote_size):
    """No two overlap on either side, but many adjoin."""
    longest = rng.choice([8, 600, 40 * KiB, 9 * MiB])
    lengths, room = [], min(local_size, remote_size)
    for _ in range(rng.choice([1, 3, 70, 3000])):
        lengths.append(min(rng.choice([0, longest, rng.randint(0, longest)]), room))
        room -= lengths[-1]

    def places(size):
        order, spare, at = list(range(len(lengths))), size - sum(lengths), 0
        if rng.random() < 0.7:
            rng.shuffle(order)
        starts = [0] * len(lengths)
        for row in order:
            gap = rng.choice([0, rng.randint(0, spare // 4)])
            starts[row], spare = at + gap, spare - gap
            at += gap + lengths[row]
        return starts

    return list(zip(places(local_size), places(remote_size), lengths, strict=True))


@every_path
@each_memory
@pytest.mark.tls
def test_random_batches_equal_plain_slicing(trio, memory, link):
    _, peer, node = trio
    for seed in range(shrunk(30)):
        rng = random.Random(f"{memory} {link} {seed}")
        sizes = [rng.choice([100, 70 * KiB, 70 * KiB, 2 * MiB, 10 * MiB]) for _ in range(2)]
        local, remote = pattern(sizes[0], seed), filled(node, memory, sizes[1], seed + 1)
        offset, reads = rng.choice([0, 0, 17]), rng.random() < 0.5
        blocks = random_blocks(rng, sizes[0], sizes[1] - offset)
        expected = local.copy(), remote.copy()
        apply(blocks, expected[0], expected[1][offset:], reads=reads)
        with node.expose("kv", cut(rng, remote), writable=True):
            kv = peer.region("kv").wait()
            rows = rng.choice([list, np.array])(blocks)
            (kv.read if reads else kv.write)(cut(rng, local), offset=offset, blocks=rows).wait()
        assert same(local, expected[0]) and same(remote, expected[1]), seed


@only("shm")
def test_thousands_of_shuffled_and_repeated_blocks_each_reach_their_place(trio):
    size, count = 4 * KiB + 8, 5000
    memory = pattern(count * size).reshape(count, size)
    chosen = np.random.default_rng(1).integers(count, size=count)
    blocks = [(i * size, int(j) * size, size) for i, j in enumerate(chosen)]
    found(trio, memory).read(into := np.zeros_like(memory), blocks=blocks).wait()
    assert (into == memory[chosen]).all()


@only("shm")
@each_memory
@pytest.mark.parametrize("size", [1000, 8 * KiB + 24, 7 * MiB + 1])
def test_a_read_that_threads_divide_fills_each_block_and_nothing_else(trio, memory, size):
    _, peer, node = trio
    count = (17 * MiB // size + 1) | 1
    remote = filled(node, memory, count * size).reshape(count, size)
    chosen = np.random.default_rng(size).permutation(count)
    blocks = np.stack([np.arange(count) * (size + 3), chosen * size, np.full(count, size)], axis=1)
    with node.expose("kv", remote):
        into = np.zeros((count, size + 3), np.uint8)
        peer.region("kv").wait().read(into, blocks=blocks).wait()
    assert (into[:, :size] == remote[chosen]).all() and not into[:, size:].any()


@every_path
@pytest.mark.heavy
def test_sizes_around_every_threshold_move_exactly(trio):
    memory = pattern(8 * MiB + 64)
    kv = found(trio, memory, writable=True)
    edges = [0, 32 * KiB - 16, 32 * KiB, 64 * KiB, MiB, 8 * MiB]
    for size in [max(edge + step, 0) for edge in edges for step in (-1, 0, 1)]:
        expected = memory.copy()
        expected[3 : 3 + size] = data = pattern(size, size)
        kv.write(data, offset=3).wait()
        assert same(memory, expected)
        kv.read(back := np.zeros(size, np.uint8), offset=3).wait()
        assert same(back, data)


def test_remote_region_describes_itself(trio):
    _, peer, node = trio
    region = node.expose("层/1 *", [b"abc", b"", b"defg"])
    kv = peer.region("层/1 *").wait()
    assert (kv.name, kv.size, kv.writable, kv.device) == ("层/1 *", 7, False, "cpu")
    assert (region.name, region.size, region.writable) == ("层/1 *", 7, False)
    kv.read(into := bytearray(4), offset=2).wait()
    assert into == b"cdef"


def test_empty_region_can_be_found_and_read(trio):
    kv = found(trio, b"")
    assert kv.size == 0
    assert kv.read(bytearray()).wait() is None
    assert outcome(kv.read(bytearray(1))) is towline.OutOfBounds


@only("shm")
def test_blocks_may_be_any_integer_array(trio):
    torch = pytest.importorskip("torch")
    kv = found(trio, b"0123456789")
    rows = np.array([[0, 8, 2], [2, 0, 2]])
    forms = [
        rows.astype(np.int32),
        rows.astype(np.uint64),
        rows.astype(">i8"),
        np.asfortranarray(rows),
        list(rows),
        tuple(map(tuple, rows)),
        torch.from_numpy(rows),
    ]
    for blocks in forms:
        kv.read(into := bytearray(4), blocks=blocks).wait()
        assert into == b"8901"
    for none in [], np.empty((0, 3), int), np.array([]):
        kv.read(into := bytearray(4), blocks=none).wait()
        assert into == bytes(4)


@only("shm")
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"blocks": [(0, 0)]}, ValueError, "row 0"),
        ({"blocks": (0, 0, 1)}, ValueError, "list of .local_offset"),
        ({"blocks": [(0, 0, 1.0)]}, TypeError, "integer"),
        ({"blocks": np.zeros((1, 3))}, TypeError, "astype"),
        ({"blocks": np.zeros((3, 2), int)}, ValueError, r"\(n, 3\)"),
        ({"blocks": 7}, TypeError, "list or an array"),
        ({"offset": "1"}, TypeError, "offset must be an integer"),
        ({"notify": "done"}, TypeError, "encode"),
        ({"notify": bytes(32 * KiB + 1)}, ValueError, "at most 32768"),
        ({"space": 8}, ValueError, "space"),
    ],
)
def test_wrong_arguments_raise_at_the_call(trio, options, error, text):
    kv = found(trio, bytearray(8), writable=True)
    for access in kv.read, kv.write:
        with pytest.raises(error, match=text):
            access(bytearray(1), **options)


@pytest.mark.tls
def test_bad_block_refuses_the_whole_batch(trio):
    memory = pattern(MiB)
    kv = found(trio, memory, writable=True)
    local = np.zeros(MiB // 2, np.uint8)
    rows = [
        (0, MiB - 1, 2),
        (MiB // 2, 0, 1),
        (-1, 0, 1),
        (0, -1, 1),
        (0, 0, -1),
        (0, 2**63 - 1, 2**63 - 1),
        (0, 2**64, 1),
        (0, MiB + 1, 0),
    ]
    for access in kv.read, kv.write:
        for row in rows:
            with pytest.raises(towline.OutOfBounds, match=r"block 1 .*nothing was moved"):
                access(local, blocks=[(0, 0, len(local)), row], notify=b"").wait()
        for offset in -1, MiB // 2 + 1, 2**64:
            assert outcome(access(local, offset=offset)) is towline.OutOfBounds
    trio[1].flush().wait()
    assert not local.any() and same(memory, pattern(MiB)) and trio[0].probe() is None


@pytest.mark.tls
def test_read_only_region_refuses_every_change(trio):
    kv = found(trio, memory := pattern(MiB))
    for op in kv.write(b"x"), kv.write(bytes(MiB)), kv.fetch_add(0, 1), kv.compare_swap(0, 1, 2):
        with pytest.raises(towline.AccessDenied, match="expose it as writable"):
            op.wait()
    assert same(memory, pattern(MiB))


@every_path
def test_atomics_give_the_old_value(trio):
    words = np.zeros(3, np.uint64)
    kv = found(trio, words, writable=True)
    assert kv.fetch_add(8, 5).wait() == 0
    assert kv.fetch_add(8, -6).wait() == 5
    assert kv.compare_swap(8, 0, 9).wait() == 2**64 - 1
    assert kv.compare_swap(8, -1, 2**63).wait() == 2**64 - 1
    assert list(words) == [0, 2**63, 0]
    for offset in 4, 17, 24, -8:
        assert outcome(kv.fetch_add(offset, 1)) is towline.OutOfBounds
    for value in 2**64, -(2**63) - 1:
        with pytest.raises(ValueError, match="must be from"):
            kv.fetch_add(0, value)
    assert list(words) == [0, 2**63, 0]


@every_path
def test_atomics_of_several_processes_lose_nothing(node, connected):
    def count(side):
        kv = side.peer.region("counter").wait()
        return towline.gather([kv.fetch_add(0, 1) for _ in range(500)]).wait()

    node.expose("counter", np.zeros(1, np.uint64), writable=True)
    others = [connected()[1] for _ in range(3)]
    for other in others:
        other.start(count)
    assert sorted(old for other in others for old in other.hear()) == list(range(1500))


@every_path
@pytest.mark.tls
def test_all_bytes_are_there_when_the_notification_arrives(node, connected):
    shapes = [(1, 8), (3000, 100), (256, 16 * KiB), (1, 9 * MiB)] * shrunk(3)

    def write(side):
        kv = side.peer.region("kv").wait()
        for turn, (count, length) in enumerate(shapes):
            data = pattern(count * length, turn)
            kv.write(data, blocks=scatter(count, length), notify=b"%d" % turn, tag=7)
            side.peer.recv().wait()

    node.expose("kv", memory := np.zeros(9 * MiB, np.uint8), writable=True)
    peer, other = connected()
    other.start(write)
    for turn, (count, length) in enumerate(shapes):
        expected = np.zeros(count * length, np.uint8)
        message = peer.recv(tag=7).wait()
        seen = memory[: count * length].copy()
        apply(scatter(count, length), pattern(count * length, turn), expected, reads=False)
        assert bytes(message.data) == b"%d" % turn and same(seen, expected)
        peer.send(b"").wait()
    other.hear()


@every_path
def test_notification_waits_for_earlier_accesses(trio):
    memory = np.zeros(20 * MiB, np.uint8)
    kv = found(trio, memory, writable=True)
    ops = [
        kv.write(np.ones(20 * MiB - 1, np.uint8), offset=1),
        kv.write(b"\1", notify=b"", tag=1, space=3),
        kv.read(bytearray(1), notify=b"", tag=2, space=3),
    ]
    assert trio[0].recv(space=3).wait().tag == 1 and memory.all()
    assert trio[0].recv(space=3).wait().tag == 2
    towline.gather(ops).wait()


@every_path
def test_access_finishes_while_the_owner_holds_its_gil(connected):
    def hold_the_gil(side):
        words = side.memory.view(np.uint32)
        side.parent.tell()
        # A lock that the test's write opens. PyDLL keeps the GIL while it spins.
        ctypes.PyDLL(None).pthread_spin_lock(ctypes.c_void_p(words.ctypes.data))

    peer, other = connected()
    other.run(expose, 12 * MiB)
    kv = peer.region("kv").wait()
    unlocked = ctypes.c_uint32()
    ctypes.CDLL(None).pthread_spin_init(ctypes.byref(unlocked), 0)
    locked = ctypes.c_uint32(unlocked.value)
    ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(locked))
    kv.write(bytes(locked)).wait()
    other.start(hold_the_gil)
    other.hear()
    data, back = pattern(10 * MiB, 5), np.zeros(10 * MiB, np.uint8)
    kv.write(data, offset=64).wait()
    kv.read(back, offset=64).wait()
    assert same(back, data) and kv.fetch_add(64, 0).wait() == data.view(np.uint64)[0]
    assert not other.has_news()
    while not other.has_news():
        kv.write(bytes(unlocked)).wait()
    other.hear()


@only("shm")
@each_memory
@pytest.mark.usefixtures("patient")
def test_read_on_one_host_needs_nothing_of_the_owner(node, connected, memory):
    peer, other = connected()
    other.run(expose, 8 * MiB, memory)
    kv = peer.region("kv").wait()
    other.freeze()
    blocks = scatter(512, 16 * KiB) if memory == "ordinary" else scatter(16 * KiB, 512)
    into, expected = np.zeros((2, 8 * MiB), np.uint8)
    kv.read(into, blocks=blocks, timeout=30).wait()
    other.thaw()
    apply(blocks, expected, pattern(8 * MiB), reads=True)
    assert same(into, expected) and node.stats()["one_sided_bytes"] == 8 * MiB


@only("rdma")
def test_rdma_path_carries_reads_and_writes_and_leaves_atomics_to_the_owner(node, new_node):
    reader = new_node()
    node.expose("kv", memory := np.zeros(100, np.uint64), writable=True)
    kv = reader.connect(node.address).wait().region("kv").wait()
    towline.gather([kv.read(bytearray(100)), kv.write(bytes(20)), kv.fetch_add(64, 1)]).wait()
    assert reader.stats()["one_sided_bytes"] == 120 and memory[8] == 1


def test_regions_go_on_under_a_flood_of_messages(link, new_node):
    owner = new_node(unexpected_limit="1MiB")
    peer = new_node().connect(owner.listen().address).wait()
    owner.expose("kv", memory := np.zeros(MiB, np.uint8), writable=True)
    sends = [peer.send(bytes(16 * KiB)) for _ in range(200)]
    with within(30):
        peer.region("kv").wait().write(pattern(MiB)).wait()
    assert same(memory, pattern(MiB)) and not sends[-1].done()


@pytest.mark.tls
def test_both_sides_read_and_write_each_other_at_once(link, new_node):
    nodes = new_node(), new_node()
    peers = nodes[0].connect(nodes[1].address).wait(), nodes[1].accept().wait()
    memories = np.stack([pattern(20_000 * KiB, 1), pattern(20_000 * KiB, 2)]).reshape(2, 200, -1)
    copies = np.zeros_like(memories)

    async def swap(me):
        nodes[me].expose("from", memories[me])
        nodes[me].expose("to", copies[me, 100:], writable=True)
        source, target = [await peers[me].region(name, wait=True) for name in ("from", "to")]
        step = memories.shape[2]
        ops = [source.read(copies[me, i], offset=i * step) for i in range(100)]
        ops += [target.write(memories[me, 100 + i], offset=i * step) for i in range(100)]
        await towline.gather(ops)

    async def both():
        await asyncio.gather(swap(0), swap(1))

    asyncio.run(both())
    assert np.array_equal(copies, memories[::-1])
    assert nodes[0].stats()["region_bytes_read"] == 100 * memories.shape[2]
    assert nodes[0].stats()["region_bytes_written"] == 100 * memories.shape[2]
