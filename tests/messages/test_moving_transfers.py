"""Large transfers take turns with all other traffic, and either side can abandon one."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import EAGER, LARGE, KiB, MiB, eventually, every_path, only, outcome, pattern, same
from harness.checks import wait_and_announce

PIECE, PIECES = 32 * MiB, 1000  # Together they take seconds on any link, and no memory.

# UCX keeps a chunk's buffer until the other side has answered, so a frozen peer is waited for.
_OWN_LINKS = ["shm", "ring", "tcp"]
own_links = pytest.mark.parametrize("link", _OWN_LINKS, indirect=True)
running_and_frozen = pytest.mark.parametrize(
    ("link", "frozen"),
    [(link, False) for link in [*_OWN_LINKS, "rdma"]] + [(link, True) for link in _OWN_LINKS],
    indirect=["link"],
)


def send_endless(side):
    side.source = np.ones(PIECE, np.uint8)
    side.sent = side.peer.send([side.source] * PIECES)


def recv_endless(side, mask=0):
    side.into = np.zeros(PIECE, np.uint8)
    side.received = side.peer.recv([side.into] * PIECES, tag=0, mask=mask)


def await_first_bytes(side):
    eventually(lambda: side.into[0])


class Here:
    """This process as a `side`."""

    def __init__(self, peer):
        self.peer = peer

    def run(self, function, *args):
        return function(self, *args)


def start_endless(sender, receiver, mask=1):
    """The receive takes the tag 0, and by default leaves the tag 1 to other traffic."""
    receiver.run(recv_endless, mask)
    sender.run(send_endless)
    receiver.run(await_first_bytes)


@every_path
@pytest.mark.parametrize("direction", ["in", "out"])
def test_other_traffic_overtakes_a_large_message(connected, direction):
    def prepare(side):
        side.region = side.node.expose("kv", pattern(LARGE), writable=True)
        side.node.serve("echo", lambda request: request.data)

    def echo(side):
        side.peer.send(side.peer.recv(tag=1).wait().data, tag=1).wait()

    peer, other = connected()
    other.run(prepare)
    here, region = Here(peer), peer.region("kv").wait()
    start_endless(*((other, here) if direction == "in" else (here, other)))
    for size in 100, 64 * KiB, LARGE:
        data, into = pattern(size), np.zeros(size, np.uint8)
        other.start(echo)
        peer.send(data, tag=1).wait()
        assert same(peer.recv(tag=1).wait().data, data)
        other.hear()
        assert same(peer.call("echo", data).wait(), data)
        region.write(data).wait()
        region.read(into).wait()
        assert same(into, data)
    assert not (here.received if direction == "in" else here.sent).done()


@every_path
def test_small_read_overtakes_a_large_one(connected):
    peer, other = connected()
    other.run(lambda side: setattr(side, "region", side.node.expose("kv", pattern(PIECE))))
    region, into, small = peer.region("kv").wait(), np.zeros(PIECE, np.uint8), bytearray(64 * KiB)
    large = region.read([into] * PIECES, blocks=[(n * PIECE, 0, PIECE) for n in range(PIECES)])
    eventually(lambda: into[:8].any())
    region.read(small).wait()
    assert same(small, pattern(64 * KiB))
    assert large.cancel() and outcome(large) is towline.Cancelled


@every_path
def test_flood_of_small_messages_does_not_starve_a_large_one(connected):
    """The flood is faster than its reader, so that every receive finds its message at once."""

    def flood(side):
        small, sent = bytes(8 * KiB), 0
        large = side.peer.send(pattern(16 * MiB), tag=1)
        while not large.done() and sent < 200_000:
            side.peer.send(small, tag=2).wait()
            sent += 1
        in_time = large.done()
        side.peer.send(b"", tag=2).wait()
        return in_time

    peer, other = connected()
    large, into = peer.recv(tag=1), bytearray(8 * KiB)
    other.start(flood)
    while peer.recv(into, tag=2).wait().size:
        sum(range(1000))
    assert other.hear()
    assert same(large.wait().data, pattern(16 * MiB))


@every_path
def test_small_send_does_not_wait_for_another_threads_transfer(connected):
    peer, other = connected()
    here = Here(peer)
    start_endless(here, other)
    waiter = threading.Thread(target=outcome, args=[here.sent])
    waiter.start()
    for number in range(200):
        peer.send(b"%d" % number, tag=1).wait()
    got = other.run(lambda side: [bytes(side.peer.recv(tag=1).wait().data) for _ in range(200)])
    assert got == [b"%d" % number for number in range(200)]
    assert here.sent.cancel()
    waiter.join()
    assert outcome(here.sent) is towline.Cancelled


@running_and_frozen
def test_abandoned_send_is_never_received_and_order_holds(connected, frozen):
    def received(side):
        return side.received.wait().tag, side.peer.recv().wait().tag

    peer, other = connected()
    here = Here(peer)
    start_endless(here, other, mask=0)
    if frozen:
        other.freeze()
    here.sent.cancel()
    assert outcome(here.sent) is towline.Cancelled
    later = [peer.send(pattern(LARGE), tag=1), peer.send(b"last", tag=2)]
    other.thaw()
    assert other.run(received) == (1, 2)
    assert other.run(lambda side: same(side.into[:LARGE], pattern(LARGE)))
    towline.gather(later).wait()


@running_and_frozen
def test_abandoned_receive_leaves_its_message_first_in_the_queue(connected, frozen):
    peer, other = connected()
    here = Here(peer)
    start_endless(other, here, mask=0)
    other.run(lambda side: side.peer.send(b"later").wait())
    eventually(peer.probe)
    if frozen:
        other.freeze()
    here.received.cancel()
    assert outcome(here.received) is towline.Cancelled
    here.into[:] = 0
    other.thaw()
    assert peer.probe().size == PIECE * PIECES
    assert outcome(peer.recv(bytearray(1), discard=True)) is towline.Truncated
    other.run(lambda side: side.sent.wait())
    assert bytes(peer.recv().wait().data) == b"later"
    assert not here.into.any()


def offer_then_freeze(peer, other, sizes):
    def send(side):
        side.sent = [side.peer.send(pattern(size, n)) for n, size in enumerate(sizes)]
        side.peer.flush().wait()

    other.run(send)
    other.freeze()


@every_path
def test_receives_that_are_abandoned_together_keep_their_messages_in_order(connected):
    peer, other = connected()
    offer_then_freeze(peer, other, [LARGE] * 3)
    *abandoned, waiting = [peer.recv() for _ in range(4)]
    for op in abandoned:
        op.cancel()
    assert [outcome(op) for op in abandoned] == [towline.Cancelled] * 3
    other.thaw()
    for number, op in enumerate([waiting, peer.recv(), peer.recv()]):
        assert same(op.wait().data, pattern(LARGE, number))


@every_path
@pytest.mark.parametrize("second", [100, LARGE], ids=["small", "large"])
def test_receive_is_not_abandoned_once_a_later_one_has_the_next_message(connected, second):
    peer, other = connected()
    offer_then_freeze(peer, other, [LARGE, second])
    first, later = peer.recv(), peer.recv()
    first.cancel()
    assert outcome(peer.recv(tag=9, timeout=0.25)) is towline.Timeout  # The 100 ms pass.
    other.thaw()
    assert same(first.wait().data, pattern(LARGE, 0))
    assert same(later.wait().data, pattern(second, 1))


@own_links
@pytest.mark.parametrize("part", ["request", "reply"])
def test_call_is_abandoned_while_the_other_side_is_frozen_in_its_transfer(connected, part):
    size = 256 * MiB

    def serve(side):
        def answer(request):
            return np.zeros(size, np.uint8) if request.size == 1 else b"ok"

        side.node.serve("answer", answer)

    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    peer, other = connected()
    other.run(serve)
    receiver = other.pid if part == "request" else os.getpid()
    for _ in range(20):  # A transfer may finish before the freeze takes hold.
        before = resident(receiver)
        call = peer.call("answer", np.zeros(size, np.uint8) if part == "request" else b"1")
        while not call.done() and resident(receiver) < before + 4 * MiB:
            pass
        other.freeze()
        call.cancel()
        # Once TCP has the last byte, only the other side can tell whether it arrived.
        ended = outcome(towline.first([call], timeout=2)) is None
        other.thaw()
        if (error := outcome(call)) and ended:
            break
    assert ended and error is towline.Cancelled
    assert peer.call("answer", pattern(LARGE)).wait() == b"ok"


@pytest.fixture
def slow_pair(network, remote):
    """Two remotes that are connected, with 5 MB a second between them."""
    hosts = network.two_hosts()
    for host in hosts:
        host.throttle("40mbit")
    server = remote(host=hosts[0])
    client = remote(server.run(lambda side: side.node.listen("10.7.0.1:0").address), host=hosts[1])
    server.run(lambda side: setattr(side, "peer", side.node.accept().wait()))
    return client, server


def test_every_kind_of_transfer_times_out_on_a_slow_link(slow_pair):
    size = 64 * MiB

    def prepare(side):
        side.memory = np.ones(size, np.uint8)
        side.region = side.node.expose("kv", side.memory, writable=True)
        side.node.serve("answer", lambda request: side.memory if request.size == 1 else b"ok")
        side.ops = [side.peer.recv(tag=1), side.peer.send(side.memory, tag=2)]

    def time_out(side):
        peer, data = side.peer, np.zeros(size, np.uint8)
        region, errors = peer.region("kv").wait(), {}
        starts = {
            "send": lambda **options: peer.send(data, tag=1, **options),
            "recv": lambda **options: peer.recv(data, tag=2, **options),
            "request": lambda **options: peer.call("answer", data, **options),
            "reply": lambda **options: peer.call("answer", b"1", **options),
            "read": lambda **options: region.read(data, **options),
            "write": lambda **options: region.write(data, **options),
        }
        for name, start in starts.items():
            errors[name] = outcome(start(timeout=0.1))
            assert peer.call("answer", b"").wait() == b"ok"
        peer.send(b"next", tag=1).wait()
        return errors, peer.probe(tag=2).size

    client, server = slow_pair
    server.run(prepare)
    errors, queued = client.run(time_out)
    assert errors == dict.fromkeys(errors, towline.Timeout) and queued == size
    assert server.run(lambda side: bytes(side.ops[0].wait().data)) == b"next"


def test_receives_with_a_short_timeout_get_a_slow_message_in_the_end(slow_pair):
    def poll(side):
        into = np.zeros(2 * MiB, np.uint8)
        eventually(side.peer.probe)
        first = outcome(side.peer.recv(into, timeout=0.01))
        eventually(lambda: not outcome(side.peer.recv(into, timeout=0.01)), 30)
        return first, same(into, pattern(2 * MiB))

    client, server = slow_pair
    server.start(lambda side: outcome(side.peer.send(pattern(2 * MiB))))
    assert client.run(poll) == (towline.Timeout, True)
    assert server.hear() is None


def test_receive_does_not_abandon_the_message_of_a_peer_that_is_closing(slow_pair):
    def send_and_close(side):
        sent = side.peer.send(pattern(3 * MiB))
        side.peer.recv().wait()
        side.peer.close().wait()
        sent.result()

    def receive(side):
        eventually(side.peer.probe)
        received = side.peer.recv()
        side.peer.send(b"matched")
        assert outcome(side.peer.recv(tag=9)) is towline.PeerClosed
        received.cancel()
        return same(received.wait().data, pattern(3 * MiB))

    client, server = slow_pair
    server.start(send_and_close)
    assert client.run(receive)
    server.hear()


def test_flood_that_fills_a_slow_link_does_not_starve_a_large_message(slow_pair):
    def flood(side):
        small, sent = bytes(EAGER), 0
        side.peer.recv().wait()
        large = side.peer.send(pattern(MiB), tag=1)
        while not large.done() and sent < 100 * MiB:
            towline.gather([side.peer.send(small, tag=2) for _ in range(32)]).wait()
            sent += 32 * EAGER
        in_time = large.done()
        side.peer.send(b"", tag=2).wait()
        return in_time

    def drain(side):
        large = side.peer.recv(tag=1)
        side.peer.send(b"go")
        while side.peer.recv(tag=2).wait().size:
            pass
        return same(large.wait().data, pattern(MiB))

    client, server = slow_pair
    server.start(flood)
    assert client.run(drain) and server.hear()


def test_ctrl_c_ends_the_wait_for_a_send_on_a_slow_link(slow_pair):
    def send(side):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sent = side.peer.send(np.ones(PIECE * 8, np.uint8))
        with pytest.raises(KeyboardInterrupt):
            wait_and_announce(sent, side.parent.tell)
        return outcome(sent)

    client, server = slow_pair
    server.run(recv_endless)
    client.run(send)
    server.run(await_first_bytes)
    client.signal(signal.SIGINT)
    assert client.hear() is towline.Cancelled


def io_threads():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return names.count("towline-io\n")


@only("shm")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gets no I/O thread")
@pytest.mark.parametrize(("reads", "size"), [(1, PIECE), (4, 4 * MiB)])
def test_io_threads_start_on_demand_and_end_with_their_node(connected, node, reads, size):
    def read_side_by_side(side):
        region = side.peer.region("kv").wait()
        region.read(bytearray(EAGER)).wait()
        idle = io_threads()
        buffers = [np.zeros(size, np.uint8) for _ in range(reads)]

        def read_and_count():
            towline.gather([region.read(buffer) for buffer in buffers]).wait()
            return io_threads()

        # On a busy machine the reads may not overlap, or a new thread may not have named itself.
        busy = eventually(read_and_count, 60)
        assert all(same(buffer, pattern(PIECE)[:size]) for buffer in buffers)
        side.node.close().wait()
        eventually(lambda: len(os.listdir("/proc/self/task")) <= threads - 1)
        return idle, busy

    _, other = connected()
    with node.expose("kv", pattern(PIECE)):
        threads = other.run(lambda side: len(os.listdir("/proc/self/task")))
        idle, busy = other.run(read_side_by_side)
    assert idle == 0 and 1 <= busy <= 4
