"""No message whose send has ended is lost in silence: it arrives, or a flush, a close or the exit
says that it may not have."""

import gc
import multiprocessing
import signal
import sys
import threading
from pathlib import Path

import pytest

import towline
from harness import EAGER, LARGE, KiB, eventually, outcome, pattern, same, within
from harness.checks import short_timeout


def lose_with_a_message(peer, other):
    other.freeze()
    peer.send(b"never arrives").wait()
    other.kill()
    peer.closed().wait()


@pytest.mark.parametrize("method", ["flush", "close"])
@pytest.mark.tls
def test_peer_that_was_lost_without_a_message_fails_every_flush_and_close(connected, method):
    peer, other = connected()
    lose_with_a_message(peer, other)
    assert outcome(getattr(peer, method)()) is towline.PeerLost
    with pytest.raises(towline.PeerLost, match="may lack the last messages"):
        peer.close().wait()


def test_with_block_raises_the_loss(connected):
    peer, other = connected()
    with pytest.raises(towline.PeerLost), peer:
        lose_with_a_message(peer, other)


@pytest.mark.parametrize("proof", ["flush", "reply"])
def test_lost_peer_that_had_everything_fails_nothing(connected, node, proof):
    peer, other = connected()
    for _ in range(100):
        peer.send(b"x").wait()
    if proof == "flush":
        peer.flush().wait()
    else:
        other.run(lambda side: [side.peer.recv().wait().size for _ in range(100)])
        other.run(lambda side: side.peer.send(b"thanks").wait())
        peer.recv().wait()
    other.kill()
    peer.closed().wait()
    assert [outcome(op) for op in (node.flush(), peer.flush(), peer.close())] == [None] * 3
    assert node.close().wait() is None


def test_peer_that_closed_in_good_order_fails_nothing(connected, node):
    peer, other = connected()
    peer.send(b"never received").wait()
    other.run(lambda side: side.peer.close().wait())
    peer.closed().wait()
    assert [outcome(op) for op in (node.flush(), peer.flush(), peer.close())] == [None] * 3


def test_node_reports_each_loss_once(connected, node):
    for _ in range(3):
        lose_with_a_message(*connected())
    assert [outcome(node.flush()) for _ in range(2)] == [towline.PeerLost] * 2
    assert [outcome(node.close()) for _ in range(2)] == [towline.PeerLost, None]


@pytest.mark.parametrize("told_by", ["recv", "flush", "close", "abort"])
def test_node_does_not_report_a_loss_that_the_program_has_handled(connected, node, told_by):
    peer, other = connected()
    lose_with_a_message(peer, other)
    outcome(peer.close(abort=True) if told_by == "abort" else getattr(peer, told_by)())
    assert node.flush().wait() is None
    assert node.close().wait() is None


@pytest.mark.parametrize("dropped", ["before", "after"])
def test_op_that_nobody_looked_at_tells_the_program_nothing(connected, node, dropped):
    peer, other = connected()
    op = peer.recv()
    if dropped == "before":
        del op
    lose_with_a_message(peer, other)
    op = None
    assert outcome(node.flush()) is towline.PeerLost


@pytest.mark.parametrize("ending", ["exit", "collection"])
def test_what_cannot_be_delivered_is_reported_on_standard_error(link, remote, spawn, capfd, ending):
    def leave(parent, address):
        node = towline.Node(peer_timeout=short_timeout())
        peer = node.connect(address).wait()
        parent.tell()
        parent.hear()
        peer.send(b"never arrives").wait()
        sys.kept = node if ending == "exit" else None

    other = remote()
    address = other.run(lambda side: side.node.listen().address)
    child = spawn(leave, address, fresh=True)
    child.hear()
    other.freeze()
    child.tell()
    child.join()
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"towline: the peer {address} ")
    assert "may lack the last messages" in line


def test_ctrl_c_ends_the_wait_at_exit_and_the_loss_is_reported(link, remote, spawn, capfd):
    def leave(parent, address):
        sys.kept = node = towline.Node(peer_timeout=100)
        peer = node.connect(address).wait()
        parent.tell()
        parent.hear()
        peer.send(b"never arrives").wait()
        closing = peer.recv()
        threading.Thread(target=lambda: (outcome(closing), parent.tell()), daemon=True).start()

    other = remote(peer_timeout=100)
    child = spawn(leave, other.run(lambda side: side.node.listen().address), fresh=True)
    child.hear()
    other.freeze()
    child.tell()
    while child._next()[0] != "value":  # What `leave` returned comes first.
        pass
    with within(30):
        child.signal(signal.SIGINT)
        child.join()
    assert "may lack the last messages" in capfd.readouterr().err


def send_and_return(address, in_thread):
    def send():
        sys.kept = node = towline.Node()
        peer = node.connect(address).wait()
        for number in range(200):
            peer.send(pattern(EAGER, number))

    threading.Thread(target=send).start() if in_thread else send()


