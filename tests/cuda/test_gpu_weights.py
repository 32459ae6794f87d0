"""Weights in GPU memory, on either side."""

import numpy as np
import pytest
from gpu_kit import Interface, Stream, count, filled_late, holds, on_gpu, set_free_memory, stand_in

import towline
from harness import only
from towline import weights

ROWS, COLUMNS = 300, 400
VIEWS = {
    "whole": lambda array: array,
    "transposed": lambda array: array.reshape(COLUMNS, ROWS).T,
    "with gaps": lambda array: array[::-2, 5:100],
}


def view_on_gpu(memory, host, view, stream=None):
    """`memory` is laid out as `host` is."""
    part = view(host)
    address = memory.address + part.ctypes.data - host.ctypes.data
    layout = {"shape": part.shape, "strides": part.strides, "typestr": part.dtype.str}
    return Interface(memory, stream, data=(address, False), **layout)


@pytest.fixture
def job(link, new_node):
    store = towline.open_store("memory://")
    return weights.Publisher(new_node().join(store), "m"), weights.Subscriber(
        new_node().join(store), "m"
    )


@pytest.mark.parametrize("link", ["shm", "tcp"], indirect=True)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_is_published_from_a_gpu_and_pulled_into_one(job, view):
    publisher, subscriber = job
    values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    expected = np.full((ROWS, COLUMNS), 7, np.float16)
    mine = on_gpu(expected)
    for version in 1, 2:
        values[::9, ::7] += 1
        state = {"w": view_on_gpu(on_gpu(values), values, view)}
        publisher.publish(state, version=version).wait()
        state = {"w": view_on_gpu(mine, expected, view)}
        subscriber.pull(state, after=version - 1, delta=True).wait()
        view(expected)[...] = view(values)
        assert mine.fetch().tobytes() == expected.tobytes()
        expected[...] = version  # The replica touches its tensor.
        mine.store(expected)


@pytest.mark.parametrize("link", ["shm"], indirect=True)
def test_publish_waits_for_what_the_stream_had_queued(job):
    publisher, subscriber = job
    values = np.arange(1000, dtype=np.float32)
    memory, source = on_gpu(np.zeros_like(values)), on_gpu(values)
    with Stream() as stream:
        stream.copy(memory, source)
        op = publisher.publish(
            {"w": view_on_gpu(memory, values, VIEWS["whole"], stream)}, version=1
        )
        with pytest.raises(towline.Timeout):
            subscriber.manifest(timeout=0.05).wait()
        assert not op.done()
    op.wait()
    subscriber.pull({"w": (mine := np.empty_like(values))}).wait()
    assert np.array_equal(mine, values)


VALUES = np.arange(1024 * 768, dtype=np.float32).reshape(1024, 768)


def tensor(values, device=0, stream=None):
    values = np.ascontiguousarray(values)
    return view_on_gpu(on_gpu(values, device), values, VIEWS["whole"], stream)


def part_of(values, rows=slice(0, None), columns=slice(0, None)):
    offsets = rows.start, columns.start
    return weights.Shard(tensor(values[rows, columns]), offsets, values.shape)


@only("ipc")
@stand_in
def test_no_byte_of_a_resharded_model_crosses_to_the_host(link, neighbours):
    def publish(side, url):
        side.ranks = [weights.Publisher(side.node.join(url), "m", rank=r, size=3) for r in range(3)]
        states = [
            {"w": part_of(VALUES, columns=columns)}
            for columns in (slice(0, 300), slice(300, None), slice(768, None))
        ]
        bias = tensor(VALUES[0, :7])
        states[0] |= {"bias": bias, "tied": bias, "step": np.arange(5)}
        before = count("host_bytes")
        for version in 1, 2, 3:
            for rank, state in zip(side.ranks, states, strict=True):
                rank.publish(state, version=version).wait()
        return before

    def pull(side, url):
        box = slice(100, 900), slice(200, 700)
        state = {"w": part_of(0 * VALUES, *box), "step": np.zeros(5, int)}
        state |= {name: tensor(np.zeros(7, np.float32)) for name in ("bias", "tied")}
        before = count("host_bytes")
        weights.Subscriber(side.node.join(url), "m").pull(state, after=2).wait()
        crossed = count("host_bytes") - before
        assert holds(state["w"].local.memory, VALUES[box].copy())
        assert holds(state["bias"].memory, VALUES[0, :7]) and list(state["step"]) == [0, 1, 2, 3, 4]
        assert holds(state["tied"].memory, VALUES[0, :7])
        assert side.node.stats()["gpu_ipc_bytes"] == VALUES[box].nbytes + VALUES[0, :7].nbytes
        return crossed

    trainer, replica = neighbours()
    with towline.serve_store() as store:
        before = trainer.run(publish, store.url)
        assert replica.run(pull, store.url) == 0
        assert trainer.run(lambda _: count("host_bytes")) == before
        for side in trainer, replica:
            side.run(lambda side: side.node.close().wait())


