"""Fixtures. A test that uses `kind`, itself or through another fixture, runs on every store.

server      The process behind a "tcp" or "redis" store: see store_kit.Server.
url         Of an empty store that several processes can open.
store       An empty store.
pool        Threads, for calls that block.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_kit import DictStore, RedisServer, TcpServer

import towline


@pytest.fixture(params=["memory", "file", "tcp", "redis", "own"])
def kind(request):
    return request.param


@pytest.fixture
def server(kind, tmp_path):
    with contextlib.closing(TcpServer() if kind == "tcp" else RedisServer(tmp_path)) as server:
        server.start()
        yield server


@pytest.fixture
def url(kind, tmp_path, request):
    if kind == "file":
        return (tmp_path / "the store").as_uri()
    return request.getfixturevalue("server").url


@pytest.fixture
def store(kind, request):
    with contextlib.ExitStack() as stack:
        if kind == "own":
            store = DictStore().prefixed("")  # As the library sees it.
        elif kind == "memory":
            store = towline.open_store("memory://")
        elif kind == "tcp" and "url" not in request.fixturenames:
            store = towline.open_store(stack.enter_context(towline.serve_store()).url)
        else:
            store = towline.open_store(request.getfixturevalue("url"))
        yield stack.enter_context(store)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool
