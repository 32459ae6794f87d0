"""What is particular to one kind of store: URLs, layouts, tokens and users' own classes."""

import fcntl
import hashlib
import pickle
import random
import struct
import time
from pathlib import Path

import pytest
from store_kit import DictStore, across_processes, has

import towline
from harness import KiB, MiB, descriptors, eventually, outcome, pattern, same, within
from harness.checks import short_timeout

CALL = "towline.store"


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("", "memory://"),
        ("127.0.0.1", "tcp://host:port"),
        ("memory://name", "memory://"),
        ("file://relative", "three slashes"),
        ("tcp://127.0.0.1", "no port"),
    ],
)
def test_wrong_url_names_the_cure(url, cure):
    with pytest.raises(ValueError, match=cure):
        towline.open_store(url)


@pytest.mark.parametrize(
    "url",
    [
        "etcd://user:secret@127.0.0.1",
        "unix:///socket?password=secret",
        "tcp://user:secret@127.0.0.1",
        "redis://:secret/@127.0.0.1:0",
        "redis://:secret?secret@127.0.0.1:0",
        "valkey://127.0.0.1:port?password=secret@secret",
    ],
)
def test_wrong_url_is_named_without_its_password(url):
    if url.startswith(("redis", "valkey")):
        pytest.importorskip("redis")
    with pytest.raises(ValueError, match="redis://") as failure:
        towline.open_store(url)
    assert "secret" not in str(failure.value)


def test_errors_call_a_store_by_its_public_name():
    store = towline.open_store("memory://")
    for call in (store.add, lambda: "key" in store, lambda: towline.open_store(store)):
        with pytest.raises(TypeError, match=r"\bStore\b"):
            call()


def test_urls_are_read_as_people_write_them(tmp_path, new_node, monkeypatch):
    with towline.serve_store(("127.0.0.1", 0)) as served:
        served.set("key", "tcp")
        for url in (f" {served.url.upper()}/\n", served.url.removeprefix("tcp://")):
            with towline.open_store(url) as store:
                assert (store.get("key"), store.url) == (b"tcp", served.url)
    folder = tmp_path / "new" / "100% größe"
    towline.open_store(folder.as_uri()).set("key", "file")
    monkeypatch.chdir(folder.parent)
    for url in (f"file://{folder}", f"FILE://localhost{folder}/", folder, Path(folder.name)):
        assert towline.open_store(url).get("key") == b"file"
    new_node().join(folder, name="by path")
    assert "by path" in new_node().join(folder.as_uri()).members()
    assert folder.stat().st_mode & 0o077 == 0


def test_each_memory_store_is_new_and_none_is_pickled():
    first = towline.open_store("memory://")
    first.set("key", "")
    assert towline.open_store("memory://").keys() == []
    with pytest.raises(TypeError, match="pass its url"):
        pickle.dumps(first)


def file_of(folder, key):
    return folder / hashlib.sha256(key.encode()).hexdigest()


def test_file_layout_is_as_documented(tmp_path):
    (tmp_path / "format").write_text("towline store 1\n")
    file_of(tmp_path, "a/b").write_bytes(b"0 3 2\na/bhi")
    file_of(tmp_path, "past").write_bytes(b"1000 4 0\npast")
    store = towline.open_store(tmp_path.as_uri())
    assert (store.get("a/b"), has(store, "past"), store.keys()) == (b"hi", False, ["a/b"])
    store.set("../n", "x", ttl=100)
    expiry, rest = file_of(tmp_path, "../n").read_bytes().split(b" ", 1)
    assert (rest, round(int(expiry) / 1e9 - time.time(), -2)) == (b"4 1\n../nx", 100)
    files = {
        tmp_path / "format",
        tmp_path / "lock",
        *(file_of(tmp_path, k) for k in ("a/b", "../n")),
    }
    assert set(tmp_path.iterdir()) == files


