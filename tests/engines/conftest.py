"""Real engines, which run once on the library that they were written for and once on its layer.

`make test-engines` runs each engine's tests in an environment of its own. An engine has:

requirements-NAME*.txt  every package that it needs besides torch, since pip adds no dependencies
test_NAME*.py           its tests
"""

import os
import socket

import pytest

ENGINE = os.environ.get("ENGINE")


def pytest_configure():
    if ENGINE:
        os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin, and crawl on a busy machine.


def pytest_ignore_collect(collection_path):
    if collection_path.match("test_*.py") and not collection_path.match(f"test_{ENGINE}*.py"):
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    """Engines choose an interface by themselves, and some report their use."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("engines need a network namespace with only lo: run `make test-engines`")
