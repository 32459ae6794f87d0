"""Pools: their processes, restarts, owners, tokens and hosts."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cast import Puppet, hog, is_running, is_stopped, start_helper

import towline
from harness import LARGE, descriptors, eventually, outcome, pattern, same, within
from harness.checks import short_timeout
from towline import _objects, actors
from towline.actors import _wire


async def pids(pool):
    return [process["pid"] for process in (await pool.config())["processes"]]


@pytest.mark.tls
async def test_a_dead_process_fails_its_calls_once_and_comes_back_with_its_actors(tmp_path):
    """A2."""
    events = []

    async def on_recovered(index):
        await asyncio.sleep(0.01)
        events.append(("recovered", index))

    async def run_once(self):
        with (tmp_path / "runs").open("a") as runs:
            runs.write("ran\n")
        await self.hold()

    options = {"on_lost": lambda i: events.append(("lost", i)), "on_recovered": on_recovered}
    async with await actors.start_pool(**options) as pool:
        ref, other, stopped = [await pool.spawn(Puppet, [start]) for start in (10, 20, 30)]
        await actors.stop(stopped)
        assert await ref.add() == 11
        pid = await ref.pid()
        calls = [ref.do(run_once), ref.do(run_once)]
        await ref.until("held")
        os.kill(pid, signal.SIGKILL)
        for call in calls:
            with pytest.raises(towline.PeerLost):
                await call
        assert await asyncio.gather(ref.add(), ref.add(), other.add()) == [11, 12, 21]
        await pool.recovered()
        assert events == [("lost", 0), ("recovered", 0)]
        assert (tmp_path / "runs").read_text() == "ran\n"
        assert not await actors.exists(stopped)

        await actors.kill(ref)
        assert await ref.add() == 11
        with pytest.raises(towline.PeerLost):
            await ref.do(lambda _: sys.exit(3))
        await pool.recovered()
        [process] = (await pool.config())["processes"]
        assert (process["state"], process["restarts"], process["status"]) == ("running", 3, 3)
        assert (process["address"], process["pid"]) == (actors.locate(ref)[0], await ref.pid())
    assert not is_running(process["pid"])
    with pytest.raises(ConnectionError):
        await ref.add()
    with pytest.raises(towline.Closed):
        await pool.spawn(Puppet)


async def test_kill_ends_what_the_process_started_and_is_never_a_failed_start():
    async with await actors.start_pool() as pool:
        ref, stopped = await pool.spawn(Puppet), await pool.spawn(Puppet)
        helper = await ref.do(start_helper)
        await actors.stop(stopped)
        with pytest.raises(towline.NotFound):
            await actors.kill(stopped)
        held = ref.hold()
        await ref.until("held")
        for _ in range(5):
            await actors.kill(ref)
        with pytest.raises(towline.PeerLost):
            await held
        eventually(lambda: not is_running(helper))
        assert await ref.add() == 1


async def test_without_restart_a_process_stays_dead():
    async with await actors.start_pool(restart=False) as pool:
        ref = await pool.spawn(Puppet, name="once")
        await actors.kill(ref)
        await pool.recovered()
        assert not await actors.exists(ref)
        for attempt in ref.add(), pool.spawn(Puppet, process=0), pool.spawn(Puppet):
            with pytest.raises(towline.PeerLost, match="dead"):
                await attempt
        with pytest.raises(towline.NotFound):
            await pool.get("once")


async def test_a_process_can_come_back_empty():
    async with await actors.start_pool(restart="empty") as pool:
        ref = await pool.spawn(Puppet, name="once")
        await actors.kill(ref)
        assert not await actors.exists(ref)
        assert await pool.spawn(Puppet, name="once") == ref


async def test_actors_that_cannot_be_made_anew_do_not_keep_the_pool_busy(tmp_path):
    class Fragile(Puppet):
        def __init__(self, mark, fail):
            if mark.exists():
                fail()
            mark.touch()

    async with await actors.start_pool() as pool:
        raising = await pool.spawn(Fragile, [tmp_path / "a", lambda: 1 / 0])
        sound = await pool.spawn(Puppet)
        await actors.kill(sound)
        with pytest.raises(towline.NotFound):
            await raising.pid()
        assert await sound.add() == 1

        await pool.spawn(Fragile, [tmp_path / "b", lambda: os._exit(7)])
        await actors.kill(sound)
        await pool.recovered()
        with pytest.raises(towline.PeerLost, match="status 7"):
            await sound.add()


async def test_an_actor_that_spawns_as_it_starts_comes_back_and_its_stream_does_not():
    class Parent(Puppet):
        async def on_start(self):
            pool = await actors.connect(actors.locate(self.ref)[0])
            self.child = await pool.spawn(Puppet, [5], process=0)

    async with await actors.start_pool() as pool:
        ref = await pool.spawn(Parent)
        items = ref.do.stream(lambda _: range(9))
        assert await anext(items) == 0
        await actors.kill(ref)
        await pool.recovered()
        assert await ref.do(lambda self: self.child.add()) == 6
        with pytest.raises(towline.PeerLost, match="stream"):
            await anext(items)


async def test_the_owner_reaches_a_pool_that_one_of_its_actors_has_started():
    async def start_another(self):
        self.pool = await actors.start_pool(processes=0)
        return await self.pool.spawn(Puppet, [5])

    async with await actors.start_pool(token="not the default") as pool:
        inner = await (await pool.spawn(Puppet)).do(start_another)
        assert await inner.add() == 6


async def test_each_call_to_a_frozen_process_is_lost_after_peer_timeout(monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(short_timeout()))
    async with await actors.start_pool(token="of a node with that timeout") as pool:
        ref = await pool.spawn(Puppet)
        os.kill(pid := await ref.pid(), signal.SIGSTOP)
        eventually(lambda: is_stopped(pid))
        for _ in range(2):  # The second has to connect anew.
            with within(4 * short_timeout()), pytest.raises(towline.PeerLost):
                await ref.add()
        os.kill(pid, signal.SIGCONT)


async def test_a_pool_leaves_nothing_behind_when_it_closes_or_its_loop_ends():
    async def use(close):
        pool = await actors.start_pool(token=f"token {close}")
        ref = await pool.spawn(Puppet)
        pid = await ref.pid()
        if close:
            await pool.close()
        return pid, pool.address

    def usage():
        gc.collect()
        return descriptors(), len(os.listdir("/proc/self/task"))

    with ThreadPoolExecutor(1) as thread:  # The loop's own executor may add a second.
        thread.submit(asyncio.run, use(True)).result()  # This starts the callback thread.
        before = usage()
        pid, address = thread.submit(asyncio.run, use(False)).result()
        assert not is_running(pid)
        thread.submit(asyncio.run, use(True)).result()
        eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    with pytest.raises(towline.ConnectError):
        await actors.connect(address)


async def test_processes_come_and_go_and_actors_are_spread_over_them(tmp_path):
    class Tidy(Puppet):
        def on_stop(self):
            (tmp_path / actors.locate(self.ref)[1]).write_text(" ".join(self.log))

    async with await actors.start_pool(processes=0) as pool:
        here = await pool.spawn(Tidy, name="here")
        assert await here.pid() == os.getpid()
        with pytest.raises(ValueError, match="owner"):
            await actors.kill(here)
        assert await asyncio.gather(pool.add_process(), pool.add_process({"ROLE": "a b"})) == [0, 1]
        refs = [await pool.spawn(Tidy, name=name) for name in "wxyz"]
        assert [await ref.pid() for ref in refs] == 2 * (first := await pids(pool))
        assert await refs[1].do(lambda _: os.environ["ROLE"]) == "a b"
        assert await refs[1].do(lambda _: here.add()) == 1

        guest = await actors.connect(actors.locate(refs[1])[0])
        assert guest.address == pool.address
        calls = [refs[0].hold(), refs[0].add()]
        await refs[0].until("held")
        assert await guest.remove_process(0) == 0
        await guest.close()
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [towline.Cancelled, towline.NotFound]
        assert (tmp_path / "w").read_text() == "held cancelled"
        assert await pids(pool) == first[1:]
        assert not is_running(first[0])
        assert not await actors.exists(refs[2])
        with pytest.raises(towline.NotFound, match="no process 0"):
            await pool.spawn(Puppet, process=0)
        with pytest.raises(towline.PeerLost, match="as it started"):
            await pool.add_process({"PYTHONHOME": str(tmp_path)})
    assert {path.name for path in tmp_path.iterdir()} == {"here", *"wxyz"}


async def test_wrong_arguments_name_their_cure():
    for options in {"processes": -1}, {"restart": "yes"}, {"address": "http://x"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            await actors.start_pool(**options)
    async with await actors.start_pool("localhost", processes=0) as pool:
        with pytest.raises(TypeError, match="subclass"):
            await pool.spawn(dict)
        with pytest.raises(TypeError, match="tuple"):
            await pool.spawn(Puppet, "text")
        with pytest.raises(ValueError, match="name"):
            await pool.spawn(Puppet, name="\0keeper")
        with pytest.raises(ValueError, match="65535"):
            await pool.add_process(port=99999)
        with pytest.raises(towline.ConnectError, match="port"):
            await pool.add_process(port=int(pool.address.rpartition(":")[2]))


def own_a_pool(parent, mark):
    async def main():
        pool = await actors.start_pool(processes=2)
        ref = await pool.spawn(Puppet)
        helper = await ref.do(start_helper)
        await ref.do.tell(hog, mark)
        if (fork := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        parent.tell((fork, [*await pids(pool), helper]))
        await asyncio.Future()

    asyncio.run(main())


@pytest.mark.tls
def test_processes_end_with_their_owner_even_if_busy_or_frozen(spawn, tmp_path):
    """A3."""
    owner = spawn(own_a_pool, tmp_path / "busy")
    fork, processes = owner.hear()
    try:
        eventually((tmp_path / "busy").exists)
        os.kill(processes[1], signal.SIGSTOP)
        with within(20):
            owner.signal(signal.SIGKILL)
            eventually(lambda: not any(map(is_running, processes)))
    finally:
        os.kill(fork, signal.SIGKILL)
    owner.kill()


PROGRAM = """
import asyncio, os, sys
from towline import actors

