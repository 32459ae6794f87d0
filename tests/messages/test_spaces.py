"""Tag spaces: traffic that shares a connection, and never matches across."""

import pytest

import towline
from harness import LARGE, outcome, pattern, same, small_and_large


@small_and_large
@pytest.mark.parametrize("posted_first", [True, False])
def test_receive_of_any_tag_takes_only_its_own_space(node, pair, size, posted_first):
    here, there = pair

    def receive_all():
        return [(here if space % 2 else node).recv(space=space) for space in range(8)]

    receives = receive_all() if posted_first else None
    sends = [there.send(pattern(size, space), tag=5, space=space) for space in reversed(range(8))]
    there.flush().wait()
    for space, message in enumerate(towline.gather(receives or receive_all()).wait()):
        assert same(message.data, pattern(size, space))
    towline.gather(sends).wait()


def test_probe_sees_only_its_own_space(node, pair):
    here, there = pair
    there.send(b"abc", tag=5, space=3).wait()
    there.flush().wait()
    for side in node, here:
        assert side.probe() is side.probe(tag=5) is side.probe(tag=5, space=2) is None
        assert side.probe(space=3).size == side.probe(tag=5, space=3).size == 3


def test_closing_reaches_every_space(node, pair):
    here, there = pair
    receives = here.recv(space=7), node.recv(space=7)
    large = there.send(pattern(LARGE), space=6)
    there.send(b"unread", space=5).wait()
    there.flush().wait()
    here.close().wait()
    assert (outcome(receives[0]), outcome(large)) == (towline.Closed, towline.PeerClosed)
    assert node.stats()["unexpected_messages"] == 0
    node.close().wait()
    assert outcome(receives[1]) is towline.Closed


@pytest.mark.parametrize("space", [8, -1, 2**40])
def test_space_that_does_not_exist_is_refused(new_node, space):
    node = new_node()
    peer = node.connect(node.listen().address).wait()
    for call in peer.recv, peer.probe, node.recv, node.probe, lambda **how: peer.send(b"", **how):
        with pytest.raises(ValueError, match="space must be from 0"):
            call(space=space)
