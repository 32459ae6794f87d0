"""What the tests of `ucp` share. Import the fixtures that a file uses."""

import asyncio
import contextlib
import gc
import time
import types

import pytest
import ucp
from ucp._libs import ucx_api, utils_test
from ucp._libs.arr import Array

HOST = "127.0.0.1"
PATIENCE = 60
SIZES = [0, 1, 4096, 4097, 100_000, 3 << 20]


@pytest.fixture(autouse=True)
def fresh_worker():
    yield
    try:
        ucp.reset()
    except ucp.UCXError:  # A failed test's traceback holds its endpoints.
        gc.collect()


@pytest.fixture(params=["all", "tcp"])
def each_transport(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", request.param)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


async def started(coroutine):
    """A task that has run as far as it can."""
    task = asyncio.create_task(coroutine)
    for _ in range(3):
        await asyncio.sleep(0)
    return task


async def heard(child):
    """child.hear(), while the loop goes on."""
    await until(child.has_news)
    return child.hear()


async def connect():
    """Two endpoints of this process: the client's, and the listener's."""
    accepted = []
    listener = ucp.create_listener(accepted.append)
    client = await ucp.create_endpoint(HOST, listener.port)
    await until(lambda: accepted)
    listener.close()
    return client, accepted.pop()


async def connect_child(spawn, function, *args, **options):
    """Runs `await function(parent, ep, *args)` in a client process. Gives our end and the child."""

    def client(parent, port):
        async def main():
            ep = await ucp.create_endpoint(HOST, port)
            parent.tell()
            await function(parent, ep, *args)

        asyncio.run(main())

    accepted = []
    listener = ucp.create_listener(accepted.append)
    child = spawn(client, listener.port, **options)
    await heard(child)
    listener.close()
    return accepted.pop(), child


async def received(ep, size, **how):
    await ep.recv(into := bytearray(size), **how)
    return into


class Calls(list):
    """A callback that lists its calls' arguments."""

    def __call__(self, *args, **kwargs):
        self.append((*args, kwargs) if kwargs else args)


def drive(worker, condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        worker.progress()
    return value


def new_worker(**how):
    return ucx_api.UCXWorker(ucx_api.UCXContext(**how))


def listen(worker, error_handling=True, port=0):
    """A listener, and the list of the endpoints that it makes."""
    accepted = []

    def welcome(request):
        accepted.append(
            ucx_api.UCXEndpoint.create_from_conn_request(worker, request, error_handling)
        )

    return ucx_api.UCXListener(worker, port, welcome), accepted


def link(worker, error_handling=True):
    """Two endpoints of one worker that have carried a message."""
    listener, accepted = listen(worker, error_handling)
    client = ucx_api.UCXEndpoint.create(worker, HOST, listener.port, error_handling)
    drive(worker, lambda: accepted)
    utils_test.blocking_flush(client)
    listener.close()
    return client, accepted.pop()


@pytest.fixture
def low():
    """`worker`, with the endpoints `client` and `server`."""
    context = ucx_api.UCXContext()
    with contextlib.closing(context):
        low = types.SimpleNamespace(worker=ucx_api.UCXWorker(context))
        low.client, low.server = link(low.worker)
        yield low


def link_child(worker, spawn, function, *args, error_handling=True, **options):
    """Runs `function(parent, worker, ep, *args)` in a client. Gives our end and the child."""

    def client(parent, port):
        worker = new_worker()
        ep = ucx_api.UCXEndpoint.create(worker, HOST, port, True)
        utils_test.blocking_flush(ep)
        parent.tell()
        return function(parent, worker, ep, *args)

    listener, accepted = listen(worker, error_handling)
    child = spawn(client, listener.port, **options)
    drive(worker, child.has_news)
    child.hear()
    drive(worker, lambda: accepted)
    listener.close()
    return accepted.pop(), child


def post(worker, size, tag, **how):
    """Starts a receive. Gives its buffer, and the calls of its callback."""
    into, calls = bytearray(size), Calls()
    ucx_api.tag_recv_nb(worker, Array(into), size, tag, calls, **how)
    return into, calls
