"""Connecting by name."""

import asyncio
import logging
import re

import pytest
from store_kit import kinds

import towline
from harness import LARGE, eventually, outcome, pattern, same, within
from harness.checks import short_timeout


def exchange(one, other):
    one.send(b"there")
    other.send(b"back")
    return bytes(other.recv().wait().data), bytes(one.recv().wait().data)


def test_connect_waits_for_the_name_and_one_sides_call_serves_both(store, new_node):
    def reason():
        op = a.connect("b", timeout=0.05)
        assert outcome(op) is towline.Timeout
        return "has not answered" not in str(op.exception()) and str(op.exception())

    node_a, node_b = new_node(), new_node()
    a = node_a.join(store, name="a")
    waiting = [a.connect("b"), a.connect("b")]
    assert 'the scope "default" has no such member' in eventually(reason)
    b = node_b.join(store, name="b")
    to_b = waiting[0].wait()
    assert waiting[1].wait() is to_b is a.connect("b").wait()
    to_a = node_b.accept().wait()
    assert b.connect("a").wait() is to_a
    assert (node_a.peers, node_b.peers) == ([to_b], [to_a])
    assert exchange(to_b, to_a) == (b"there", b"back")


@kinds("memory")
def test_connect_without_time_gives_only_a_member_that_is_connected(store, new_node):
    a = new_node().join(store, name="a")
    new_node().join(store, name="b")
    with pytest.raises(towline.Timeout, match="not connected yet"):
        a.connect("b", timeout=0).wait()
    assert a.connect("b").wait() is a.connect("b", timeout=0).wait()


def meet_again_and_again(side, url, name, other, rounds):
    directory = side.node.join(url, name=name)
    with towline.open_store(url) as store:
        for n in range(rounds):
            if store.add(f"ready {n}", 1) == 2:
                store.set(f"go {n}", "")
            store.get(f"go {n}", timeout=30)
            peer = directory.connect(other).wait()
            peer.send(b"%d" % n)
            assert bytes(peer.recv(timeout=30).wait().data) == b"%d" % n
            assert set(side.node.peers) <= {peer}
            peer.close().wait()
        store.set(name, "")
        store.get(other, timeout=30)
    return side.node.peers, side.node.stats()["peers_lost"]


@kinds("tcp")
def test_two_processes_that_ask_at_once_get_one_connection(link, url, remote):
    a, b = remote(), remote()
    a.start(meet_again_and_again, url, "a", "b", 40)
    b.start(meet_again_and_again, url, "b", "a", 40)
    assert a.hear() == b.hear() == ([], 0)


@kinds("memory")
def test_calls_that_cross_leave_one_connection_and_no_warning(link, store, new_node, caplog):
    async def main():
        peers = await asyncio.gather(*(directories[i].connect(str(j)) for i, j in pairs))
        return dict(zip(pairs, peers, strict=True))

    nodes = [new_node() for _ in range(4)]
    directories = [node.join(store, name=str(i)) for i, node in enumerate(nodes)]
    pairs = [(i, j) for i in range(4) for j in range(4) if i != j]
    peers = asyncio.run(main())
    for i, j in pairs:
        assert exchange(peers[i, j], peers[j, i]) == (b"there", b"back")
    assert [len(node.peers) for node in nodes] == [3] * 4
    assert [node.stats()["peers_lost"] for node in nodes] == [0] * 4
    # Records are passed on by another thread, so an earlier test's may come late.
    ours = {re.search(r"node \w+", repr(peer))[0] for peer in peers.values()}
    assert len(ours) == 4
    warnings = [r.message for r in caplog.records if r.levelno > logging.INFO]
    assert [text for text in warnings if any(name in text for name in ours)] == []


@kinds("memory")
def test_peer_outlasts_the_directory_and_a_rejoined_member_is_met_anew(store, new_node):
    node = new_node()
    a, b = new_node().join(store, name="a"), node.join(store, name="b")
    to_b, to_a = a.connect("b").wait(), b.connect("a").wait()
    never, cancelled = b.connect("nobody"), b.connect("nobody")
    cancelled.cancel()
    b.close().wait()
    assert (outcome(never), outcome(cancelled)) == (towline.Closed, towline.Cancelled)
    assert exchange(to_b, to_a) == (b"there", b"back")
    again = node.join(store, name="b").connect("a").wait()
    assert again is not to_a
    assert exchange(a.connect("b").wait(), again) == (b"there", b"back")


@kinds("memory")
def test_member_can_connect_to_itself_and_to_its_nodes_other_name(store, new_node):
    node = new_node()
    a, b = node.join(store, name="a"), node.join(store, name="b")
    to_itself = a.connect("a").wait()
    assert a.connect("a").wait() is to_itself
    assert exchange(to_itself, node.accept().wait()) == (b"there", b"back")
    assert exchange(*towline.gather([a.connect("b"), b.connect("a")]).wait()) == (b"there", b"back")


@kinds("memory")
def test_waiting_member_gets_a_caller_that_leaves_at_once(store, new_node):
    waiting = new_node().join(store, name="a").connect("b")
    with towline.Node() as node:
        node.join(store, name="b").connect("a").wait().send(b"bye").wait()
    assert bytes(waiting.wait().recv().wait().data) == b"bye"


@kinds("memory")
def test_member_with_another_token_is_refused_at_once(store, new_node):
    new_node(token="one").join(store, name="a", lease=600)
    with within(20), pytest.raises(towline.AuthError):
        new_node(token="two").join(store).connect("a").wait()


def test_members_on_two_hosts(network, remote):
    def serve(side):
        side.store = towline.serve_store(":0", token="sesame")
        return side.store.url

    def join(side, url, name, lease=10):
        side.directory = side.node.join(url, name=name, lease=lease)

    def pull(side):
        peer = side.directory.connect("there").wait()
        assert same(peer.recv().wait().data, pattern(LARGE))
        nics = side.directory.members()["there"].topology["nics"]
        return peer.transports, [(n["name"], n["addresses"][0]) for n in nics]

    def hide(side, url):
        side.hidden = towline.Node(token="sesame")
        side.hidden.listen()
        side.hidden.join(url, name="hidden", lease=short_timeout())

    def reach_for_hidden(side, url):
        with towline.Node(token="sesame", peer_timeout=short_timeout()) as node:
            failure = node.join(url).connect("hidden")
            with pytest.raises(towline.AccessDenied):
                node.join(url, name="hidden")
            return outcome(failure), str(failure.exception())

    here, there = (remote(host=host, token="sesame") for host in network.two_hosts())
    url = here.run(serve)
    here.run(join, url, "here")
    there.run(join, url, "there", short_timeout())
    here.start(pull)
    there.run(lambda side: side.directory.connect("here").wait().send(pattern(LARGE)).wait())
    assert here.hear() == ([("tcp", "eth0")], [("lo", "127.0.0.1"), ("eth0", "10.7.0.2")])
    there.run(hide, url)
    error, text = here.run(reach_for_hidden, url)
    assert error is towline.ConnectError
    assert "only through loopback" in text
    there.kill()
    with within(30):  # Its name is free once its lease has ended.
        here.run(join, url, "there")