def test_file_store_refuses_a_later_format_and_leaves_it_alone(tmp_path):
    store = towline.open_store(tmp_path.as_uri())
    assert (tmp_path / "format").read_text() == "towline store 1\n"
    (tmp_path / "format").write_text("towline store 2\n")
    for call in (lambda: towline.open_store(tmp_path.as_uri()), lambda: store.set("key", "")):
        with pytest.raises(towline.Unsupported, match=r"format 2.*Upgrade"):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["format"]


@pytest.mark.parametrize("content", [b"", b"0 3 9\nkeyshort", b"0 -3 2\nkey", b"0 3 0 key"])
def test_damaged_file_is_named_and_spoils_only_its_key(tmp_path, content):
    store = towline.open_store(tmp_path.as_uri())
    store.set("other", "")
    file_of(tmp_path, "key").write_bytes(content)
    with pytest.raises(towline.Mismatch, match=file_of(tmp_path, "key").name):
        store.get("key")
    assert store.keys() == ["other"]
    store.set("key", "mended")
    assert store.get("key") == b"mended"


def write_for_ever(parent, url):
    store = towline.open_store(url)
    values = [bytes([n]) * MiB for n in (1, 2)]
    store.set("key", values[1])
    parent.tell()
    while True:
        for value in values:
            store.set("key", value)


def test_writer_killed_in_mid_write_leaves_the_old_value_or_the_new(tmp_path, spawn):
    store, rng = towline.open_store(tmp_path.as_uri()), random.Random(8)
    draft, caught = file_of(tmp_path, "key").with_suffix(".new"), 0
    while caught < 5:
        writer = spawn(write_for_ever, store.url)
        writer.hear()
        time.sleep(rng.uniform(0, 0.003))
        writer.kill()
        caught += draft.exists()
        assert store.get("key") in (b"\1" * MiB, b"\2" * MiB)
        assert store.keys() == ["key"]
        store.delete("key")
        assert not draft.exists()


