"""Living in someone else's process: exit, Ctrl-C, fork, subprocesses and signal handlers."""

import asyncio
import atexit
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import towline
from harness import LARGE, eventually, outcome, within
from harness.checks import wait_and_announce

pytestmark = pytest.mark.usefixtures("patient")


def keep(*things):
    """Holds them until the interpreter is torn down."""
    sys.kept = [*getattr(sys, "kept", ()), *things]


def pending_ops(node, peer):
    ops = [peer.recv(), peer.recv(bytearray(8)), peer.send(bytes(LARGE)), node.accept()]
    ops.append(towline.gather([peer.closed(), node.recv()]))
    ops[0].on_done(print)
    peer.recv(bytearray(8))
    keep(ops)


def closed_loop(node, peer):
    loop, op = asyncio.new_event_loop(), peer.recv()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(asyncio.wait([op], timeout=0.001))
    op.add_done_callback(print)
    loop.close()
    keep(loop, op)


def waiting_threads(node, peer):
    async def receive():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.wait_for(peer.recv(), None))
            await peer.recv()

    for target in (lambda: peer.recv().wait(), lambda: asyncio.run(receive())):
        threading.Thread(target=target, daemon=True).start()
    eventually(lambda: peer.stats()["posted_receives"] == 3)

    # A later exit handler gives the threads time to have their say.
    atexit.unregister(towline._shut_down)
    atexit.register(eventually, lambda: threading.active_count() == 1)
    atexit.register(towline._shut_down)


def blocked_callback(node, peer):
    entered = threading.Event()
    peer.flush().on_done(lambda op: entered.set() or peer.recv().wait())
    entered.wait()


def leave(parent, address, prepare):
    node = towline.Node()
    peer = node.connect(address).wait()
    keep(node)
    prepare(node, peer)
    parent.hear()
    peer.send(b"last", tag=1).wait()
    parent.tell()


@pytest.mark.parametrize("prepare", [pending_ops, closed_loop, waiting_threads, blocked_callback])
@pytest.mark.alone
@pytest.mark.tls
def test_exit_without_closing_is_quick_silent_and_orderly(node, spawn, capfd, prepare):
    child = spawn(leave, node.listen().address, prepare, fresh=True)
    peer = node.accept().wait()
    child.tell()
    child.hear()
    with within(3):
        child.join()
    assert capfd.readouterr() == ("", "")
    assert bytes(peer.recv(tag=1).wait().data) == b"last"
    assert outcome(peer.recv()) is towline.PeerClosed


@pytest.mark.alone
def test_exit_waits_a_second_in_all_for_frozen_peers_that_lack_nothing(link, remote, spawn, capfd):
    def leave(parent, address):
        peers = [towline.Node().connect(address).wait() for _ in range(10)]
        for peer in peers:
            peer.send(b"small")
            peer.flush().wait()
        keep(peers)
        parent.tell()
        parent.hear()

    other = remote()
    child = spawn(leave, other.run(lambda side: side.node.listen().address), fresh=True)
    child.hear()
    other.freeze()
    with within(5):  # One after the other, they would take 8 s.
        child.tell()
        child.join()
    assert capfd.readouterr() == ("", "")


def test_killed_process_leaves_nothing_in_shared_memory(connected):
    peer, other = connected()
    peer.send(bytes(LARGE))
    other.run(lambda side: side.peer.recv().wait().size)
    other.freeze()
    process = Path("/proc", str(other.pid))
    files = [line.split(maxsplit=5)[-1] for line in (process / "maps").read_text().splitlines()]
    files += [os.readlink(path) for path in (process / "fd").iterdir()]
    other.kill()
    assert len(files) > 10
    assert [name for name in files if name.startswith(("/dev/shm/", "/SYSV"))] == []


@pytest.mark.parametrize("how", ["wait", "await"])
@pytest.mark.alone
def test_ctrl_c_interrupts_at_once_and_loses_nothing(connected, how):
    def interrupted(side):
        async def receive():
            asyncio.get_running_loop().call_later(0.05, side.parent.tell)
            await op

        def tell_once_asleep():
            time.sleep(0.05)
            side.parent.tell()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        op = side.peer.recv(bytearray(8))
        try:
            wait_and_announce(op, tell_once_asleep) if how == "wait" else asyncio.run(receive())
        except KeyboardInterrupt:
            return isinstance(op.exception(), towline.Cancelled)

    peer, other = connected()
    other.start(interrupted)
    other.hear()
    with within(2):
        other.signal(signal.SIGINT)
        assert other.hear() is True
    peer.send(b"next")
    assert other.run(lambda side: bytes(side.peer.recv().wait().data)) == b"next"


def test_signal_handler_that_returns_does_not_disturb_a_wait(connected):
    def wait_through_signals(side):
        ticks = itertools.count(1)
        signal.signal(signal.SIGALRM, lambda *_: next(ticks) != 5 or side.parent.tell())
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        message = side.peer.recv().wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return bytes(message.data)

    peer, other = connected()
    other.start(wait_through_signals)
    other.hear()
    peer.send(b"x")
    assert other.hear() == b"x"


