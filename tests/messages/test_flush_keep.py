"""flush(keep=True), after which a close waits for large messages to be received."""

import pytest

import towline
from harness import LARGE, outcome, pattern, same

each_scope = pytest.mark.parametrize("scope", ["peer", "node"])


@each_scope
def test_close_delivers_the_flushed_messages_and_cancels_later_ones(node, pair, scope):
    ours, theirs = pair
    owner = ours if scope == "peer" else node
    sends = [ours.send(pattern(LARGE, tag), tag=tag) for tag in range(2)]
    owner.flush(keep=True).wait()
    later, closing = ours.send(pattern(LARGE), tag=2), owner.close()
    for tag in 1, 0:
        assert outcome(theirs.closed(timeout=0.02)) is towline.Timeout and not closing.done()
        assert same(theirs.recv(tag=tag).wait().data, pattern(LARGE, tag))
    assert [outcome(op) for op in (*sends, closing, later)] == [None] * 3 + [towline.Closed]


@each_scope
def test_close_fails_once_nothing_has_received_it_for_peer_timeout(impatient, scope):
    def start(node, peer, other):
        owner = peer if scope == "peer" else node
        send = peer.send(pattern(LARGE))
        owner.flush(keep=True).wait()
        return owner.close(), send

    assert [outcome(op) for op in impatient(start)] == [towline.Timeout, towline.Closed]


def test_close_fails_if_the_peer_has_died_with_the_message_held(node, connected):
    peer, other = connected()
    peer.send(pattern(LARGE))
    peer.flush(keep=True).wait()
    other.kill()
    peer.closed().wait()
    assert outcome(node.close()) is towline.PeerLost


@pytest.mark.parametrize("ending", ["cancel", "peer closes"])
@pytest.mark.usefixtures("patient")
def test_close_waits_no_longer_for_a_send_that_has_ended(pair, ending):
    ours, theirs = pair
    send = ours.send(pattern(LARGE))
    ours.flush(keep=True).wait()
    closing = ours.close(timeout=30)
    if ending == "cancel":
        send.cancel()
    else:
        theirs.close().wait()
    assert outcome(closing) is None and outcome(send)


@pytest.mark.parametrize("fresh", [True, False], ids=["exit", "forked child"])
def test_end_of_the_process_waits_for_the_receive(node, spawn, fresh):
    def send(parent, address):
        towline.kept = towline.Node()
        peer = towline.kept.connect(address).wait()
        peer.send(pattern(LARGE))
        peer.flush(keep=True).wait()
        parent.tell()

    child = spawn(send, node.address, fresh=fresh)
    child.hear()
    assert child.status(1.2) is None  # An exit with nothing to deliver takes less than a second.
    assert same(node.recv().wait().data, pattern(LARGE))
    child.join()