class Point:
    pass

class Shop(actors.Actor):
    def make(self):
        print("made")
        return Point(), os.getpid()

async def main():
    pool = await actors.start_pool()
    point, pid = await (await pool.spawn(Shop)).make()
    print(isinstance(point, Point), pid)

asyncio.run(main())
"""


def test_a_program_needs_no_guard_no_token_and_no_close(tmp_path):
    env = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    made, same_class, pid = done.stdout.split()
    assert (made, same_class) == ("made", "True")
    assert not is_running(pid)
    [token] = (tmp_path / "towline").iterdir()
    assert token.stat().st_mode & 0o777 == 0o600
    assert len(token.read_text()) > 64


SPAWNING = """
import asyncio, multiprocessing, threading, towline
from towline import actors

LOCK = threading.Lock()

class Point:
    pass

class Bound:
    def hold(self):
        return LOCK

class Shop(actors.Actor):
    def swap(self, given):
        return type(given) is Point, Point()

async def main(address):
    async with await actors.start_pool() as pool:
        shop = await pool.spawn(Shop)
        same_there, point = await shop.swap(Point())
        print(same_there, type(point) is Point)
        print(*await asyncio.gather(shop.swap(Bound()), return_exceptions=True), flush=True)
    async with towline.Node(token="same script") as node:
        await (await node.connect(address)).send_object([Point(), Bound()])

