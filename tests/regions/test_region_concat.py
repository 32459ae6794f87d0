"""One access across several regions."""

import random

import numpy as np
import pytest
from region_kit import apply, filled, scatter

import towline
from harness import KiB, MiB, eventually, every_path, only, outcome, pattern, same, shrunk
from towline import RemoteRegion


def expose_all(node, peer, buffers, read_only=()):
    """Gives the regions, and the peer's handles for them."""
    names = [f"part {number}" for number in range(len(buffers))]
    regions = [
        node.expose(name, buffer, writable=number not in read_only)
        for number, (name, buffer) in enumerate(zip(names, buffers, strict=True))
    ]
    return regions, towline.gather([peer.region(name) for name in names]).wait()


@every_path
@pytest.mark.tls
@pytest.mark.parametrize(("count", "longest"), [(1, 100), (5, 3 * MiB), (70, 90_000), (1500, 60)])
def test_random_batches_equal_slicing_of_the_regions_end_to_end(node, pair, count, longest):
    ours, theirs = pair
    rng = random.Random(count)
    sizes = [longest, *(rng.choice([0, longest, rng.randint(1, longest)]) for _ in range(count))]
    kinds = ["ordinary", "allocated"] if count < 100 else ["ordinary"]
    buffers = [
        filled(node, rng.choice(kinds) if size else "ordinary", size, seed)
        for seed, size in enumerate(sizes[: shrunk(count)])
    ]
    whole = RemoteRegion.concat(expose_all(node, theirs, buffers)[1])
    there = np.concatenate(buffers)
    assert whole.size == there.size
    for turn, pieces in enumerate([1, 1, 7, 7, 3000, 3000]):
        reads, pieces = turn % 2, min(pieces, there.size)
        here, blocks = pattern(there.size, 9000 + turn), scatter(pieces, there.size // pieces, turn)
        blocks = blocks[: rng.randint(1 + pieces // 2, pieces)]
        expected = here.copy()
        apply(blocks, expected, there, reads=reads)
        (whole.read if reads else whole.write)(here, blocks=blocks, notify=b"%d" % turn).wait()
        assert ours.recv().wait().data == b"%d" % turn
        assert same(here, expected)
        assert same(np.concatenate(buffers), there)
    theirs.flush().wait()
    assert ours.probe() is None


@only("shm")
def test_reads_from_a_neighbour_stay_one_sided(connected, node):
    peer, other = connected()
    other.run(lambda side: [side.node.expose(str(n), pattern(MiB, n)) and None for n in range(40)])
    whole = RemoteRegion.concat(peer.region(str(n)).wait() for n in range(40))
    into = np.zeros(40 * MiB, np.uint8)
    other.freeze()
    whole.read(into).wait()
    assert same(into, np.concatenate([pattern(MiB, n) for n in range(40)]))
    assert node.stats()["one_sided_bytes"] == node.stats()["region_bytes_read"] == into.size


@every_path
def test_closed_region_fails_only_the_accesses_that_touch_it(node, pair):
    ours, theirs = pair
    buffers = [pattern(100, seed) for seed in range(3)]
    regions, remotes = expose_all(node, theirs, buffers)
    whole, into = RemoteRegion.concat(remotes), np.zeros(300, np.uint8)
    regions[1].close().wait()
    node.expose("part 1", np.zeros(100, np.uint8), writable=True)
    for move in whole.read, whole.write:
        with pytest.raises(towline.NotFound, match='"part 1"'):
            move(pattern(300), notify=b"lost").wait()
    whole.read(into, blocks=[(0, 0, 100), (200, 200, 100)], notify=b"read").wait()
    assert same(into[200:], buffers[2])
    assert ours.recv().wait().data == b"read"


@every_path
def test_region_that_closes_under_a_write_is_never_written_again(node, pair):
    buffers = [np.zeros(shrunk(MiB), np.uint8) for _ in range(40)]
    regions, remotes = expose_all(node, pair[1], buffers)
    write = RemoteRegion.concat(remotes).write(np.ones(40 * buffers[0].size, np.uint8))
    eventually(lambda: buffers[0][0])
    for number in 39, 20, 3:
        regions[number].close().wait()
        buffers[number][:] = 7
    assert outcome(write) in (None, towline.NotFound)
    assert all((buffers[number] == 7).all() for number in (39, 20, 3))


@every_path
def test_nothing_touches_the_buffer_after_a_cancelled_read(node, pair):
    _, remotes = expose_all(node, pair[1], [np.ones(shrunk(512 * KiB), np.uint8)] * 80)
    whole = RemoteRegion.concat(remotes)
    into = np.zeros(whole.size, np.uint8)
    read = whole.read(into)
    read.poll()
    read.cancel()
    assert outcome(read) in (None, towline.Cancelled)
    into[:] = 0
    whole.read(np.empty_like(into)).wait()
    assert not into.any()


def test_write_that_touches_a_read_only_region_moves_nothing(node, pair):
    buffers = [np.zeros(10, np.uint8) for _ in range(3)]
    whole = RemoteRegion.concat(expose_all(node, pair[1], buffers, read_only=[2])[1])
    assert not whole.writable
    with pytest.raises(towline.AccessDenied, match='"part 2"'):
        whole.write(b"\1" * 21).wait()
    assert not np.concatenate(buffers).any()
    whole.write(b"\1" * 20).wait()
    assert list(np.concatenate(buffers)) == [1] * 20 + [0] * 10


def test_lost_owner_ends_an_access(connected, link):
    peer, other = connected()
    other.run(lambda side: side.node.expose("kv", pattern(MiB), writable=True) and None)
    whole = RemoteRegion.concat([peer.region("kv").wait()] * 50)
    other.freeze()
    write = whole.write(np.zeros(whole.size, np.uint8))
    other.kill()
    # A card writes without the owner.
    assert outcome(write) in [towline.PeerLost, *[None] * (link == "rdma")]
    peer.closed().wait()
    assert outcome(whole.read(bytearray(whole.size))) is towline.PeerLost


def test_concatenations_nest_and_take_offsets_and_atomics(node, pair):
    words = [np.array([1, 2], np.uint64), np.array([3], np.uint64)]
    first, second = expose_all(node, pair[1], words)[1]
    whole = RemoteRegion.concat([second, RemoteRegion.concat((first, second))])
    assert (whole.name, whole.size, whole.writable, whole.device) == ("part 1", 32, True, "cpu")
    assert whole.fetch_add(16, 10).wait() == 2
    into = np.zeros(3, np.uint64)
    whole.read(into, offset=8).wait()
    assert list(into) == [1, 12, 3]
    assert outcome(whole.fetch_add(32, 1)) is towline.OutOfBounds
    with pytest.raises(towline.OutOfBounds, match="32 bytes of the concatenation"):
        whole.read(into, offset=9).wait()
    whole.read(bytearray(), notify=b"empty").wait()
    assert pair[0].recv().wait().data == b"empty"


@only("shm")
def test_only_regions_of_one_peer_can_be_concatenated(node, pair, new_node):
    (remote,) = expose_all(node, pair[1], [pattern(8)])[1]
    elsewhere = new_node().connect(node.address).wait().region("part 0").wait()
    with pytest.raises(ValueError, match="different peers"):
        RemoteRegion.concat([remote, elsewhere])
    with pytest.raises(ValueError, match="at least one"):
        RemoteRegion.concat([])
    with pytest.raises(TypeError, match=r"item 1 is .*Op, not a RemoteRegion"):
        RemoteRegion.concat([remote, pair[1].region("part 0")])
    most = RemoteRegion.concat([RemoteRegion.concat([remote] * 1024)] * 1024)
    with pytest.raises(towline.LimitExceeded, match="at most 1048576 regions"):
        RemoteRegion.concat([most, remote])
    with pytest.raises(towline.LimitExceeded, match="once for each region"):
        most.read(bytearray(most.size), blocks=[(0, 0, most.size)] * 17).wait()
