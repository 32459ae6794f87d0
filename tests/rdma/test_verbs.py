"""What holds only on verbs. The kernel is the witness: its counters, and its list of keys."""

import contextlib
import json
import mmap
import os
import re
import resource
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import towline
from harness import KiB, MiB, eventually, only, outcome, pattern, same
from harness.confinement import drop_root
from harness.system import listening
from harness.verbs import PACKET, counting, registrations, ucx_minor

pytestmark = [only("rdma"), pytest.mark.usefixtures("link")]

BOTH = "lo,rxe0,rxe1"


def expose(side, size):
    side.memory = pattern(size)
    side.region = side.node.expose("kv", side.memory, writable=True)


def over_ip():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def large(keys):
    """Leaves out UCX's own buffers."""
    return {key: length for key, length in keys if length >= MiB}


def connect(owner, caller):
    with owner.listen() as listener:
        peer = caller.connect(listener.address).wait()
    return owner.accept().wait(), peer


@pytest.mark.parametrize("transports", ["rdma", "tcp,rdma"])
def test_verbs_carry_messages(connected, new_node, transports):
    def echo(side):
        while (message := side.peer.recv().wait()).size:
            side.peer.send(message.data).wait()

    peer, other = connected(new_node(transports=transports), transports=transports)
    assert ("rc_verbs", "rxe0:1") in peer.transports
    other.start(echo)
    for size in 20 * KiB, 100 * KiB, 5 * MiB:
        before = over_ip()
        with counting() as sent:
            peer.send(pattern(size))
            assert same(peer.recv().wait().data, pattern(size))
        assert sent["rxe0"] >= 2 * size // PACKET and over_ip() - before < size // 2
    peer.send(b"").wait()
    other.hear()


