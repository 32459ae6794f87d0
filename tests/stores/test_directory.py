"""Members, their leases and their changes."""

import asyncio
import contextlib
import fcntl
import gc
import json
import os
import socket
import struct
import subprocess
import sys
import time

import pytest
from store_kit import AWKWARD, DictStore, LastingStore, across_processes, kinds

import towline
from harness import KiB, eventually, within
from harness.checks import short_timeout


def join(side, url, name, lease=30):
    side.directory = side.node.join(url, name=name, lease=lease, metadata={"pid": os.getpid()})


def test_members_see_each_other_until_they_leave(store, new_node):
    def check_that_b_leaves(closing, limit):
        """Past its limit, a close leaves the name to the lease."""
        began = time.monotonic()
        closing.close().wait()
        if time.monotonic() - began >= limit:
            eventually(lambda: "b" not in a.members(), 30)
        assert list(a.members()) == ["a"]

    node = new_node()
    a = new_node().join(store, name="a", metadata={"role": "prefill", "layers": [0, 1]})
    with node.join(store, name="b") as b:
        assert b.members() == a.members()
        assert len({*a.members().values(), *b.members().values()}) == 2
        assert [(n, m.name, m.metadata) for n, m in b.members().items()] == [
            ("a", "a", {"role": "prefill", "layers": [0, 1]}),
            ("b", "b", {}),
        ]
        a.update(["anything", None])
        assert b.members()["a"].metadata == ["anything", None]
        check_that_b_leaves(b, 2)
    b.close().wait()
    for call in (b.members, b.changes, lambda: b.update({}), b.connect("a").wait):
        with pytest.raises(towline.Closed):
            call()
    node.join(store, name="b")
    check_that_b_leaves(node, 0.6)
    with pytest.raises(towline.Closed):
        node.join(store)


def test_names_and_scopes_are_only_text_and_no_scope_sees_another(store, new_node):
    node = new_node()
    scopes = [*AWKWARD, "", "a/member", "a/member/"]
    pairs = list(zip(scopes, AWKWARD[::-1] + AWKWARD, strict=False))
    directories = [node.join(store, scope=scope, name=name) for scope, name in pairs]
    assert [list(each.members()) for each in directories] == [[name] for _, name in pairs]


def test_live_members_name_is_refused_and_made_names_differ(store, new_node):
    node = new_node()
    first = node.join(store, name="taken", metadata=1, lease=600)
    for other in (node, new_node()):
        with within(30), pytest.raises(towline.AccessDenied, match='"taken"'):
            other.join(store, name="taken", metadata=2)
    assert (first.members()["taken"].metadata, node.peers) == (1, [])
    assert (
        len({node.join(store).name for _ in range(3)} | {first.name}) == len(first.members()) == 4
    )


@kinds("memory")
def test_holder_with_another_token_is_refused_at_once(store, new_node):
    new_node(token="one").join(store, name="taken", lease=600)
    with within(30), pytest.raises(towline.AccessDenied):
        new_node(token="two").join(store, name="taken")


def test_joiner_that_cannot_call_leaves_a_live_member_its_name(new_node):
    store = LastingStore()
    holder = new_node(transports="tcp").join(store, name="taken", metadata=1, lease=1)
    with pytest.raises(towline.AccessDenied):
        new_node(transports="shm").join(store, name="taken", metadata=2)
    assert holder.members()["taken"].metadata == 1


class WatchedStore(LastingStore):
    """Notes each key that is read, which takes `delay` seconds."""

    def __init__(self):
        super().__init__()
        self.reads, self.delay = [], 0

    def get(self, key, *, timeout=0):
        time.sleep(self.delay)
        self.reads.append(key.rpartition("/")[2])
        return super().get(key)


def test_joiner_takes_the_name_of_a_holder_whose_directory_has_closed(new_node, pool):
    elsewhere, store = DictStore(), DictStore()
    holder = new_node().join(elsewhere, name="taken", lease=600)
    store.items.update(elsewhere.items)  # So that its record outlasts it.
    holder.close().wait()
    assert pool.submit(new_node().join, store, name="taken").result(30).name == "taken"


@kinds("file")
def test_joiner_that_waits_takes_the_name_once_the_holder_dies(url, store, new_node, remote, pool):
    holder, copy = remote(), WatchedStore()
    holder.run(join, url, "taken", 600)
    copy.set_many({key: store.get(key) for key in store.keys("towline/")})
    holder.freeze()
    joining = pool.submit(new_node().join, copy, name="taken")
    eventually(lambda: len(copy.reads) > 3)
    holder.kill()
    assert joining.result(30).name == "taken"


def test_long_look_for_changes_lets_the_lease_be_renewed_and_comes_to_an_end(new_node):
    store = WatchedStore()
    changes = new_node().join(store, name="watcher", lease=0.6).changes(timeout=30)
    elsewhere, node, names = DictStore(), new_node(), {f"m{i}" for i in range(40)}
    for name in names:
        node.join(elsewhere, name=name, lease=600)
    with store.lock:
        store.delay = 0.03
        store.items.update({k: v for k, v in elsewhere.items.items() if "/member/" in k})
    assert {next(changes) for _ in names} == {("joined", name) for name in names}
    in_a_row = " ".join(store.reads).split("watcher")
    assert max(len(reads.split()) for reads in in_a_row) <= 8  # A third of the lease.


