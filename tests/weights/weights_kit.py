"""States whose every element follows from a version, and trainers and replicas in processes."""

import numpy as np

import towline
from harness import pattern
from towline import weights

SHAPES = {"embedding": (700, 512), "attention": (512, 512), "bias": (512,), "scale": ()}


def model(version, shapes=SHAPES):
    """No element is the same in two versions."""
    state = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        words = pattern(4 * int(np.prod(shape)), seed).view(np.uint32)
        state[name] = ((words >> 20) + version).astype(np.float32).reshape(shape)
    return state


def blank(shapes=SHAPES, dtype=np.float32):
    return {name: np.full(shape, -1, dtype) for name, shape in shapes.items()}


def size_of(state):
    return sum(array.nbytes for array in state.values())


def shard(state, rank, size, dim=0):
    """Views of that rank's share of each tensor. One with too few dimensions is held by all."""
    part = {}
    for name, whole in state.items():
        if whole.ndim <= dim:
            part[name] = whole
            continue
        start, stop = (whole.shape[dim] * n // size for n in (rank, rank + 1))
        local = whole[(slice(None),) * dim + (slice(start, stop),)]
        offsets = [start if d == dim else 0 for d in range(whole.ndim)]
        part[name] = weights.Shard(local, offsets, whole.shape)
    return part


def equal(state, expected):
    def local(value):
        return value.local if isinstance(value, weights.Shard) else value

    return all(np.array_equal(local(state[name]), local(expected[name])) for name in state)


def node_of(directory):
    return directory._handle.node()


def bytes_read(directory):
    return node_of(directory).stats()["region_bytes_read"]


def trainer(parent, url, rank=0, size=1, alike=False, lease=60.0, offset=0):
    """Publishes each version that it hears, with the values of `version + offset`."""
    with towline.Node() as node:
        publisher = weights.Publisher(node.join(url, lease=lease), "m", rank=rank, size=size)
        parent.tell()
        while (version := parent.hear()) is not None:
            state = model(version + offset)
            publisher.publish(state if alike else shard(state, rank, size), version=version).wait()
            parent.tell()


def start_trainer(spawn, *args, **options):
    child = spawn(lambda parent: trainer(parent, *args, **options))
    child.hear()
    return child


def publish(version, *children):
    for child in children:
        child.tell(version)
    for child in children:
        child.hear()


def replica(parent, url):
    """Pulls after each version that it hears, and tells which it got."""
    with towline.Node() as node, weights.Subscriber(node.join(url), "m") as subscriber:
        state = blank()
        while True:
            version = subscriber.pull(state, after=parent.hear()).wait()
            assert equal(state, model(version))
            parent.tell(version)