@pytest.mark.parametrize("in_thread", [False, True], ids=["main", "thread"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_child_of_multiprocessing_delivers_before_it_ends(node, spawn, method, in_thread):
    def program(parent, address):
        context = multiprocessing.get_context(method)
        child = context.Process(target=send_and_return, args=[address, in_thread])
        child.start()
        child.join()
        return child.exitcode

    assert spawn(program, node.listen().address, fresh=True).join() == 0
    peer = node.accept().wait()
    assert all(same(peer.recv().wait().data, pattern(EAGER, number)) for number in range(200))
    assert outcome(peer.recv()) is towline.PeerClosed


def outlive_main_thread(address):
    threading.main_thread().join()
    send_and_return(address, in_thread=False)


def descend(generations, address):
    if not generations:
        return threading.Thread(target=outlive_main_thread, args=[address]).start()
    context = multiprocessing.get_context("fork")
    child = context.Process(target=descend, args=[generations - 1, address])
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("generations", [0, 1, 2])
def test_descendant_whose_thread_outlives_its_main_thread_delivers_and_ends(
    node, spawn, generations
):
    spawn(lambda parent, address: descend(generations, address), node.listen().address).join()
    peer = node.accept().wait()
    assert all(same(peer.recv().wait().data, pattern(EAGER, number)) for number in range(200))


SLOW = 600 * KiB


@pytest.fixture
def slower_hosts(network):
    """Two hosts between which SLOW bytes take about twice the short timeout."""
    hosts = network.two_hosts()
    for host in hosts:
        host.throttle("560kbit")
    return hosts


@pytest.fixture
def slow_receiver(slower_hosts, remote):
    """Gives the receiver, the other host, and the address that reaches the one from the other."""
    here, there = slower_hosts
    other = remote(host=there, peer_timeout=short_timeout())
    return other, here, other.run(lambda side: side.node.listen("10.7.0.2:0").address)


@pytest.mark.parametrize("ending", ["close", "exit"])
@pytest.mark.tls
def test_small_messages_cross_a_slow_link_before_the_end(slow_receiver, spawn, capfd, ending):
    def send(parent, address):
        sys.kept = node = towline.Node(peer_timeout=short_timeout())
        peer = node.connect(address).wait()
        for number in range(SLOW // EAGER):
            peer.send(pattern(EAGER, number)).wait()
        if ending == "close":
            peer.close().wait()

    def receive(side):
        peer = side.node.accept().wait()
        arrived = [peer.recv().wait().data for _ in range(SLOW // EAGER)]
        return all(same(data, pattern(EAGER, n)) for n, data in enumerate(arrived))

    other, host, address = slow_receiver
    other.start(receive)
    spawn(send, address, host=host, fresh=True).join()
    assert other.hear()
    assert capfd.readouterr().err == ""


@pytest.mark.tls
def test_close_lets_a_transfer_on_a_slow_link_finish(slow_receiver, spawn):
    def send(parent, address):
        with towline.Node(peer_timeout=short_timeout()) as node:
            peer = node.connect(address).wait()
            peer.recv().wait()
            sent = peer.send(pattern(SLOW))
            peer.recv().wait()
            peer.close().wait()
            sent.result()

    def receive(side):
        peer = side.node.accept().wait()
        peer.send(b"go")
        eventually(peer.probe)
        op = peer.recv()
        peer.send(b"matched")
        return same(op.wait().data, pattern(SLOW))

    other, host, address = slow_receiver
    other.start(receive)
    spawn(send, address, host=host).join()
    assert other.hear()


def test_store_that_closes_lets_its_reply_cross_a_slow_link(network, spawn):
    def serve(parent):
        with towline.serve_store("10.7.0.2:7000") as store:
            store.set("large", bytes(pattern(SLOW)))
            parent.tell()
            eventually(
                lambda: (
                    int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text()) > SLOW // 8
                ),
                60,
            )

    def fetch(parent):
        with towline.open_store("tcp://10.7.0.2:7000") as store:
            return same(store.get("large"), pattern(SLOW))

    here, there = network.slow_hosts()
    server = spawn(serve, host=there, fresh=True)
    server.hear()
    assert spawn(fetch, host=here).join()
    server.join()


def test_store_takes_and_gives_a_value_that_moves_for_longer_than_its_timeout(slower_hosts, spawn):
    def serve(parent):
        with towline.serve_store("10.7.0.2:7000"):
            parent.tell()
            parent.hear()

    def use(parent):
        with towline.open_store("tcp://10.7.0.2:7000", timeout=short_timeout()) as store:
            store.set("large", bytes(pattern(SLOW)))
            return same(store.get("large"), pattern(SLOW))

    here, there = slower_hosts
    server = spawn(serve, host=there)
    server.hear()
    assert spawn(use, host=here).join()
    server.tell()
    server.join()


def visit(address, count, size):
    with towline.Node() as node:
        peer = node.connect(address).wait()
        for _ in range(count):
            peer.send(bytes(size)).wait()


def test_leftovers_that_nothing_can_receive_are_freed(link, new_node):
    server = new_node(unexpected_limit="1MiB")
    address = server.listen().address
    for _ in range(40):
        visit(address, 4, 16 * KiB)
        peer = server.accept().wait()
        peer.recv().wait()
        del peer
    gc.collect()
    assert server.stats()["unexpected_bytes"] < 640 * KiB


def test_full_node_takes_a_new_caller_and_keeps_what_can_be_received(link, new_node):
    server = new_node(unexpected_limit="1MiB")
    address, visits = server.listen().address, 0
    while server.stats()["unexpected_bytes"] < 1024 * KiB - visits * 2 * KiB:
        visit(address, 1, 30 * KiB)
        visits += 1
    caller = new_node().connect(address).wait()
    sent = [caller.send(b"small", tag=1), caller.send(pattern(LARGE), tag=1)]
    assert [server.recv(tag=1).wait().size for _ in sent] == [5, LARGE]
    assert [server.recv(tag=0).wait().size for _ in range(visits)] == [30 * KiB] * visits
    caller.flush().wait()
    caller.send(b"needs no receive any more").wait()
