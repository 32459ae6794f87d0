"""These tests import `nixl`, `starway`, `ucp` and `xoscar` by those names, as programs do.

They get towline's layers, as under `towline compat`. `make test-peers` sets REAL_LIBRARY, and runs
them where the real library is installed, but for those marked `ours`.

A test may be `async def`: it then runs in an event loop of its own.
"""

import asyncio
import atexit
import importlib
import inspect
import os
import sys
from pathlib import Path

import ports
import pytest

import towline

REAL_LIBRARY = os.environ.get("REAL_LIBRARY")
LAYERS = [] if REAL_LIBRARY else [str(Path(towline.__file__).parent / "compat/_path")]

sys.path[:0] = LAYERS


def pytest_configure(config):
    config.addinivalue_line("markers", "ours: towline's own choice, so not for the real library")


def pytest_collection_finish():
    if REAL_LIBRARY and importlib.import_module(REAL_LIBRARY).__name__ != REAL_LIBRARY:
        raise pytest.UsageError(f"`import {REAL_LIBRARY}` does not give the real library")


def pytest_sessionfinish(exitstatus):
    if REAL_LIBRARY == "nixl":  # The wheel's copy of libnl crashes in its destructor.
        atexit.register(lambda: (sys.stdout.flush(), os._exit(exitstatus)))


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(
        test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    )
    return True


@pytest.fixture(autouse=True)
def _environment(request, monkeypatch):
    """Keeps traffic on loopback, and lets new interpreters import what the test does."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCXPY_IFNAME", "lo")
    monkeypatch.setenv("UCXPY_CONNECT_TIMEOUT", "100")  # A busy machine may need more than 5 s.
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([*LAYERS, str(request.path.parent)]), prepend=os.pathsep
    )


@pytest.fixture(autouse=True)
def _ports():
    with ports.held:
        yield
