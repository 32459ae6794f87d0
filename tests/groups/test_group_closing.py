"""A rank that closes or exits after its last op delivers what it sent, or says that it may not."""

import multiprocessing
import sys

import numpy as np
import pytest

import towline
from harness import EAGER, eventually, outcome, pattern, same
from harness.checks import short_timeout

COUNT = 10  # Of each kind. Together they take the slow link 8 s, well over the peer_timeout.


def give(url, closes):
    sys.kept = group = towline.Group(towline.open_store(url), 0, 2, timeout=30)
    for number in range(COUNT):
        group.broadcast(pattern(EAGER, number), tag=1).wait()
        group.send(pattern(EAGER, COUNT + number), 1).wait()
    if closes:
        group.close().wait()


def take(_, url):
    with towline.Group(towline.open_store(url), 1, 2, timeout=30) as group:
        into = np.empty(EAGER, np.uint8)
        for number in range(COUNT):
            group.broadcast(into, tag=1).wait()
            assert same(into, pattern(EAGER, number))
            group.recv(into, 0).wait()
            assert same(into, pattern(EAGER, COUNT + number))


def give_from_child(_, url, closes):
    child = multiprocessing.get_context("fork").Process(target=give, args=[url, closes])
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("closes", [True, False], ids=["closes", "exits"])
def test_last_messages_cross_a_slow_link(network, spawn, store_url, closes):
    here, there = network.two_hosts()
    here.throttle("640kbit")
    env = {"TOWLINE_PEER_TIMEOUT": str(short_timeout())}
    giver = spawn(give_from_child, store_url, closes, host=here, env=env)
    spawn(take, store_url, host=there, env=env).join()
    assert giver.join() == 0


def test_child_of_multiprocessing_delivers_its_last_messages(link, spawn, store_url):
    giver = spawn(give_from_child, store_url, False)
    spawn(take, store_url).join()
    assert giver.join() == 0


@pytest.fixture
def bereft(members):
    """A rank whose broadcast has ended, and never reached the others, which are dead."""
    root, *others = members(3)
    for other in others:
        other.freeze()
    root.run(lambda side: side.group.broadcast(np.ones(4), tag=1).wait())
    for other in others:
        other.kill()
    root.run(lambda side: eventually(lambda: side.node.stats()["peers_lost"] == 2))
    return root


def close_both(side):
    return outcome(side.group.close()), outcome(side.node.close())


def test_close_tells_of_a_rank_that_was_lost_without_the_last_collective(bereft):
    assert bereft.run(close_both) == (towline.PeerLost, None)


@pytest.mark.parametrize("group", ["open", "dropped"])
def test_node_tells_of_it_if_the_group_was_not_closed(bereft, group):
    if group == "dropped":
        bereft.run(lambda side: delattr(side, "group"))
    assert bereft.run(lambda side: outcome(side.node.close())) is towline.PeerLost


def test_close_does_not_repeat_a_loss_that_an_op_has_told_of(bereft):
    assert bereft.run(lambda side: outcome(side.group.barrier())) is towline.PeerLost
    assert bereft.run(close_both) == (None, None)


def test_close_tells_of_a_rank_that_froze_without_the_last_collective(members):
    root, other = members(2, peer_timeouts=[short_timeout()])
    other.freeze()
    root.run(lambda side: side.group.broadcast(np.ones(4), tag=1).wait())
    assert root.run(close_both) in [(towline.Timeout, None), (towline.PeerLost, None)]