def test_verbs_carry_collectives(spawn, tmp_path):
    def reduce(_, rank):
        with towline.Group(towline.open_store(tmp_path.as_uri()), rank, 3) as group:
            group.allreduce(data := np.full(MiB // 4, rank + 1, np.float32)).wait()
            assert (data == 6).all()

    with counting() as sent:
        for child in [spawn(reduce, rank) for rank in range(3)]:
            child.join()
    assert sent["rxe0"] >= 4 * MiB // PACKET


def test_accesses_finish_while_the_owner_is_stopped(node, connected):
    peer, other = connected()
    other.run(expose, 2 * MiB)
    kv = peer.region("kv").wait()
    other.freeze()
    with counting() as sent:
        for size in 8, 3000, 2 * MiB:
            kv.read(into := np.zeros(size, np.uint8)).wait()
            assert same(into, pattern(size))
        kv.write(pattern(MiB, 1), offset=MiB).wait()
        kv.write(np.array([9])).wait()
    other.thaw()
    assert sent["rxe0"] >= 3 * MiB // PACKET
    assert node.stats()["one_sided_bytes"] == 3 * MiB + 3016
    assert other.run(lambda side: side.memory[0] == 9 and same(side.memory[MiB:], pattern(MiB, 1)))


def test_owner_does_the_atomics(node, pair):
    node.expose("counter", memory := np.array([5]), writable=True)
    counter = pair[1].region("counter").wait()
    assert counter.fetch_add(0, 2).wait() == 5 and counter.compare_swap(0, 7, 9).wait() == 7
    assert memory[0] == 9


def test_region_is_registered_once_for_all_peers_and_accesses(node, connected):
    def use(side):
        kv = side.peer.region("kv").wait()
        for _ in range(3):
            kv.read(into := np.zeros(MiB, np.uint8), offset=MiB).wait()
            kv.write(into).wait()
        return side.node.stats()["one_sided_bytes"]

    others = [connected()[1] for _ in range(2)]
    node.expose("kv", pattern(7 * MiB), writable=True)
    before, seen = registrations(os.getpid()), []
    for other in others:
        assert other.run(use) == 6 * MiB
        seen.append(large(registrations(os.getpid()).items() - before.items()))
    assert len(seen[0]) == 1 and seen[0] == seen[1]


def test_long_transfers_do_not_pile_their_registrations_up(node, connected):
    def receive(side):
        side.memory = np.zeros(size + 1, np.uint8)[1:]
        side.peer.recv(side.memory).wait()
        side.node.expose("kv", side.memory)

    peer, other = connected()
    size = 70 * MiB
    data, back = pattern(size + 3)[3:], np.zeros(13 * MiB + 1, np.uint8)[1:]
    before = registrations(os.getpid())
    other.start(receive)
    peer.send(data).wait()
    other.hear()
    for keys in (
        registrations(other.pid).items(),
        registrations(os.getpid()).items() - before.items(),
    ):
        assert sorted(round(length / MiB) for length in large(keys).values())[-2:] == [6, 64]
    before = registrations(os.getpid())
    peer.region("kv").wait().read(back, offset=size - len(back)).wait()
    assert max(dict(registrations(os.getpid()).items() - before.items()).values()) <= 4 * MiB + 4096
    assert same(back, data[-len(back) :])


def test_closed_region_has_no_key_whatever_else_uses_its_memory(node, connected):
    def look_up(name):
        before = registrations(os.getpid())
        other.run(lambda side: side.peer.region(name).wait().read(bytearray(8)).wait())
        [(key, length)] = large(registrations(os.getpid()).items() - before.items()).items()
        assert length < MiB + 2 * mmap.PAGESIZE
        return key

    def send_it_all():
        sending = peer.send(memory)
        other.run(lambda side: side.peer.recv().wait().size)
        sending.wait()

    peer, other = connected()
    memory = pattern(3 * MiB)
    send_it_all()
    regions = {name: node.expose(name, memory[MiB : 2 * MiB], writable=True) for name in "ab"}
    keys = {name: look_up(name) for name in regions}
    send_it_all()
    for name, region in regions.items():
        assert keys[name] in registrations(os.getpid())
        region.close().wait()
        assert keys[name] not in registrations(os.getpid())


def test_close_takes_the_key_from_a_peer_that_never_answers(new_node, connected):
    peer, other = connected(node := new_node(peer_timeout=1))
    region = node.expose("kv", memory := pattern(MiB + 64), writable=True)
    before = registrations(os.getpid())
    other.run(lambda side: setattr(side, "kv", side.peer.region("kv").wait()))
    keys = large(registrations(os.getpid()).items() - before.items()).keys()
    other.freeze()
    region.close().wait()
    assert keys and not keys & registrations(os.getpid()).keys() and not peer.alive
    other.thaw()
    assert other.run(lambda side: outcome(side.kv.write(b"late"))) in (
        towline.PeerLost,
        towline.NotFound,
    )
    assert same(memory, pattern(MiB + 64))


def test_large_transfers_use_both_rails(connected, new_node):
    peer, other = connected(node := new_node(interfaces=BOTH), interfaces=BOTH)
    assert {("rc_verbs", "rxe0:1"), ("rc_verbs", "rxe1:1")} <= set(peer.transports)
    size = 4 * MiB
    other.run(expose, size)
    kv, into = peer.region("kv").wait(), np.zeros(size, np.uint8)

    def recv(into):
        other.run(lambda side: side.peer.send(side.memory).done())
        return peer.recv(into)

    shares = {}
    for move in recv, kv.read, kv.write:
        if move != kv.write:
            into[:] = 0
        with counting() as sent:
            move(into).wait()
        assert same(into, pattern(size))
        shares[move.__name__] = min(sent.values()) * PACKET / size
    assert shares["recv"] > 0.3
    # A put on one rail could be overtaken by a later frame on the other, so the owner fetches it.
    assert node.stats()["one_sided_bytes"] == size
    if ucx_minor() >= 16:
        assert min(shares.values()) > 0.3, shares


@pytest.mark.parametrize("named", ["rxe1", "rxe1:1"])
def test_interfaces_pick_the_device(new_node, named):
    with counting() as sent:
        ours, theirs = connect(new_node(interfaces=named), new_node(interfaces=BOTH))
        theirs.send(pattern(MiB))
        assert same(ours.recv().wait().data, pattern(MiB))
    assert {device for peer in (ours, theirs) for _, device in peer.transports} == {"rxe1:1"}
    assert sent["rxe1"] >= MiB // PACKET > 10 * sent["rxe0"]


def test_memory_that_is_mapped_read_only_can_be_sent_written_and_exposed(node, pair, tmp_path):
    pattern(MiB).tofile(tmp_path / "weights")
    weights = np.memmap(tmp_path / "weights", mode="r")
    ours, theirs = pair
    ours.send(weights)
    assert same(theirs.recv().wait().data, weights)
    node.expose("weights", weights)
    theirs.region("weights").wait().read(into := np.zeros(MiB, np.uint8)).wait()
    assert same(into, weights)
    node.expose("copy", copy := np.zeros(MiB, np.uint8), writable=True)
    theirs.region("copy").wait().write(weights).wait()
    assert same(copy, weights)


def lock_at_most(size):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))


