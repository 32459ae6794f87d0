"""Ranks publish and replicas pull, while the test freezes, kills and restarts them all.

TOWLINE_SOAK=MINUTES repeats the test with new seeds; TOWLINE_SEED gives the first.
"""

import contextlib
import itertools
import os
import random
import time

import numpy as np
import pytest
from weights_kit import SHAPES, blank, equal, model, shard

import towline
from harness import Child
from towline import weights

SOAK = 60 * float(os.environ.get("TOWLINE_SOAK", 0))
RANKS, REPLICAS = 2, 4
PEER_TIMEOUT, LONGEST_FREEZE = 1.0, 1.5
BASE = model(0)


def weights_of(version):
    """Each version changes 2% of the elements, and every tenth all of them."""
    state = {}
    for name, array in BASE.items():
        places = np.arange(array.size).reshape(array.shape)
        changes = (version + places) // 50 % 1000 + version // 10 % 1000
        state[name] = np.array(array + changes, np.float32)
    return state


def join(node, url):
    """The store has a timeout of its own, since it is not what the test breaks."""
    return node.join(towline.open_store(url, timeout=60))


def rank_main(parent, url, rank):
    """Publishes the newest version that it has heard."""
    with towline.Node(peer_timeout=PEER_TIMEOUT) as node:
        publisher = weights.Publisher(join(node, url), "m", rank=rank, size=RANKS)
        while True:
            version = parent.hear()
            while parent.has_news():
                version = parent.hear()
            publisher.publish(shard(weights_of(version), rank, RANKS), version=version).wait()


def replica_main(parent, url, seed):
    """Pulls until it has the version that it hears, and tells each version that it gets."""
    rng, version, last = random.Random(seed), None, None
    dim, dtype = rng.choice([(0, np.float32), (0, np.float32), (1, np.float64)])
    whole = blank(SHAPES, dtype)
    state = shard(whole, 0, 1 + dim, dim)
    with towline.Node(peer_timeout=PEER_TIMEOUT) as node:
        subscriber = weights.Subscriber(join(node, url), "m")
        while last is None or version != last:
            if parent.has_news():
                last = parent.hear()
                continue
            timeout = rng.choice([0.5, 0.5, 0.5, rng.random() / 50]) if last is None else None
            pull = subscriber.pull(state, after=version, delta=rng.random() < 0.5, timeout=timeout)
            try:
                found = pull.wait()
            except towline.Timeout:
                continue
            assert version is None or found > version
            version = found
            assert equal(state, shard(weights_of(version), 0, 1 + dim, dim)), f"{version} is mixed"
            parent.tell(version)
            if rng.random() < 0.2:
                whole["embedding"][rng.randrange(700), 0] = -1
        parent.tell(None)
        parent.hear()


def run(seed, seconds, url, stack):
    rng, children, frozen, pulled = random.Random(seed), {}, {}, []

    def start(place):
        role, number = place
        arguments = (
            (rank_main, url, number) if role == "rank" else (replica_main, url, rng.random())
        )
        children[place] = Child(*arguments)

    def tell_ranks(version):
        for rank in range(RANKS):
            children["rank", rank].tell(version)

    stack.callback(lambda: [child.kill() for child in children.values()])
    for place in [("rank", n) for n in range(RANKS)] + [("replica", n) for n in range(REPLICAS)]:
        start(place)
    versions, end = itertools.count(), time.monotonic() + seconds
    while time.monotonic() < end:
        tell_ranks(next(versions))
        time.sleep(rng.random() / 10)
        for number in range(REPLICAS):
            while children["replica", number].has_news():
                pulled.append(children["replica", number].hear())
        for place in [place for place, until in frozen.items() if until < time.monotonic()]:
            del frozen[place]
            children[place].thaw()
        place, dice = rng.choice(list(children)), rng.random()
        if dice < 0.1:
            frozen.pop(place, None)
            children[place].kill()
            children[place].finish()
            start(place)
        elif dice < 0.2 and place not in frozen:
            children[place].freeze()
            frozen[place] = time.monotonic() + LONGEST_FREEZE * rng.random() ** 3
    for place in frozen:
        children[place].thaw()
    tell_ranks(last := next(versions))
    replicas = [children["replica", n] for n in range(REPLICAS)]
    for replica in replicas:
        replica.tell(last)
    for replica in replicas:
        pulled += iter(replica.hear, None)
    print(f"{last + 1} versions, and {len(pulled)} pulls that ended well")
    assert pulled.count(last) == REPLICAS


@pytest.mark.timeout(SOAK + 120)
def test_weights_chaos(link):
    end = time.monotonic() + SOAK / 2
    for seed in itertools.count(int(os.environ.get("TOWLINE_SEED", 1))):
        print("seed", seed)
        with towline.serve_store() as store, contextlib.ExitStack() as stack:
            run(seed, 10 if SOAK else 2, store.url, stack)
        if time.monotonic() >= end:
            break
