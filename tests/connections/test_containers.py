"""Restrictions that containers and service managers impose. Messages take the next best path."""

import pytest

import towline
from harness import EAGER, TRANSPORTS, MiB, pattern, require, same
from harness.confinement import NOBODY, drop_root, forbid_cross_process_copies

SIZES = [8, EAGER + 1, 80 * MiB]

SMALL_SHM = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
CONTAINERS = {
    "pid namespace": ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"],
    "pid namespace with the host's proc": ["unshare", "--pid", "--fork", "--kill-child"],
    "ipc namespace": ["unshare", "--ipc"],
    "small shm": ["unshare", "--mount", "sh", "-c", SMALL_SHM, "sh"],
}


def echo(parent, target, before=None, after=None):
    if before:
        before()
    with towline.Node() as node:
        peer = node.connect(target).wait()
        if after:
            after()
        parent.tell()
        for _ in SIZES:
            peer.send(peer.recv().wait().data).wait()
        return peer.stats()["single_copy_bytes"]


def exchange(node, child, link):
    """Gives the bytes that the child copied across processes."""
    child.hear()
    peer = node.accept().wait()
    assert peer.transports == TRANSPORTS[link]
    for size in SIZES:
        data = pattern(size)
        peer.send(data).wait()
        assert same(peer.recv().wait().data, data)
    return child.join()


@pytest.mark.parametrize("container", CONTAINERS)
def test_peer_in_a_container(node, spawn, link, container):
    require(*CONTAINERS[container], "true")
    exchange(node, spawn(echo, node.listen().address, prefix=CONTAINERS[container]), link)


def test_peer_that_may_not_copy_across_processes(node, spawn, link):
    child = spawn(echo, node.listen().address, forbid_cross_process_copies)
    assert exchange(node, child, link) == 0


def test_both_sides_may_not_copy_across_processes(spawn, link):
    def serve(parent):
        forbid_cross_process_copies()
        with towline.Node() as node:
            parent.tell(node.listen().address)
            peer = node.accept().wait()
            for size in SIZES:
                peer.send(pattern(size)).wait()
                assert same(peer.recv().wait().data, pattern(size))
            return peer.transports

    server = spawn(serve)
    assert spawn(echo, server.hear(), forbid_cross_process_copies).join() == 0
    assert server.join() == TRANSPORTS[link]


@pytest.mark.parametrize("when", ["before connecting", "after connecting"])
@pytest.mark.parametrize("link", ["shm"], indirect=True)
def test_peer_that_becomes_another_user(node, spawn, link, when):
    require("setpriv", f"--reuid={NOBODY}", "true")
    steps = (drop_root, None) if when == "before connecting" else (None, drop_root)
    assert exchange(node, spawn(echo, node.address, *steps), link) == 0
