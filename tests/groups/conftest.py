"""ranks(size, function, *args) starts function(parent, group, *args) on each rank of a new group.

It gives the children. `hosts` has a host for each rank, and other options go to Group().
members(size) gives a harness.Remote for each rank instead, with the group in `side.group`.
"""

import itertools
from pathlib import Path

import numpy as np
import pytest

import towline


@pytest.fixture
def store_url(tmp_path):
    return (tmp_path / "store").as_uri()


@pytest.fixture
def ranks(spawn, store_url):
    names = itertools.count()

    def be_rank(parent, rank, size, options, function, args):
        with towline.open_store(store_url) as store:
            group = towline.Group(store, rank, size, **options)
        with group:
            return function(parent, group, *args)

    def ranks(size, function, *args, hosts=None, **options):
        options = {"name": f"group {next(names)}", "timeout": 50, **options}
        env = {"PYTHONPATH": str(Path(__file__).parent)}
        return [
            spawn(be_rank, rank, size, options, function, args, env=env, host=host)
            for rank, host in enumerate(hosts or [None] * size)
        ]

    return ranks


@pytest.fixture
def members(link, remote, store_url):
    def form(side, rank, size):
        store = towline.open_store(store_url)
        side.group = towline.Group(store, rank, size, node=side.node, timeout=30)
        side.group.all_to_all(np.ones(size), np.ones(size), tag=1).wait()  # Opens all connections.

    def members(size, peer_timeouts=()):
        children = [remote(peer_timeout=seconds) for seconds in peer_timeouts]
        children += [remote() for _ in range(size - len(children))]
        for rank, child in enumerate(children):
            child.start(form, rank, size)
        for child in children:
            child.hear()
        return children

    return members
