"""How a large transfer over TCP is cut into writes, which depends on the congestion control."""

import re

import pytest

import towline
from harness import pattern, require, same

SIZE = (16 << 20) + 1
ONE_PACKET = (60 << 10) + 128  # With a chunk's header.


def send(parent, address):
    with towline.Node() as node:
        peer = node.connect(address).wait()
        peer.send(pattern(SIZE)).wait()
        parent.hear()


@pytest.mark.parametrize("control", ["bbr", "reno"])
def test_writes_are_of_one_packet_only_under_bbr(network, remote, spawn, tmp_path, control):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=sendmsg", "-o", str(trace)]
    require(*strace, "true")
    a, b = network.two_hosts()
    require(*b.prefix, *f"ip route replace 10.7.0.0/24 dev eth0 congctl lock {control}".split())
    receiver = remote(host=a)
    address = receiver.run(lambda side: side.node.listen("10.7.0.1:0").address)
    sender = spawn(send, address, prefix=[*b.prefix, *strace], env=b.env)
    assert receiver.run(
        lambda side: same(side.node.accept().wait().recv().wait().data, pattern(SIZE))
    )
    sender.tell(None)
    sender.join()
    longest = max(map(int, re.findall(r"= (\d+)$", trace.read_text(), re.MULTILINE)))
    assert (longest <= ONE_PACKET) == (control == "bbr")
