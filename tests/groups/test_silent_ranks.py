"""A wait for a rank follows peer_timeout, also if no connection to that rank is open yet."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import towline
from harness import only, outcome, within
from harness.checks import short_timeout, stretched


@pytest.fixture
def sparse_members(link, remote, store_url):
    """Like `members`, with only the connections of the forming: none joins ranks 0 and 3."""

    def form(side, rank, size):
        store = towline.open_store(store_url)
        side.group = towline.Group(store, rank, size, node=side.node, timeout=30)

    def sparse_members(peer_timeouts):
        children = [remote(peer_timeout=seconds) for seconds in peer_timeouts]
        for rank, child in enumerate(children):
            child.start(form, rank, len(children))
        for child in children:
            child.hear()
        return children

    return sparse_members


def send_to_3(side):
    side.op = side.group.send(b"word", 3)


def test_rank_that_does_not_answer_a_connect_is_lost_after_peer_timeout(sparse_members):
    first, _, _, frozen = sparse_members([short_timeout(), 60, 60, 60])
    frozen.freeze()
    with within(5 * short_timeout()):
        first.run(send_to_3)
        assert first.run(lambda side: outcome(side.op)) is towline.PeerLost
    text = first.run(lambda side: str(side.op.exception()))
    assert f"rank 3 is lost: nothing came from it for {stretched(short_timeout()):g} s" in text


def test_rank_that_was_itself_stopped_does_not_blame_the_one_that_it_connects_to(sparse_members):
    first, _, _, last = sparse_members([short_timeout(), 60, 60, 60])
    last.freeze()
    first.run(send_to_3)
    first.freeze()
    time.sleep(stretched(1.1 * short_timeout()))
    last.thaw()
    first.thaw()
    assert last.run(lambda side: side.group.recv(bytearray(4), 0).wait()) == 0


@only("tcp")
def test_shrink_waits_for_silent_ranks_side_by_side(link, spawn, store_url):
    """The last of 16 ranks has no connection to most of the others, which would lead in turn."""

    def form(ranks, peer_timeout):
        def join(rank):
            node = towline.Node(peer_timeout=peer_timeout)
            return towline.Group(towline.open_store(store_url), rank, 16, node=node)

        with ThreadPoolExecutor(len(ranks)) as threads:
            return list(threads.map(join, ranks))

    def be_frozen(parent):
        groups = form(range(15), 60)
        parent.tell(len(groups))
        parent.hear()

    others = spawn(be_frozen)
    [group] = form([15], short_timeout())
    others.hear()
    others.freeze()
    with group, within(6 * short_timeout()), group.shrink(quorum=False).wait() as survivors:
        assert survivors.size == 1
    others.kill()