@across_processes
def test_one_of_several_who_join_at_once_gets_the_name(url, new_node, pool):
    joins = [pool.submit(new_node().join, url, name="leader") for _ in range(4)]
    failures = sorted(type(each.exception(60)).__name__ for each in joins)
    assert failures == ["AccessDenied"] * 3 + ["NoneType"]


def test_changes_tell_of_each_join_and_leave_however_brief(store, new_node):
    node = new_node()
    old = node.join(store, name="old")
    watcher = new_node().join(store, name="watcher")
    changes = watcher.changes(timeout=30)
    node.join(store, name="brief").close().wait()
    assert [next(changes), next(changes)] == [("joined", "brief"), ("left", "brief")]
    old.update({"no": "change"})
    node.join(store, name="elsewhere", scope="other")
    old.close().wait()
    node.join(store, name="old")
    assert [next(changes), next(changes)] == [("left", "old"), ("joined", "old")]
    watcher.close()
    assert list(changes) == []


def test_changes_of_metadata_are_reported_to_those_who_ask(store, new_node):
    node = new_node()
    old = node.join(store, name="old", metadata=0, lease=600)
    old.update(1)
    watcher = new_node().join(store, name="watcher")
    plain, changes = watcher.changes(timeout=30), watcher.changes(updates=True, timeout=30)
    for step in (2, 3):
        old.update(step)
        assert next(changes) == ("updated", "old")
        assert watcher.members()["old"].metadata == step
    assert sum("/updated/" in key for key in store.keys("towline/")) == 1
    old.update(3)  # This changes nothing.
    new = node.join(store, name="new")
    assert next(changes) == ("joined", "new")
    new.update(1)
    assert next(changes) == ("updated", "new")
    old.close().wait()
    node.join(store, name="old", metadata=4)
    restart = [("left", "old"), ("joined", "old")]
    assert [next(changes) for _ in range(2)] == restart
    assert [next(plain) for _ in range(3)] == [("joined", "new"), *restart]
    new.close()
    assert next(changes) == ("left", "new")


@pytest.mark.parametrize("failing", ["/member/", "/updated/"])
def test_update_that_the_store_failed_is_reported_once_it_is_back(new_node, failing):
    class Flaky(LastingStore):
        broken = None

        def set(self, key, value, *, ttl=None):
            if self.broken and self.broken in key:
                raise ConnectionError("away")
            super().set(key, value, ttl=ttl)

    store = Flaky()
    member = new_node().join(store, name="member", lease=1.5)
    changes = new_node().join(store, lease=600).changes(updates=True, timeout=30)
    store.broken = failing
    with pytest.raises(ConnectionError):
        member.update("new")
    store.broken = None
    assert next(changes) == ("updated", "member")


@kinds("memory")
def test_changes_are_async_too_and_a_wait_that_ends_early_loses_none(store, new_node):
    async def main():
        async with new_node().join(store, name="watcher") as watcher:
            changes, impatient = watcher.changes(), watcher.changes(timeout=0.01)
            with pytest.raises(towline.Timeout):
                await anext(impatient)
            waiting = asyncio.ensure_future(anext(changes))
            await asyncio.sleep(0)
            witness = watcher.changes()
            new_node().join(store, name="new")
            assert next(witness) == ("joined", "new")  # The loop has not run since.
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting
            for each in (changes, impatient):
                while True:
                    with contextlib.suppress(towline.Timeout):
                        assert await anext(each) == ("joined", "new")
                        break
        assert [change async for change in changes] == []

    asyncio.run(main())


@across_processes
def test_lease_is_renewed_while_a_member_lives_and_ends_when_it_dies(url, new_node, remote):
    member = remote()
    member.run(join, url, "member", short_timeout())
    watcher = new_node().join(url)
    with pytest.raises(towline.Timeout):
        next(watcher.changes(timeout=short_timeout() + 0.2))
    changes = watcher.changes(timeout=30)
    member.kill()
    assert next(changes) == ("left", "member")
    assert list(watcher.members()) == [watcher.name]


@kinds("tcp")
def test_lease_is_renewed_while_the_member_holds_its_gil(url, new_node, remote):
    def hold_gil(side):
        import ctypes

        side.parent.tell()
        ctypes.PyDLL(None).sleep(50)

    member = remote()
    member.run(join, url, "member", short_timeout())
    member.run(hold_gil)
    watcher = new_node().join(url)
    with pytest.raises(towline.Timeout):
        next(watcher.changes(timeout=short_timeout() + 0.2))
    assert watcher.connect("member").wait().alive
    assert "member" in watcher.members()
    member.kill()


def answer_with_pid(side):
    side.directory.connect("asker").wait().send(b"%d" % os.getpid()).wait()


