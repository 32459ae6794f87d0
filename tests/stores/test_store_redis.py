"""What is particular to a store in Redis: its layout, its index, its users and its failovers."""

import contextlib
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from store_kit import has

import towline
from harness import eventually

RIGHTS_OF_FIRST_RELEASE = "~towline:* +get +set +del +incrby +scan +eval +select"


@pytest.fixture
def kind():
    return "redis"


def test_redis_layout_is_as_documented_and_a_later_one_is_refused(server):
    with server.client() as raw, towline.open_store(server.url) as store:
        raw.mset({"towline:key:a/b": "hi", "somebody else's": ""})
        store.set("n", "1", ttl=100)
        assert (store.get("a/b"), store.keys()) == (b"hi", ["a/b", "n"])
        assert raw.mget("towline:format", "towline:key:n") == [b"1", b"1"]
        assert 50 < raw.ttl("towline:key:n") <= 100
        raw.set("towline:format", 2)
        with pytest.raises(towline.Unsupported, match=r"format 2.*Upgrade"):
            towline.open_store(server.url)


def test_redis_takes_its_password_from_the_url_and_never_shows_it(server):
    server.kill()
    server.start("--requirepass", "sesame")
    for url in (server.url, server.url.replace("//", "//:hunter2@")):
        with pytest.raises(towline.AuthError, match="password") as failure:
            towline.open_store(url)
        assert "hunter2" not in str(failure.value)
    urls = [server.url.replace("//", "//:sesame@") + "/3", server.url + "/3?password=sesame"]
    for n, url in enumerate([*urls, urls[0].replace("redis", "Valkey")], 1):
        with towline.open_store(url) as store:
            assert store.add("n", 1) == n
            assert repr(store).endswith(f"://127.0.0.1:{server.port}/3>")


def test_redis_url_changes_no_bytes_and_is_refused_where_redis_py_would_guess(server):
    with towline.open_store(f"{server.url}?decode_responses=True&encoding=latin-1") as store:
        store.set("é", b"\xff")
        assert (store.get("é"), store.keys()) == (b"\xff", ["é"])
    for end in ("/jobs", "/1/2", "?no_such_option=1"):
        with pytest.raises(ValueError, match="port/number"):
            towline.open_store(server.url + end)


def test_redis_user_needs_only_the_rights_that_the_error_names(server):
    url = server.url.replace("//", "//worker:sesame@") + "/1"
    with server.client() as raw:
        raw.execute_command("ACL SETUSER worker on >sesame")
        with pytest.raises(towline.AuthError, match="Allow its user") as failure:
            towline.open_store(url)
        raw.execute_command("ACL SETUSER worker " + str(failure.value).partition("its user ")[2])
    with towline.open_store(url) as store, towline.Node() as node:
        store.set("n", "1", ttl=100)
        assert (store.add("n", 1), store.compare_set("n", "2", "3")) == (2, True)
        store.delete("n")
        with node.join(store, name="in") as directory:
            assert directory.members().keys() == {"in"}


def open_hasty_and_patient(server):
    """The hasty one soon gives up on a server that refuses, but not on one that is slow."""
    slow = "?socket_timeout=60&socket_connect_timeout=60"
    return (towline.open_store(server.url + slow, timeout=limit) for limit in (0.3, 60))


def test_redis_that_became_a_replica_is_connected_to_anew_until_it_takes_changes(server):
    def connections():
        return raw.info("stats")["total_connections_received"]

    hasty, patient = open_hasty_and_patient(server)
    with hasty, patient, server.client() as raw, ThreadPoolExecutor(1) as pool:
        raw.replicaof("127.0.0.1", server.port)  # Its own, so that it never has a primary.
        with pytest.raises(towline.ConnectError, match="open its primary"):
            hasty.compare_set("n", None, "5")
        before = connections()
        added = pool.submit(patient.add, "n", 1)
        eventually(lambda: connections() > before + 1)
        raw.replicaof("no", "one")
        assert added.result() == 1


def open_without_redis(parent):
    sys.modules["redis"] = None
    with pytest.raises(towline.Unsupported) as failure:
        towline.open_store("redis://127.0.0.1:0")
    return str(failure.value)


def test_missing_redis_extra_is_named(spawn):
    assert "pip install 'towline[redis]'" in spawn(open_without_redis).join()


def calls(raw, command):
    return raw.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


@pytest.mark.parametrize("prefix", ["", "job/"])
def test_scope_is_listed_without_a_walk_through_the_database(server, new_node, prefix):
    with server.client() as raw, towline.open_store(server.url) as whole:
        store, node = whole.prefixed(prefix), new_node()
        directory = node.join(store, name="a")
        changes = directory.changes(timeout=10)
        node.join(store, name="elsewhere", scope="default2")
        node.join(store, name="b")
        assert (next(changes), list(directory.members())) == (("joined", "b"), ["a", "b"])
        assert calls(raw, "scan") == 0


