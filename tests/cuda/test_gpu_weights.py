"""Weights in GPU memory, on either side."""

import numpy as np
import pytest
from gpu_kit import Interface, Stream, on_gpu

import towline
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