@across_processes
@pytest.mark.tls
def test_killed_member_restarts_under_its_name_before_its_lease_ends(url, new_node, remote):
    old, new, asker = remote(), remote(), new_node().join(url, name="asker")
    old.run(join, url, "worker", 600)
    changes, to_old = asker.changes(timeout=30), asker.connect("worker").wait()
    old.kill()
    to_new = asker.connect("worker")
    with within(30):
        new.run(join, url, "worker")
    assert to_new.wait() is not to_old
    new.run(answer_with_pid)
    assert int(bytes(to_new.wait().recv().wait().data)) == new.pid
    assert asker.members()["worker"].metadata == {"pid": new.pid}
    assert [next(changes), next(changes)] == [("left", "worker"), ("joined", "worker")]


def update_in_vain(side):
    with pytest.raises(towline.AccessDenied, match="another member took the name"):
        side.directory.update({})


@across_processes
def test_frozen_member_is_replaced_when_its_lease_ends_and_stays_so(
    kind, url, new_node, remote, tmp_path
):
    old, new, asker = remote(), remote(), new_node().join(url, name="asker")
    old.run(join, url, "worker", 0.4)
    to_old = asker.connect("worker").wait()
    # It must not freeze with the file store's lock in hand.
    with open(tmp_path / ("the store/lock" if kind == "file" else "unused"), "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        old.freeze()
    new.run(join, url, "worker")
    # A connect gives the peer that it knows if the store is slow.
    eventually(lambda: asker.connect("worker").wait() is not to_old)
    to_new = asker.connect("worker").wait()
    assert to_old.alive and to_new is not to_old
    old.thaw()
    old.run(update_in_vain)
    assert asker.members()["worker"].metadata == {"pid": new.pid}
    assert asker.connect("worker").wait() is to_new


@pytest.mark.alone  # An exit has 0.6 s to free the name.
@across_processes
def test_member_leaves_when_its_interpreter_exits(store, url, capfd):
    program = "import sys, towline; changes = towline.Node().join(sys.argv[1], lease=600).changes()"
    subprocess.run([sys.executable, "-c", program, url], check=True, timeout=30)
    assert [key.split("/")[2] for key in store.keys("towline/")] == ["joined"]
    assert capfd.readouterr().err == ""


@kinds("memory")
def test_membership_lasts_as_long_as_the_node_is_held(store, new_node):
    watcher, node = new_node().join(store, name="watcher"), towline.Node()
    node.join(store, name="forgotten")
    held = towline.Node().join(store, name="held")
    gc.collect()
    assert list(watcher.members()) == ["forgotten", "held", "watcher"]
    del node, held
    eventually(lambda: list(watcher.members()) == ["watcher"])


@kinds("memory")
def test_topology_describes_this_host(store, new_node):
    directory = new_node().join(store)
    topology = directory.members()[directory.name].topology
    assert topology.keys() == {"host", "nics", "numa_nodes", "gpus"}
    assert topology["host"] == socket.gethostname()
    [lo] = topology["nics"]  # The tests allow no other.
    assert (lo["name"], lo["kind"], lo["state"]) == ("lo", "loopback", "up")
    assert "127.0.0.1" in lo["addresses"]


@kinds("memory")
def test_record_is_as_documented_and_a_later_one_is_refused(store, new_node):
    node = new_node()
    directory = node.join(store, scope="job", name="a", metadata=[1], lease=20)
    record = store.get("towline/3:job/member/a")
    magic, version, _, _, lease, *sizes = struct.unpack_from("<4sBBxxQQIII4x", record)
    address, topology = record[40 : 40 + sizes[0]], record[40 + sizes[0] : -sizes[2]]
    assert (magic, version, lease, address) == (b"TOWM", 1, 20 * 10**9, node.address)
    assert (json.loads(topology), record[-3:]) == (directory.members()["a"].topology, b"[1]")
    store.set("towline/3:job/member/junk", record[:-1])
    assert list(directory.members()) == ["a"]
    store.set("towline/3:job/member/b", b"TOWM\2")
    for call in (directory.members, directory.connect("b").wait):
        with pytest.raises(towline.Unsupported, match="format 2"):
            call()


@kinds("memory")
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"name": ""}, ValueError, "empty"),
        ({"name": "n" * 256}, ValueError, "at most 255"),
        ({"name": 5}, TypeError, "name must be a string"),
        ({"scope": "s" * 256}, ValueError, "scope"),
        ({"lease": 0}, ValueError, "lease"),
        ({"lease": -1}, ValueError, "0.05 to 86400"),
        ({"lease": None}, ValueError, "0.05 to 86400"),
        ({"metadata": {1, 2}}, TypeError, "JSON"),
        ({"metadata": "m" * 256 * KiB}, ValueError, "256 KiB"),
    ],
)
def test_wrong_option_is_named_and_lists_nobody(store, new_node, options, error, text):
    with pytest.raises(error, match=text):
        new_node().join(store, **options)
    assert store.keys() == []
