"""What the tests of `dlslime` share. Import the fixtures that a file uses."""

import concurrent.futures
import contextlib
import json
import threading

import dlslime
import numpy as np
import pytest

import towline


@pytest.fixture
def url():
    """A registry of the test's own, which spares it the process that the layer would start."""
    with towline.serve_store() as store:
        yield store.url.replace("tcp://", "http://")


@pytest.fixture
def new_agent(url, adopt):
    with contextlib.ExitStack() as stack:
        yield lambda alias=None, **how: stack.enter_context(dlslime.PeerAgent(url, alias, **how))


@pytest.fixture
def agents(new_agent):
    """Two connected agents, "a" and "b"."""
    a, b = new_agent("a"), new_agent("b")
    a.connect_to("b").wait()
    return a, b


def register(owner, name, content):
    """Registers an array with those bytes, or that many dots. Gives it, and its handle."""
    array = np.frombuffer(bytearray(b"." * content if type(content) is int else content), np.uint8)
    _registered.append(array)  # It must outlive its owner, whatever the test does.
    return array, owner.register_memory_region(name, array.ctypes.data, 0, array.nbytes)


_registered = []


@pytest.fixture(autouse=True)
def memory():
    yield
    _registered.clear()


def chunk(array):
    return array.ctypes.data, 0, array.nbytes


def through_json(value):
    return json.loads(json.dumps(value))


def in_thread(function, *args):
    """A future. Its thread is a daemon, so that a failed test cannot hang the run."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def stays_pending(*futures):
    return not concurrent.futures.wait(futures, 0.05).done
