"""What xoscar's tests share. They all run on one event loop, so that a pool can serve many."""

import asyncio
import atexit
import functools
import os
from pathlib import Path

import pytest
import xoscar as xo

_runner = asyncio.Runner()
atexit.register(_runner.close)


def on_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return _runner.run(test(*args, **kwargs))

    return run


def module_environment():
    """A fixture under which pools have a token, and import what the tests do."""

    @pytest.fixture(scope="module", autouse=True)
    def environment():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TOWLINE_TOKEN", "the xoscar tests")
            patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
            yield

    return environment


def shared_pool(n_process, **options):
    """A fixture with a pool for the whole module."""

    @pytest.fixture(scope="module")
    def pool():
        pool = _runner.run(xo.create_actor_pool("127.0.0.1", n_process, **options))
        yield pool
        _runner.run(pool.stop())

    return pool


def create(pool, index, cls, *args, **kwargs):
    """Makes an actor in the main pool (0) or in a sub-pool."""
    strategy = xo.allocate_strategy.ProcessIndex(index)
    address = pool.external_address
    return xo.create_actor(cls, *args, address=address, allocate_strategy=strategy, **kwargs)


async def addresses(pool):
    return (await xo.get_pool_config(pool.external_address)).get_external_addresses()


async def until(check):
    """Waits until `check()`, plain or async, is true."""
    async with asyncio.timeout(60):
        while not (await found if asyncio.iscoroutine(found := check()) else found):
            await asyncio.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


everywhere = pytest.mark.parametrize("index", [0, 1], ids=["main", "sub"])
