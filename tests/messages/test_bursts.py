"""Small messages that are sent in a burst over TCP leave together, and none stays behind."""

import pytest

import towline
from harness import only, require

COUNT = 2000
NO_HEARTBEATS = {"peer_timeout": 3600}  # One would take the last messages along.


def send_bursts(parent, address):
    with towline.Node(**NO_HEARTBEATS) as node:
        peer = node.connect(address).wait()
        while count := parent.hear():
            for _ in range(count):
                peer.send(b"12345678")


def receive(peer, count):
    for _ in range(count):
        assert peer.recv(timeout=30).wait().size == 8


@only("tcp")
@pytest.mark.usefixtures("link")
def test_end_of_a_burst_leaves_though_the_program_makes_no_further_call(new_node, spawn):
    node = new_node(**NO_HEARTBEATS)
    sender = spawn(send_bursts, node.listen().address)
    peer = node.accept().wait()
    for count in [1, 2, 3, 4, 5, 6, 50, COUNT] * 5:
        sender.tell(count)
        receive(peer, count)
    sender.tell(0)
    sender.join()


@only("tcp")
@pytest.mark.usefixtures("link")
def test_burst_leaves_in_few_system_calls(new_node, spawn, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=sendto,sendmsg", "-o", str(trace)]
    require(*strace, "true")
    node = new_node(**NO_HEARTBEATS)
    sender = spawn(send_bursts, node.listen().address, prefix=strace)
    peer = node.accept().wait()
    sender.tell(COUNT)
    receive(peer, COUNT)
    sender.tell(0)
    sender.join()
    assert 0 < trace.read_text().count("MSG_NOSIGNAL") < COUNT / 5