def test_frozen_writer_holds_up_only_writers_of_its_key_and_not_for_ever(tmp_path):
    store = towline.open_store(tmp_path.as_uri(), timeout=0.1)
    store.set("key", "old")
    with open(tmp_path / "lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(file_of(tmp_path, "key").name[:12], 16))
        with within(9, at_least=0.1), pytest.raises(towline.Timeout, match="frozen"):
            store.set("key", "new")
        assert (store.get("key"), store.add("other", 1)) == (b"old", 1)


def test_served_store_takes_the_token(link, new_node, monkeypatch):
    with towline.serve_store(token="sesame") as served:
        for token in (None, "guess"):
            with within(9), pytest.raises(towline.AuthError):
                towline.open_store(served.url, token=token)
        assert new_node(token="sesame").join(served.url, name="in").members().keys() == {"in"}
        monkeypatch.setenv("TOWLINE_TOKEN", "sesame")
        with towline.open_store(served.url) as store:
            store.set("large", bytes(MiB))
            assert store.get("large") == served.get("large") == bytes(MiB)


def request(opcode, key, number=0):
    return struct.pack("<IIIBxxxq", len(key), 0, 0, opcode, number) + key + b"\0"


@pytest.mark.parametrize("size", [1, MiB])
def test_waiter_gets_a_key_that_is_set_just_before_the_server_closes(link, new_node, size):
    with towline.serve_store() as served:
        peer = new_node().connect(served.url.removeprefix("tcp://")).wait()
        answer = peer.call(CALL, request(1, b"last", number=60 * 10**9))
        peer.call(CALL, request(1, b"other")).wait()  # Calls are served in order.
        served.set("last", pattern(size))
        served.close()
        assert same(answer.wait()[16:], pattern(size))


def test_server_survives_what_is_not_a_request(new_node):
    with towline.serve_store() as served:
        node, address = new_node(), served.url.removeprefix("tcp://")
        peer = node.connect(address).wait()
        for message, text in [
            (b"", b"protocol"),
            (request(9, b"key"), b"protocol"),
            (request(1, b"key")[:-1], b"protocol"),
            (request(1, b"key") + b"!", b"protocol"),
            (request(1, b"key") * 65537, b"protocol"),
            (request(1, b"k\0y"), b"protocol"),
            (request(2, b"key", number=-1), b"time"),
            (request(2, b"k" * 1025), b"1024"),
        ]:
            assert text in bytes(peer.call(CALL, message).wait())
        for message in (b"", b"hello", bytes(MiB)):
            peer = node.connect(address).wait()
            outcome(peer.send(message))
            assert outcome(peer.recv()) is towline.PeerLost
        with towline.open_store(served.url) as store:
            assert store.keys() == []


def test_frozen_client_holds_up_nobody(link, spawn):
    def read_for_ever(parent, url):
        with towline.open_store(url) as store:
            while True:
                store.get("large")
                store.set("read", "")

    with towline.serve_store() as served, towline.open_store(served.url) as store:
        served.set("large", bytes(16 * MiB))
        reader = spawn(read_for_ever, served.url)
        store.get("read", timeout=30)
        reader.freeze()
        assert store.add("n", 1) == 1
        assert len(store.get("large")) == 16 * MiB
        reader.kill()


def test_threads_share_one_connection(pool):
    with towline.serve_store() as served, towline.open_store(served.url) as store:
        before = descriptors()
        waiting = [pool.submit(store.get, "late", timeout=30) for _ in range(8)]
        assert list(pool.map(store.add, "abcdefgh", range(8))) == list(range(8))
        assert descriptors() <= before
        store.set("late", "here")
        assert {call.result() for call in waiting} == {b"here"}


def test_large_value_on_a_slow_link_outlasts_the_timeout(network, spawn):
    def serve(parent):
        with towline.serve_store("10.7.0.2:0") as served:
            parent.tell(served.url)
            parent.hear()

    def use(parent, url):
        value = pattern(1600 * KiB).tobytes()
        with towline.open_store(url, timeout=short_timeout()) as store:
            with within(60, at_least=short_timeout() + 1):
                assert store.compare_set("large", None, value)  # This is never repeated.
            with within(60, at_least=short_timeout() + 1):
                return store.get("large") == value

    here, there = network.slow_hosts()
    server = spawn(serve, host=there, fresh=True)
    assert spawn(use, server.hear(), host=here, fresh=True).join()
    server.tell()


def test_listener_that_is_no_store_is_named(new_node):
    store = towline.open_store("tcp://" + new_node().listen().address)
    with store, within(9), pytest.raises(towline.Mismatch, match="serves no store"):
        store.get("key", timeout=30)


def test_stores_and_directories_leave_no_descriptor(tmp_path):
    def use():
        with towline.serve_store() as served, towline.Node() as node:
            node.join(served.url).changes()
            node.join(tmp_path.as_uri()).members()

    use()
    before = descriptors()
    for _ in range(5):
        use()
    eventually(lambda: descriptors() <= before)


def test_object_with_only_set_get_and_add_cannot_hold_a_directory(new_node):
    class Plain:
        set = add = print
        get = {}.get

    with pytest.raises(towline.Unsupported, match="wrap Plain in a subclass"):
        new_node().join(Plain())


def test_exception_of_a_users_store_reaches_the_caller_as_itself(new_node):
    class Broken(DictStore):
        def compare_set(self, key, expected, value):
            raise PermissionError("read only")

    with pytest.raises(PermissionError, match="read only"):
        new_node().join(Broken())
    with pytest.raises(towline.Unsupported, match=r"Store has no get\(\)"):
        new_node().join(towline.Store())
    with pytest.raises(TypeError, match="open_store"):
        new_node().join(5)


@across_processes
def test_launched_ranks_meet_at_a_store_of_any_kind(url, spawn):
    def rank(parent):
        with towline.Group.from_env(timeout=20) as group:
            group.barrier().wait()
            return group.rank, group.size

    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TOWLINE_STORE": url}
    ranks = [spawn(rank, env={**env, "RANK": number}) for number in "01"]
    assert [child.join() for child in ranks] == [(0, 2), (1, 2)]