def test_buffers_past_the_memlock_limit_still_move(new_node, spawn):
    def move(parent, address):
        drop_root()
        with towline.Node(token="sesame") as node:
            peer = node.connect(address).wait()
            peer.send(peer.recv().wait().data).wait()
            # UCX has its own buffers by now, and the limit leaves them room to grow.
            status = Path("/proc/self/status").read_text()
            lock_at_most(int(status.partition("VmPin:")[2].split()[0]) * KiB + size - MiB)
            node.expose("kv", pattern(size, 3))
            peer.send(peer.recv().wait().data).wait()
            kv = peer.region("kv").wait()
            kv.read(into := np.zeros(size, np.uint8)).wait()
            kv.write(pattern(size, 2)).wait()
            parent.tell((same(into, pattern(size, 1)), node.stats()["one_sided_bytes"]))
            parent.hear()

    size, node = 4 * MiB, new_node(token="sesame")
    node.expose("kv", memory := pattern(size, 1), writable=True)
    child = spawn(move, node.listen().address)
    peer = node.accept().wait()
    for data in pattern(20 * KiB), pattern(size):
        peer.send(data)
        assert same(peer.recv().wait().data, data)
    assert child.hear() == (True, 0) and same(memory, pattern(size, 2))
    peer.region("kv").wait().read(into := np.zeros(size, np.uint8)).wait()
    assert same(into, pattern(size, 3)) and node.stats()["one_sided_bytes"] == 0


def test_ucx_opens_no_tcp_port_whatever_its_settings_allow(remote):
    def run(side):
        listener = side.node.listen()
        peer = side.node.connect(listener.address).wait()
        return peer.transports, [port for _, port in listening() if port != listener.port]

    everything = {"TLS": "all", "NET_DEVICES": "lo,rail0,rxe0:1"}
    for ucx in None, everything:
        assert remote(transports="tcp,rdma", ucx=ucx).run(run) == ([("rc_verbs", "rxe0:1")], [])


def test_ucx_settings_choose_the_transport_and_the_port(new_node):
    ucx = {"TLS": "ud", "NET_DEVICES": "rxe1:1"}
    ours, theirs = connect(new_node(ucx=ucx), new_node(ucx=ucx))
    theirs.send(pattern(200 * KiB))
    assert same(ours.recv().wait().data, pattern(200 * KiB))
    assert ours.transports == [("ud_verbs", "rxe1:1")]


def hide_events(_):
    """Takes UCX's descriptor out of the node's epoll set, as if the card raised no events."""

    def kind(descriptor):
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{descriptor}")

    def members(epoll):
        text = Path(f"/proc/self/fdinfo/{epoll}").read_text()
        return [int(number) for number in re.findall(r"tfd: +(\d+)", text)]

    def is_workers(epoll):
        """It is the innermost of the sets that lie in one another."""
        return epoll in sets and not sets.keys() & sets[epoll]

    epolls = [int(n) for n in os.listdir("/proc/self/fd") if kind(n) == "anon_inode:[eventpoll]"]
    sets = {epoll: members(epoll) for epoll in epolls}
    [(outer, inner)] = [(one, each) for one in sets for each in sets[one] if is_workers(each)]
    with select.epoll.fromfd(os.dup(outer)) as epoll:
        epoll.unregister(inner)


def test_idle_node_answers_over_a_transport_that_may_have_no_events(new_node, connected):
    options = {"ucx": {"TLS": "ud"}, "peer_timeout": 1000}  # No heartbeat wakes it.
    peer, other = connected(new_node(**options), **options)
    other.run(hide_events)
    other.run(expose, 8)
    for _ in range(5):
        time.sleep(0.1)  # It falls asleep.
        assert peer.region("kv", timeout=60).wait().size == 8


@contextlib.contextmanager
def rail_down():
    state = Path("/sys/class/infiniband/rxe1/ports/1/state")
    subprocess.run(["ip", "link", "set", "rail1", "down"], check=True)
    try:
        eventually(lambda: "DOWN" in state.read_text())
        yield
    finally:
        subprocess.run(["ip", "link", "set", "rail1", "up"], check=True)
        eventually(lambda: "ACTIVE" in state.read_text())


def test_port_that_is_down_is_passed_over_and_reported(new_node):
    with rail_down():
        node = new_node(interfaces=BOTH)
        _, peer = connect(node, new_node(interfaces=BOTH))
        assert {device for _, device in peer.transports} == {"rxe0:1"}
        with pytest.raises(towline.Unsupported, match="rxe1:1 is DOWN"):
            connect(node, new_node(interfaces="rxe1"))
        with node.join("memory://", name="me") as directory:
            nics = directory.members()["me"].topology["nics"]
        command = [sys.executable, "-m", "towline", "doctor", "--json"]
        report = subprocess.check_output(command, env={**os.environ, "TOWLINE_INTERFACES": BOTH})
    states = {nic["name"]: nic["state"] for nic in nics if nic["kind"] == "roce"}
    assert states == {"rxe0:1": "up", "rxe1:1": "down"}
    texts = {finding["topic"]: finding["text"] for finding in json.loads(report)["findings"]}
    assert texts["rdma-ports"] == "rxe1:1 is DOWN, so RDMA has rxe0:1"
    assert "rc_verbs/rxe0:1" in texts["devices"] and "rdma" not in texts
