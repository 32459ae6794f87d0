"""A shrink needs a quorum, so that no two groups go on from one."""

import numpy as np
import pytest

import towline
from harness import eventually, only, require
from harness.checks import short_timeout


def shrink(side, quorum):
    """Gives the size of the group that works in the end, or why there is none."""
    while True:
        try:
            old, side.group = side.group, side.group.shrink(quorum=quorum).wait()
        except towline.PeerLost as error:
            return str(error)
        old.close().wait()
        try:
            side.group.barrier().wait()
            return side.group.size
        except towline.PeerLost:
            pass


def outcomes(*children, quorum=True):
    for child in children:
        child.start(shrink, quorum)
    return [child.hear() for child in children]


def lose(child, count):
    child.run(lambda side: eventually(lambda: side.node.stats()["peers_lost"] >= count, 30))


@pytest.mark.parametrize("how", ["killed", "closed"])
def test_ranks_that_have_exited_or_closed_do_not_count(members, how):
    *others, last = members(4)
    for other in others:
        other.kill() if how == "killed" else other.run(lambda side: side.group.close().wait())
    assert outcomes(last) == [1]


def test_ranks_that_closed_do_not_count_though_no_connection_told_of_it(link, remote, store_url):
    def form(side, rank):
        side.group = towline.Group(towline.open_store(store_url), rank, 4, node=side.node)

    *others, last = children = [remote() for _ in range(4)]
    for rank, child in enumerate(children):
        child.start(form, rank)
    for child in children:
        child.hear()
    for other in others:
        other.run(lambda side: side.group.close().wait())
    assert outcomes(last) == [1]


@pytest.mark.parametrize(
    ("frozen", "quorum", "goes_on"), [(0, True, False), (1, True, True), (0, False, True)]
)
def test_half_goes_on_only_with_the_lowest_rank_or_without_a_quorum(
    members, frozen, quorum, goes_on
):
    children = members(2, peer_timeouts=[short_timeout()] * 2)
    children.pop(frozen).freeze()
    [result] = outcomes(*children, quorum=quorum)
    assert result == 1 if goes_on else "1 of the 2 ranks" in result and "not the lowest" in result


@pytest.mark.parametrize("quitter", [0, 2])
def test_rank_that_cancels_its_shrink_holds_up_no_other(members, quitter):
    children = members(3)
    children.pop(quitter).run(lambda side: side.group.shrink().cancel())
    assert outcomes(*children) == [2, 2]


def test_ranks_that_gave_up_their_shrink_do_not_count(members):
    *others, last = members(3)
    for other in others:
        other.run(lambda side: side.group.shrink().cancel())
    assert outcomes(last) == [1]


def test_lowest_rank_is_the_lowest_that_counts(members):
    killed, living, frozen = members(3, peer_timeouts=[short_timeout()] * 3)
    killed.kill()
    frozen.freeze()
    assert outcomes(living) == [1]


@pytest.mark.parametrize("left", [2, 1])
def test_rank_that_thaws_does_not_take_those_that_dropped_it_for_dead(members, left):
    frozen, *others = members(3, peer_timeouts=[60, short_timeout(), short_timeout()])
    frozen.freeze()
    assert outcomes(*others) == [2, 2]
    if left == 1:
        others.pop(0).kill()
        assert outcomes(*others) == [1]
    frozen.thaw()
    lose(frozen, 2)
    assert "go on without it" in outcomes(frozen)[0]
    for other in others:
        other.start(lambda side: side.group.barrier().wait())
    assert [other.hear() for other in others] == [None] * left


@only("tcp")
def test_group_that_never_formed_gives_its_ranks_no_quorum_of_their_own(members):
    """Rank 2 is on the lists of both others, and takes that of rank 1."""
    frozen, hasty, patient = members(3, peer_timeouts=[60, short_timeout(), 60])
    frozen.freeze()
    patient.start(shrink, True)
    lose(hasty, 1)
    assert outcomes(hasty) == [2] == [patient.hear()]
    frozen.thaw()
    assert "the shrink" in outcomes(frozen)[0]


@pytest.mark.parametrize(("places", "sizes"), [("aabb", [2, 2, 0, 0]), ("abbb", [0, 3, 3, 3])])
def test_partition_leaves_one_group(network, ranks, monkeypatch, places, sizes):
    def go_on(parent, group):
        parent.tell()
        parent.hear()
        with pytest.raises(towline.PeerLost):
            while True:
                group.allreduce(np.ones(4)).wait()
        try:
            with group.shrink().wait() as survivors:
                survivors.barrier().wait()
                return survivors.size
        except towline.PeerLost as error:
            assert "no quorum" in str(error)
            return 0

    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(short_timeout()))
    require("nft", "--version")
    hosts = dict(zip("ab", network.two_hosts(), strict=True))
    children = ranks(4, go_on, hosts=[hosts[place] for place in places])
    for child in children:
        child.hear()
    hosts["a"].run("nft 'add table inet cut'")
    hosts["a"].run("nft 'add chain inet cut in { type filter hook input priority 0; }'")
    hosts["a"].run("nft 'add rule inet cut in iifname eth0 drop'")
    for child in children:
        child.tell()
    assert [child.join() for child in children] == sizes