def test_index_follows_every_kind_of_change(server):
    scope = "towline/1:s/"
    with towline.open_store(server.url) as store:
        many = [f"{n:04}" for n in range(2000)]
        store.set_many({scope + name: "" for name in [*many, "é", "deleted"]})
        store.set(scope + "brief", "", ttl=0.01)
        assert store.add(scope + "n", 2**63 - 1) == 2**63 - 1
        with pytest.raises(ValueError, match="add"):
            store.add(scope + "n", 1)
        assert store.compare_set(scope + "swapped", None, "")
        assert not store.compare_set(scope + "not swapped", "other", "")
        store.delete(scope + "deleted")
        eventually(lambda: not has(store, scope + "brief"))
        expected = [scope + name for name in [*many, "n", "swapped", "é"]]
        assert store.keys(scope) == store.keys() == expected


def test_index_forgets_expired_keys_of_scopes_that_nobody_lists(server, new_node):
    with server.client() as raw, towline.open_store(server.url) as store:
        store.set_many({f"towline/3:old/member/{n}": "" for n in range(40)}, ttl=0.01)
        eventually(lambda: store.keys() == [])
        for _ in range(5):
            new_node().join(store)
        assert raw.zcard("towline:index") == 10


def store_as_first_release(raw, node):
    """Lays a database out as commit 51c0ac6 did, with no index. Gives its keys and values."""
    parts = node.address, b'{"host": "h"}', b'{"role": "old"}'
    record = struct.pack("<4sBBxxQQIII4x", b"TOWM", 1, 3, 1 << 16, 600 * 10**9, *map(len, parts))
    lasting = {"config": b"\0\xff", "größe/*": b"", "n": b"41", "towline/7:default/mine": b"1"}
    leased = {
        "towline/7:default/member/old": record + b"".join(parts),
        f"towline/7:default/joined/{'0' * 32}/old": b"",
        "job/towline/1:s/member/old": record + b"".join(parts),
    }
    raw.mset({"towline:format": 1, "another program's": ""})
    for key, value in (lasting | leased).items():
        raw.set(f"towline:key:{key}", value, px=600_000 if key in leased else None)
    return lasting | leased


def test_what_the_first_release_stored_opens_whole_and_is_walked_once(server, new_node):
    with server.client() as raw:
        stored = store_as_first_release(raw, new_node())
        with towline.open_store(server.url) as store:
            assert store.keys() == sorted(stored, key=str.encode)
            assert store.get_many(stored) == list(stored.values())
            assert store.add("n", 1) == 42
            members = new_node().join(store, name="new").members()
            assert (list(members), members["old"].metadata) == (["new", "old"], {"role": "old"})
        raw.config_resetstat()
        with towline.open_store(server.url) as store:
            for prefix in ("towline/7:default/m", "job/towline/1:s/"):
                assert {key for key in stored if key.startswith(prefix)} <= {*store.keys(prefix)}
        assert (calls(raw, "scan"), raw.get("towline:format")) == (0, b"1")
        assert 0 < raw.pttl("towline:key:towline/7:default/member/old") <= 600_000


def test_what_the_first_release_stores_beside_the_index_is_kept_and_opens(server, new_node):
    with server.client() as raw, towline.open_store(server.url) as store:
        directory = new_node().join(store, name="new")
        stored = store_as_first_release(raw, new_node())
        assert stored.keys() <= {*store.keys()}
        assert store.get_many(stored) == list(stored.values())
        raw.delete("towline:index:complete")
        assert list(directory.members()) == ["new", "old"]


def test_user_with_the_first_releases_rights_reads_all_and_is_told_what_a_join_needs(
    server, new_node
):
    with server.client() as raw:
        stored = store_as_first_release(raw, new_node())
        raw.execute_command(f"ACL SETUSER worker on >sesame {RIGHTS_OF_FIRST_RELEASE}")
    with towline.open_store(server.url.replace("//", "//worker:sesame@")) as store:
        assert store.get_many(stored) == list(stored.values())
        assert store.keys("job/towline/1:s/") == ["job/towline/1:s/member/old"]
        assert store.compare_set("n", "41", "0")
        with pytest.raises(towline.AuthError, match=r"Allow its user .*\+zadd"):
            new_node().join(store)


@pytest.mark.parametrize("cause", ["NOREPLICAS", "BUSY"])
@pytest.mark.parametrize("key", ["n", "towline/1:s/n"])
def test_change_waits_while_redis_asks_to_be_tried_again(server, pool, cause, key):
    import redis

    def is_busy():
        with contextlib.suppress(redis.ResponseError):
            return not raw.ping()
        return True

    hasty, patient = open_hasty_and_patient(server)
    with hasty, patient, server.client() as raw:
        if cause == "BUSY":
            raw.config_set("lua-time-limit", 1)
            pool.submit(raw.eval, "while true do end", 0)
            eventually(is_busy)
        else:
            raw.config_set("min-replicas-to-write", 1)
        added = pool.submit(patient.add, key, 1)
        with pytest.raises(towline.ConnectError, match=cause):
            hasty.set(key, "5")
        assert not added.done()
        raw.script_kill() if cause == "BUSY" else raw.config_set("min-replicas-to-write", 0)
        assert added.result() == 1