@pytest.mark.parametrize("link", ["ipc", "tcp"], indirect=True)
@stand_in
def test_tensors_of_two_gpus_and_the_host_mix_on_both_sides(job):
    publisher, subscriber = job
    tied = tensor(VALUES)
    theirs = {"a": tied, "b": tied, "c": tied, "d": tensor(VALUES + 1, 1), "e": VALUES + 2}
    publisher.publish(theirs | {"f": tensor(VALUES + 3)}, version=1).wait()
    for places in (0, 1, None, 0, 0, 1), (None, 0, 0, None, 1, None):
        state = {
            name: 0 * VALUES if gpu is None else tensor(0 * VALUES, gpu)
            for name, gpu in zip("abcdef", places, strict=True)
        }
        subscriber.pull(state).wait()
        for ours, more in zip(state.values(), (0, 0, 0, 1, 2, 3), strict=True):
            assert holds(getattr(ours, "memory", ours), VALUES + more)


@only("ipc")
def test_pull_waits_for_what_the_stream_had_queued(job):
    publisher, subscriber = job
    publisher.publish({"w": tensor(VALUES)}, version=1).wait()
    memory = on_gpu(VALUES + 1)
    with filled_late(memory, VALUES + 2) as stream:
        subscriber.pull({"w": view_on_gpu(memory, VALUES, VIEWS["whole"], stream)}).wait()
    assert holds(memory, VALUES)


@only("ipc")
def test_delta_follows_a_pull_from_gpu_to_gpu(link, new_node):
    store, node = towline.open_store("memory://"), new_node()
    publisher = weights.Publisher(new_node().join(store), "m")
    subscriber = weights.Subscriber(node.join(store), "m")
    values, columns = VALUES.copy(), slice(100, 500)
    state = {"w": part_of(0 * VALUES, columns=columns)}
    for version in 1, 2:
        values[::50, ::50] += 1
        publisher.publish({"w": tensor(values)}, version=version).wait()
        before = node.stats()["region_bytes_read"]
        subscriber.pull(state, delta=version > 1).wait()
        assert holds(state["w"].local.memory, values[:, columns].copy())
    assert node.stats()["region_bytes_read"] == before


@only("ipc")
@stand_in
@pytest.mark.parametrize(
    ("device", "room", "taken"), [(None, 8, 1), (None, 7, 0), ("cpu", 8, 0), ("cuda", 1, 1)]
)
def test_copy_takes_gpu_memory_only_where_that_is_plentiful_or_asked_for(
    link, remote, device, room, taken
):
    def publish(side):
        directory = side.node.join("memory://")
        publisher = weights.Publisher(directory, "m", keep=1, device=device)
        state, before = {"w": tensor(VALUES)}, count("allocated_bytes")
        set_free_memory(room * VALUES.nbytes)
        for version in 1, 2:
            publisher.publish(state, version=version).wait()
        assert count("allocated_bytes") - before == taken * VALUES.nbytes
        weights.Subscriber(directory, "m").pull({"w": (ours := 0 * VALUES)}).wait()
        assert np.array_equal(ours, VALUES)

    remote().run(publish)


@only("ipc")
@stand_in
def test_publisher_that_insists_on_a_full_gpu_is_told_the_cure(link, remote):
    def publish(side):
        directory, state = side.node.join("memory://"), {"w": tensor(VALUES)}
        with pytest.raises(ValueError, match="'cpu', 'cuda' or None"):
            weights.Publisher(directory, "m", device="gpu")
        set_free_memory(VALUES.nbytes - 1)
        with pytest.raises(MemoryError, match="device='cpu'"):
            weights.Publisher(directory, "m", device="cuda").publish(state, version=1).wait()

    remote().run(publish)