def handlers():
    """The address of each signal's handler, whoever installed it."""
    libc, action, found = ctypes.CDLL(None), (ctypes.c_void_p * 32)(), {}
    for number in signal.valid_signals():
        assert libc.sigaction(number, None, action) == 0
        found[number] = action[0]
    return found


@pytest.mark.parametrize("own_handlers", [False, True])
def test_signal_handlers_stay_the_programs(node, spawn, own_handlers):
    def program(parent, address):
        caught, numbers = [], [signal.SIGHUP, signal.SIGSEGV] if own_handlers else []
        for number in numbers:
            signal.signal(number, lambda number, frame: caught.append(number))
        before = handlers(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
        with towline.Node() as node:
            node.connect(address).wait().flush().wait()
            assert (handlers(), signal.pthread_sigmask(signal.SIG_BLOCK, [])) == before
            for number in numbers:
                signal.raise_signal(number)
        assert handlers() == before[0]
        assert caught == numbers

    spawn(program, node.listen().address).join()


def test_signal_that_the_program_blocks_goes_to_no_thread_of_towline(node, spawn):
    def program(parent, address):
        def blocks_it(task):
            mask = (task / "status").read_text().partition("SigBlk:")[2].split()[0]
            return int(mask, 16) >> (signal.SIGUSR1 - 1) & 1

        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        peer, called = towline.Node().connect(address).wait(), threading.Event()
        peer.flush().on_done(lambda op: called.set())
        called.wait()
        eventually(lambda: all(map(blocks_it, Path("/proc/self/task").iterdir())))
        os.kill(os.getpid(), signal.SIGUSR1)
        peer.flush().wait()
        assert signal.sigtimedwait([signal.SIGUSR1], 0)

    spawn(program, node.listen().address).join()


def in_fork(function):
    """Runs it in a child, which leaves as a program does. Gives the exit status."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    function()
    atexit._run_exitfuncs()
    os._exit(0)


@pytest.mark.tls
def test_forked_child_is_refused_what_it_inherited_and_the_parent_goes_on(connected):
    def fork(side):
        node, peer, listener = side.node, side.peer, side.node.listen()
        pending, called = peer.recv(), threading.Event()
        pending.on_done(lambda op: called.set())

        def child():
            for use in (
                pending.wait,
                lambda: pending.on_done(print),
                lambda: peer.send(b"from the child"),
                lambda: towline.gather([pending]).wait(),
                lambda: node.connect(listener.address),
                lambda: node.address,
                lambda: node.peers,
                *(getattr(peer, name) for name in ("recv", "probe", "flush", "closed", "stats")),
                *(getattr(node, name) for name in ("recv", "probe", "listen", "accept", "stats")),
                *(thing.close for thing in (peer, listener, node)),
            ):
                with pytest.raises(towline.Closed, match="fork"):
                    use()
            assert not peer.alive
            with pytest.raises(SystemExit), node, peer, listener:
                sys.exit()

        assert in_fork(child) == 0
        peer.send(b"from the parent")
        called.wait()
        return bytes(pending.result().data)

    peer, other = connected()
    other.start(fork)
    assert bytes(peer.recv().wait().data) == b"from the parent"
    peer.send(b"reply")
    assert other.hear() == b"reply"


def test_forked_child_makes_its_own_node_even_from_a_running_loop(node, connected, new_node):
    def fork(side, address):
        async def talk():
            async with towline.Node(transports="shm") as node:
                peer, called = await node.connect(address), threading.Event()
                peer.send(b"from the child").on_done(lambda op: called.set())
                called.wait()

        async def main():
            with pytest.raises(towline.Timeout):
                await side.peer.recv(timeout=0.005)
            side.peer.flush().on_done(lambda op: None)
            await side.peer.flush()
            return in_fork(lambda: asyncio.run(talk()))

        return asyncio.run(main())

    neighbour = new_node(transports="shm")
    assert connected()[1].run(fork, neighbour.listen().address) == 0
    assert bytes(neighbour.recv().wait().data) == b"from the child"


@pytest.mark.parametrize("link", ["tcp", "tls"], indirect=True)
@pytest.mark.tls
def test_forked_child_reaches_other_hosts_with_a_node_of_its_own(node, connected):
    def fork(side, address):
        return in_fork(lambda: towline.Node().connect(address).wait().send(b"forked").wait())

    assert connected()[1].run(fork, node.listen().address) == 0
    assert bytes(node.recv().wait().data) == b"forked"


def test_death_is_noticed_although_a_forked_child_lives_on(connected):
    def fork(side):
        if os.fork() == 0:
            side.parent.hear()
            os._exit(0)

    peer, other = connected()
    other.run(fork)
    other.signal(signal.SIGKILL)
    with within(10):
        assert outcome(peer.recv()) is towline.PeerLost
    other.tell()
    other.kill()


def test_subprocess_inherits_no_blocked_signal_and_disturbs_nothing(pair):
    def blocked():
        return subprocess.run(["grep", "SigBlk", "/proc/self/status"], capture_output=True).stdout

    op, seen = pair[0].recv(), []
    op.on_done(lambda op: seen.append(blocked()))
    assert int(blocked().split()[1], 16) == 0
    pair[1].send(b"x")
    assert eventually(lambda: seen) == [blocked()]
    assert bytes(op.result().data) == b"x"
