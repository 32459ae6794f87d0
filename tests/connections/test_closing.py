"""Closing peers and nodes, in good order and not."""

import pytest

import towline
from harness import EAGER, LARGE, MiB, every_path, outcome, pattern, same, shrunk, within

pytestmark = pytest.mark.usefixtures("patient")

SIZES = [0, 8, EAGER] * 40


def send_all(peer):
    for number, size in enumerate(SIZES):
        peer.send(pattern(size, number), tag=number).wait()


def receive_all(source):
    for number, size in enumerate(SIZES):
        message = source.recv().wait()
        assert message.tag == number
        assert same(message.data, pattern(size, number))


@pytest.mark.parametrize("closing", ["peer", "node", "with"])
@pytest.mark.parametrize("way", ["listener", "address"])
@pytest.mark.tls
def test_peer_that_sent_closed_and_exited_can_still_be_accepted_and_read(node, spawn, closing, way):
    def visit(parent, target):
        ours = towline.Node()
        peer = ours.connect(target).wait()
        if closing == "with":
            with peer:
                send_all(peer)
        else:
            send_all(peer)
            (peer if closing == "peer" else ours).close().wait()

    spawn(visit, node.listen().address if way == "listener" else node.address).join()
    peer = node.accept().wait()
    receive_all(peer)
    with pytest.raises(towline.PeerClosed) as error:
        peer.recv().wait()
    assert isinstance(error.value, towline.PeerLost)
    assert not peer.alive
    assert node.stats()["peers_lost"] == 0


def test_node_receives_from_a_peer_that_has_left(connected, node):
    peer, other = connected()
    other.run(lambda side: (send_all(side.peer), side.peer.close().wait()))
    peer.closed().wait()
    receive_all(node)
    assert outcome(node.recv(timeout=0.05)) is towline.Timeout


def test_close_ends_unmatched_ops_on_both_sides(connected):
    def hold(side):
        side.ops = [side.peer.recv(tag=1), side.peer.send(pattern(LARGE), tag=2)]
        side.peer.flush().wait()

    peer, other = connected()
    other.run(hold)
    ops = [peer.recv(tag=3), peer.send(pattern(LARGE), tag=4)]
    closing = peer.close()
    assert not peer.alive
    assert closing.wait() is None
    assert [outcome(op) for op in ops] == [towline.Closed] * 2
    assert other.run(lambda side: [outcome(op) for op in side.ops]) == [towline.PeerClosed] * 2
    assert other.run(lambda side: outcome(side.peer.recv(tag=4))) is towline.PeerClosed


@pytest.mark.parametrize("abort", [False, True], ids=["orderly", "abort"])
def test_ops_on_a_closed_peer_end_with_closed(pair, node, abort):
    ours, theirs = pair
    theirs.send(b"never received")
    theirs.flush().wait()
    ours.close(abort=abort).wait()
    for op in (ours.send(b"x"), ours.recv(), ours.flush()):
        assert outcome(op) is towline.Closed
    assert ours.probe() is None
    assert node.probe() is None
    assert not node.peers


@every_path
@pytest.mark.tls
def test_close_lets_a_moving_transfer_finish(connected):
    def receive(side):
        op = side.peer.recv(into := pattern(shrunk(64 * MiB), 1))
        side.peer.send(b"matched").wait()
        op.wait()
        return same(into, pattern(shrunk(64 * MiB)))

    peer, other = connected()
    send = peer.send(pattern(shrunk(64 * MiB)))
    peer.flush().wait()
    other.start(receive)
    peer.recv().wait()
    assert peer.close().wait() is None
    assert send.result() is None
    assert other.hear()


@pytest.mark.tls
def test_close_waits_until_the_peer_has_the_messages(connected):
    peer, other = connected()
    other.freeze()
    peer.send(b"last words").wait()
    closing = peer.close()
    assert outcome(peer.close(timeout=0.1)) is towline.Timeout
    assert not closing.done()
    other.thaw()
    assert closing.wait() is None
    assert other.run(lambda side: bytes(side.peer.recv().wait().data)) == b"last words"


@pytest.mark.parametrize("closing", ["peer", "node"])
def test_close_gives_up_on_a_frozen_peer_after_peer_timeout(impatient, closing):
    def close(node, peer, other):
        other.freeze()
        peer.send(b"x").wait()
        return peer, (peer if closing == "peer" else node).close()

    with within(30, at_least=0.25):
        peer, op = impatient(close)
        assert outcome(op) is towline.Timeout
    assert peer.closed().wait() is None


