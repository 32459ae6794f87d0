"""Random shapes, shardings, layouts and types, against plain slicing. Each seed is one job.

TOWLINE_SEED gives the first.
"""

import contextlib
import itertools
import math
import os
import random

import numpy as np

import towline
from towline import weights

JOBS = 25
FLOATS = [np.float16, np.float32, np.float64]
OTHERS = [np.bool_, np.int8, np.uint16, np.int64, np.complex128, ">i4", "S3", "M8[s]", "u1, f4"]


def random_shape(rng):
    """Some are large enough for several chunks."""
    if rng.random() < 0.15:
        return rng.choice([(300, 701), (150_001,), (3, 200, 333), (40_000, 3)])
    return tuple(rng.choice([0, 1, 1, 2, 3, 7, 8, 20]) for _ in range(rng.randrange(5)))


def random_values(rng, shape, dtype):
    generator, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype)
    if dtype.kind == "f":
        return np.array(generator.standard_normal(shape) * 10 ** rng.randint(-6, 3), dtype)
    octets = generator.integers(
        0, 2 if dtype.kind == "b" else 256, math.prod(shape) * dtype.itemsize
    )
    return octets.astype(np.uint8).view(dtype).reshape(shape)


def random_box(rng, shape):
    ends = [sorted(rng.choices(range(n + 1), k=2)) if rng.random() < 0.5 else (0, n) for n in shape]
    return tuple(slice(*pair) for pair in ends)


def partition(rng, box, count):
    """Cuts a box into that many, of which some may be empty."""
    if count == 1 or not box:
        return [box] * count
    dim, left = rng.randrange(len(box)), rng.randint(1, count - 1)
    cut = rng.randint(box[dim].start, box[dim].stop)
    halves = slice(box[dim].start, cut), slice(cut, box[dim].stop)
    first, second = ((*box[:dim], half, *box[dim + 1 :]) for half in halves)
    return partition(rng, first, left) + partition(rng, second, count - left)


def random_layout(rng, shape, dtype):
    """An array whose dimensions lie in any order, with any steps and at any alignment; and the
    memory around it."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 1, 2, -1, -2]) for _ in shape]
    outer = [shape[dim] * abs(steps[dim]) for dim in order]
    skew, dtype = rng.choice([0, 0, 1, 16]), np.dtype(dtype)
    memory = np.full(skew + math.prod(outer) * dtype.itemsize + 8, 0xA5, np.uint8)
    array = np.ndarray(outer, dtype, memory, skew).transpose(np.argsort(order).astype(int))
    return array[(*(slice(None, None, step) for step in steps), ...)], memory


def as_shard(array, box, shape):
    whole = array.shape == shape
    return array if whole else weights.Shard(array, [part.start for part in box], shape)


def rank_states(rng, tensors, size):
    states = [{} for _ in range(size)]
    for name, values in tensors.items():
        whole, count = tuple(slice(0, n) for n in values.shape), rng.randint(1, size)
        boxes = partition(rng, whole, count)
        for _ in range(rng.randint(0, size - count)):  # Alike, or only overlapping.
            boxes.append(rng.choice([*boxes, random_box(rng, values.shape)]))
        for state, box in zip(rng.sample(states, len(boxes)), boxes, strict=True):
            part = values[(*box, ...)]
            array, _ = random_layout(rng, part.shape, values.dtype)
            array[...] = part
            state[name] = as_shard(array, box, values.shape)
    return states


class Replica:
    def __init__(self, rng, tensors):
        self.state, self.places = {}, {}
        for name in rng.sample(list(tensors), rng.randint(1, len(tensors))):
            values = tensors[name]
            box = random_box(rng, values.shape)
            dtype = rng.choice(FLOATS) if values.dtype.kind == "f" else values.dtype
            array, memory = random_layout(rng, values[(*box, ...)].shape, dtype)
            self.state[name] = as_shard(array, box, values.shape)
            self.places[name] = array, memory, box

    def check(self, tensors):
        for name, (array, memory, box) in self.places.items():
            expected = tensors[name][(*box, ...)].astype(array.dtype)
            assert array.tobytes() == expected.tobytes(), name
            around = memory.copy()
            offset = array.ctypes.data - memory.ctypes.data
            if array.size:
                np.ndarray(
                    (*array.shape, array.itemsize), "u1", around, offset, (*array.strides, 1)
                )[...] = 0xA5
            assert (around == 0xA5).all(), f"bytes beside {name} have changed"

    def scribble(self, rng):
        array, _, _ = rng.choice(list(self.places.values()))
        if array.size:
            array[tuple(rng.randrange(n) for n in array.shape)] = np.zeros((), array.dtype)


def change(rng, tensors):
    for values in tensors.values():
        fresh = random_values(rng, values.shape, values.dtype)
        dice = np.random.default_rng(rng.getrandbits(32)).random(values.shape)
        np.copyto(values, fresh, where=dice < rng.choice([0, 0.001, 0.05, 1]))


def run(seed, trainer, readers, stack):
    rng = random.Random(seed)
    tensors = {
        f"layer {n}": random_values(rng, random_shape(rng), rng.choice(FLOATS * 4 + OTHERS))
        for n in range(rng.randint(1, 8))
    }
    size, keep, name = rng.randint(1, 4), rng.randint(1, 3), f"job {seed}"
    publishers = [
        stack.enter_context(weights.Publisher(trainer, name, rank=rank, size=size, keep=keep))
        for rank in range(size)
    ]
    subscribers = [stack.enter_context(weights.Subscriber(each, name)) for each in readers]
    # The first two want the same, so each can serve the other.
    wishes = [rng.random()] * 2 + [rng.random()]
    replicas = [Replica(random.Random(wish), tensors) for wish in wishes]
    sharding = rng.random()
    for version in itertools.accumulate(rng.choices([1, 1, 5], k=3)):
        sharding = rng.choice([sharding, sharding, rng.random()])
        states = rank_states(random.Random(sharding), tensors, size)
        towline.gather(
            [
                each.publish(state, version=version)
                for each, state in zip(publishers, states, strict=True)
            ]
        ).wait()
        pulls = [
            subscriber.pull(replica.state, after=version - 1, delta=rng.random() < 0.6)
            for subscriber, replica in zip(subscribers, replicas, strict=True)
        ]
        assert towline.gather(pulls).wait() == [version] * 3
        for replica in replicas:
            replica.check(tensors)
            if rng.random() < 0.3:
                replica.scribble(rng)
        change(rng, tensors)
    manifest = subscribers[0].manifest().wait()
    assert {name: info.shape for name, info in manifest.items()} == {
        name: values.shape for name, values in tensors.items()
    }


def test_pull_gives_what_slicing_and_casting_give(join, link):
    first = int(os.environ.get("TOWLINE_SEED", 0)) + (0 if link == "shm" else JOBS)
    trainer, readers = join(), [join() for _ in range(3)]
    for seed in range(first, first + JOBS):
        print("seed", seed)
        with contextlib.ExitStack() as stack:
            run(seed, trainer, readers, stack)
