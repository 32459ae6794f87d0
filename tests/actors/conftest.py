"""Fixtures for actors. A test that is a coroutine function runs on its module's loop.

pool    One pool of two processes for a whole module, since a process costs 0.2 s.
"""

import asyncio
import inspect

import pytest

from towline import actors


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module", autouse=True)
def token_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(folder := tmp_path_factory.mktemp("config")))
        patch.delenv("TOWLINE_TOKEN", raising=False)
        yield folder


@pytest.fixture(scope="module")
def pool(run):
    pool = run(actors.start_pool(processes=2))
    yield pool
    run(pool.close())


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in wanted}
    pyfuncitem._request.getfixturevalue("run")(pyfuncitem.obj(**arguments))
    return True