def child(address):
    asyncio.run(main(address))

if __name__ == "__main__":
    with towline.Node(token="same script") as node:
        context = multiprocessing.get_context("spawn")
        context.Process(target=child, args=[node.listen().address]).start()
        objects = node.accept(timeout=60).wait().recv_object().wait()
        print(list(map(type, objects)) == [Point, Bound])
"""


def test_classes_of_a_script_travel_from_a_process_that_multiprocessing_spawned(tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNING)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    in_the_pool, refusal, in_the_parent = done.stdout.splitlines()
    assert (in_the_pool, in_the_parent) == ("True True", "True")
    assert refusal.startswith("Bound cannot travel (cannot pickle")


@pytest.mark.tls
async def test_a_stranger_without_the_token_is_refused(link, new_node):
    """A6."""
    async with await actors.start_pool(processes=0, token=f"secret {link}") as pool:
        for token in None, "a guess":
            with pytest.raises(towline.AuthError):
                await actors.connect(pool.address, token=token)
            assert outcome(new_node(token=token).connect(pool.address)) is towline.AuthError
        await actors.connect(pool.address, token=f" secret {link}\n")


async def test_a_reply_is_not_unpickled_from_a_node_that_has_proved_nothing(new_node, tmp_path):
    """A6."""

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    impostor = new_node(transports="tcp", allow_anyone=True)
    impostor.serve(_wire.SERVICE, lambda _: _objects.pickled((True, Trap())))
    with pytest.raises(towline.AuthError, match="the other was not"):
        await actors.connect(impostor.listen().address, token="a secret")
    assert not (tmp_path / "sprung").exists()


async def test_the_token_comes_from_the_environment_or_a_private_file(
    spawn, monkeypatch, token_folder
):
    def reach(_, address):
        try:
            return asyncio.run(actors.connect(address)).address
        except towline.AuthError as error:
            return str(error)

    def from_elsewhere(pool, **env):
        return asyncio.to_thread(spawn(reach, pool.address, env=env).join)

    async with await actors.start_pool(processes=0) as pool:
        assert await from_elsewhere(pool) == pool.address
        assert "tokens differ" in await from_elsewhere(pool, TOWLINE_TOKEN="other")
        assert "set TOWLINE_TOKEN" in await from_elsewhere(pool, XDG_CONFIG_HOME="/dev/null")
        file = Path(token_folder, "towline/token")
        file.chmod(0o644)
        assert "open to other users" in await from_elsewhere(pool)
        file.unlink()
    monkeypatch.setenv("TOWLINE_TOKEN", "from the environment")
    async with await actors.start_pool(processes=0) as pool:
        assert await from_elsewhere(pool) == pool.address
        assert not file.exists()


def keep_a_pool(parent, address):
    async def main():
        async with await actors.start_pool(address, token="between hosts") as pool:
            ref = await pool.spawn(Puppet, name="puppet")
            parent.tell(pool.address)
            if other := await asyncio.to_thread(parent.hear):
                far = await (await actors.connect(other, token="between hosts")).get("puppet")
                echoed = await ref.do(lambda _, data: far.do(lambda _, x: x, data), pattern(LARGE))
                assert same(echoed, pattern(LARGE))
                assert await far.do(lambda _: ref.add()) == 1
                await far.add()
                await actors.kill(far)
                parent.tell((actors.locate(far)[0], await far.add()))

    asyncio.run(main())


def test_pools_in_different_network_namespaces_call_each_other(network, spawn):
    a, b = network.two_hosts()
    near, far = spawn(keep_a_pool, "10.7.0.1:0", host=a), spawn(keep_a_pool, "0.0.0.0:0", host=b)
    near.hear()
    near.tell(far.hear())
    address, count = near.hear()
    assert (address.partition(":")[0], count) == ("10.7.0.2", 1)
    far.tell(None)
    near.join()
    far.join()


async def test_with_manual_restart_a_process_is_dead_until_the_program_restarts_it():
    lost = asyncio.Queue()
    async with await actors.start_pool(manual_restart=True, on_lost=lost.put_nowait) as pool:
        ref = await pool.spawn(Puppet, [10])
        for _ in range(2):
            assert await ref.add() == 11
            await actors.kill(ref)
            assert await lost.get() == 0
            with pytest.raises(towline.PeerLost, match="is dead"):
                await ref.add()
            await pool.restart_process(0)
        await actors.kill(ref)
        await lost.get()
        assert await pool.remove_process(0) == -signal.SIGKILL
        with pytest.raises(towline.NotFound):
            await pool.restart_process(0)


def test_pool_starts_on_a_python_without_memfd_create_as_condas(monkeypatch):
    async def main():
        async with await actors.start_pool(processes=1) as pool:
            return await pids(pool)

    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert len(asyncio.run(main())) == 1


def test_any_failure_to_start_a_process_is_named(monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("no processes today")

    monkeypatch.setattr(subprocess, "Popen", refuse)
    with pytest.raises(towline.PeerLost, match=r"could not be started \(no processes today\)"):
        asyncio.run(actors.start_pool(processes=1))
