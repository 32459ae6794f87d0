"""What the tests of regions share."""

import numpy as np
import pytest

from harness import pattern

each_memory = pytest.mark.parametrize("memory", ["ordinary", "allocated"])


def filled(node, memory, size, seed=0):
    if memory == "ordinary":
        return pattern(size, seed)
    array = np.frombuffer(node.allocate(size), np.uint8)
    array[:] = pattern(size, seed)
    return array


def expose(side, size, memory="ordinary", writable=True, name="kv", seed=0):
    """A step of a Remote."""
    side.memory = filled(side.node, memory, size, seed)
    side.region = side.node.expose(name, side.memory, writable=writable)


def scatter(count, length, seed=0):
    """Blocks that cover `count * length` bytes on both sides, in a shuffled order on each."""
    rng = np.random.default_rng(seed)
    places = [rng.permutation(count) * length for _ in range(2)]
    return np.stack([*places, np.full(count, length)], axis=1)


def apply(blocks, local, remote, *, reads):
    for here, there, length in blocks:
        if reads:
            local[here : here + length] = remote[there : there + length]
        else:
            remote[there : there + length] = local[here : here + length]
