"""A store's server is killed, restarted or frozen."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from store_kit import across_processes, kinds, served

import towline
from harness import LARGE, MiB, eventually, pattern, same, within
from harness.checks import short_timeout


@served
@pytest.mark.tls
def test_client_goes_on_after_the_server_restarts(server, pool):
    with towline.open_store(server.url) as store:
        assert store.add("n", 5) == 5
        waiting = pool.submit(store.get, "late", timeout=30)
        server.restart()
        assert store.add("n", 1) == 1
        store.set("late", "here")
        assert waiting.result(30) == b"here"


@served
def test_calls_wait_for_a_server_that_is_away_but_not_for_ever(server, pool):
    store, doomed = (towline.open_store(server.url, timeout=60) for _ in range(2))
    with store, doomed:
        server.kill()
        opening = pool.submit(towline.open_store, server.url, timeout=60)
        setting, ended = pool.submit(store.set, "key", "late"), pool.submit(doomed.keys)
        with within(9, at_least=0.2), pytest.raises(towline.ConnectError, match=str(server.port)):
            towline.open_store(server.url, timeout=0.2)
        doomed.close()
        assert isinstance(ended.exception(30), towline.Closed)
        server.start()
        setting.result(30)
        with opening.result(30) as opened:
            assert opened.get("key") == b"late"


@served
@pytest.mark.parametrize("size", [1, 4 * MiB])
def test_frozen_server_gives_timeout_and_no_stale_answer_later(server, size):
    with towline.open_store(server.url, timeout=short_timeout()) as store:
        with within(30, at_least=short_timeout()):  # The silence may count from the last answer.
            store.set("other", "right")
            server.freeze()
            with pytest.raises(towline.Timeout, match="may or may not"):
                store.set("key", bytes(size))
        server.thaw()
        assert store.get("other", timeout=30) == b"right"


@kinds("tcp")
def test_directory_waits_for_its_store_for_the_nodes_peer_timeout(server, new_node):
    with within(30, at_least=short_timeout()):
        directory = new_node(peer_timeout=short_timeout()).join(server.url)
        server.freeze()
        with pytest.raises(towline.Timeout, match=f"silent for {short_timeout()} s"):
            directory.members()
    server.thaw()


@kinds("tcp")
def test_ctrl_c_ends_a_large_write_to_a_frozen_server(link, server):
    with towline.open_store(server.url, timeout=60) as store:
        server.freeze()
        with within(30), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            store.set("key", bytes(16 * MiB))
        server.thaw()
        store.set("key", "later")
        assert store.get("key") == b"later"


@served
def test_frozen_server_holds_up_neither_ctrl_c_nor_closing(server, new_node):
    node = new_node()
    directory, store = node.join(server.url), towline.open_store(server.url, timeout=60)
    node.join(server.url)
    server.freeze()
    with within(30), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        store.keys()
    with within(9):  # The directories would wait for their store for 10 s.
        leaving = directory.close()
        store.close()
        node.close().wait()
        leaving.wait()


@served
def test_add_whose_answer_is_lost_is_not_repeated(server, pool):
    def add_until(stop):
        while not stop.is_set():
            store.add("n", 1)

    with towline.open_store(server.url) as store:
        failure = None
        while not failure:  # Until the kill comes in the middle of an add.
            stop = threading.Event()
            adding = pool.submit(add_until, stop)
            store.get("n", timeout=30)
            server.restart()
            stop.set()
            failure = adding.exception(30)
        assert isinstance(failure, towline.PeerLost)
        assert "may or may not" in str(failure)
        assert store.keys() == []


@across_processes
@pytest.mark.tls
def test_members_come_back_to_a_store_that_forgot_them(kind, url, new_node, request, tmp_path):
    a, b = (new_node().join(url, name=name, lease=short_timeout()) for name in "ab")
    b.update({"step": 2})
    changes = a.changes(timeout=30)
    if kind == "file":
        shutil.rmtree((tmp_path / "the store").rename(tmp_path / "old"), ignore_errors=True)
    else:
        request.getfixturevalue("server").restart()
    eventually(lambda: list(a.members()) == ["a", "b"], 30)
    assert a.members()["b"].metadata == {"step": 2}
    new_node().join(url, name="c")
    assert next(changes) == ("joined", "c")


@served
def test_transfers_and_connections_go_on_while_the_store_is_away(server, new_node):
    a, b = (new_node().join(server.url, name=name, lease=0.15) for name in "ab")
    to_b, to_a = towline.gather([a.connect("b"), b.connect("a")]).wait()
    server.kill()
    to_c = a.connect("c")
    assert a.connect("b").wait() is to_b  # It waits for the store for longer than a lease.
    to_b.send(pattern(LARGE))
    assert same(to_a.recv().wait().data, pattern(LARGE))
    server.start()
    c = new_node().join(server.url, name="c")
    eventually(lambda: list(c.members()) == ["a", "b", "c"], 30)
    assert to_c.wait().alive


EXIT = """
import sys, threading, towline
store = towline.open_store(sys.argv[1])
changes = towline.Node().join(store, lease=0.1).changes()
threading.Thread(target=store.get, args=["never"], kwargs={"timeout": None}, daemon=True).start()
print(flush=True)
sys.stdin.read()
"""


@served
def test_frozen_server_does_not_hold_up_an_exit(server):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", EXIT, server.url], **pipes) as child:
        child.stdout.readline()
        server.freeze()
        with within(9):  # Less than the store's timeout.
            assert (child.communicate()[1], child.returncode) == (b"", 0)
