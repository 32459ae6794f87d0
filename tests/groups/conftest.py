"""ranks(size, function, *args) starts function(parent, group, *args) on each rank of a new group.

It gives the children. `hosts` has a host for each rank, and other options go to Group().
"""

import itertools
from pathlib import Path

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