@pytest.mark.parametrize("closing", ["peer", "node"])
@pytest.mark.tls
def test_abort_does_not_wait_for_a_frozen_peer(connected, node, closing):
    peer, other = connected()
    other.freeze()
    ops = [peer.recv(), peer.send(pattern(LARGE)), peer.flush()]
    with within(10):
        (peer if closing == "peer" else node).close(abort=True).wait()
        assert [outcome(op) for op in ops] == [towline.Closed] * 3
    other.thaw()
    with within(10):
        assert issubclass(other.run(lambda side: outcome(side.peer.recv(tag=9))), towline.PeerLost)


def test_abort_cuts_an_orderly_close_short(connected):
    peer, other = connected()
    other.freeze()
    orderly = peer.close()
    with within(10):
        peer.close(abort=True).wait()
        outcome(orderly)


@pytest.mark.tls
def test_both_sides_may_close_at_once(node, remote):
    def close_each(side, address):
        for _ in range(shrunk(50)):
            peer = side.node.connect(address).wait()
            assert outcome(peer.send(b"x")) in (None, towline.PeerClosed)
            peer.close().wait()

    other = remote()
    other.start(close_each, node.listen().address)
    for _ in range(shrunk(50)):
        assert node.accept().wait().close().wait() is None
    other.hear()
    assert node.stats()["peers_lost"] == 0


@pytest.mark.tls
def test_closes_that_cross_on_the_way_both_end_well(pair):
    assert towline.gather([peer.close() for peer in pair]).wait() == [None, None]


def test_everything_may_be_closed_twice(pair, node):
    for thing in (node.listen(), pair[0], pair[1], node):
        ops = [thing.close(), thing.close()]
        assert [op.wait() for op in ops] == [None, None]
        assert thing.close().wait() is None


@pytest.mark.parametrize("way", ["we close", "we abort", "it closes", "it aborts", "it dies"])
def test_closed_ends_however_the_peer_goes(connected, way):
    peer, other = connected()
    gone = peer.closed()
    peer.flush().wait()
    assert peer.alive
    assert not gone.done()
    if way == "it dies":
        other.kill()
    elif way.startswith("we"):
        peer.close(abort="abort" in way)
    else:
        other.run(lambda side: side.peer.close(abort="abort" in way).wait())
    with within(10):
        assert gone.wait() is None
    assert not peer.alive
    assert peer.closed().wait() is None


def test_closing_a_node_ends_all_that_it_holds(connected, node):
    peer, other = connected()
    ops = [node.accept(), node.recv(), peer.recv()]
    node.close().wait()
    assert [outcome(op) for op in ops] == [towline.Closed] * 3
    assert other.run(lambda side: outcome(side.peer.recv())) is towline.PeerClosed
    target = other.run(lambda side: side.node.listen().address)
    for op in (node.accept(), node.recv(), node.connect(target)):
        assert outcome(op) is towline.Closed
    with pytest.raises(towline.Closed):
        node.listen()


@pytest.mark.parametrize("keep", [True, False])
def test_messages_that_had_arrived_outlast_a_close_only_if_kept(pair, node, keep):
    ours, theirs = pair
    theirs.send(b"small")
    large = theirs.send(pattern(LARGE))
    theirs.flush().wait()
    ours.close(keep=keep).wait()
    assert outcome(large) is towline.PeerClosed
    assert node.stats()["unexpected_messages"] == keep
    if keep:
        assert bytes(ours.recv().wait().data) == b"small"
    assert outcome(ours.recv()) is towline.Closed


@pytest.mark.parametrize("keep", [True, False])
def test_messages_that_cross_a_close_outlast_it_only_if_kept(connected, node, keep):
    def send_until_closed(side):
        sent = 0
        while outcome(side.peer.send(sent.to_bytes(8))) is None:
            sent += 1
        return sent

    for _ in range(5):
        peer, other = connected()
        other.start(send_until_closed)
        first = peer.recv().wait()
        peer.close(keep=keep).wait()
        sent = other.hear()
        numbers = [int.from_bytes(first.data)]
        while peer.probe():
            numbers.append(int.from_bytes(peer.recv().wait().data))
        assert numbers == list(range(sent if keep else 1))
        assert node.stats()["unexpected_bytes"] == 0
