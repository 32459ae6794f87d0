"""A tell runs, or standard error says that it did not. Each test is a program that ends."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
from cast import Puppet

from harness.system import reserved
from towline import actors

PRELUDE = """
import asyncio, os, sys, time
from towline import actors
from towline.compat import xoscar as xo

# On a busy machine, the usual limits would cut off tells that are about to finish.
actors._supervisor.GRACE_SECONDS = 60

class Methods:
    def be_patient(self):
        actors._host._DRAIN_SECONDS = 60

    async def write(self, text, ballast=b""):
        await asyncio.sleep(0.002)
        print(text, flush=True)

    async def hang(self):
        await asyncio.Event().wait()

    def block(self):
        time.sleep(600)

    async def crash(self):
        while not actors._slot.current.get().slot.queue:  # Until the next call has come.
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.1)
        os._exit(1)

    def fail(self):
        raise KeyError("the cause")

    def leave(self, other):
        for n in range(20):
            other.write.tell(n, bytes(n * 100_000))
        sys.exit(3)

class Scribe(Methods, actors.Actor):
    pass

class XoScribe(Methods, xo.Actor):
    pass

async def xoscar_scribe():
    from towline.compat.xoscar.backends.indigen import pool
    pool._EXIT_TIMEOUT = 60
    pool = await xo.create_actor_pool("127.0.0.1", n_process=1)
    there = xo.allocate_strategy.RandomSubPool()
    ref = await xo.create_actor(XoScribe, address=pool.external_address, allocate_strategy=there)
    return pool, ref

async def main():
"""

NUMBERS = [str(n) for n in range(20)]


def command(body):
    main = textwrap.indent(textwrap.dedent(body), "    ")
    return [sys.executable, "-c", f"{PRELUDE}{main}\nasyncio.run(main())"]


def run_program(body):
    done = subprocess.run(command(body), capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize(
    ("process", "end"),
    [
        (0, "await pool.close()"),
        ("owner", "await pool.close()"),
        (0, "await pool.remove_process(0)"),
        (0, "pass"),
    ],
)
def test_tells_finish_before_their_pool_ends(link, process, end):
    assert run_program(f"""
        pool = await actors.start_pool()
        ref = await pool.spawn(Scribe, process={process!r})
        await ref.be_patient()
        for n in range(20):
            ref.write.tell(n, bytes(n * 100_000))
        {end}
    """) == (NUMBERS, "")


@pytest.mark.parametrize(
    ("method", "end", "report"),
    [
        ("hang", "await pool.close()", "scribe.write() failed"),
        ("crash", "await pool.close()", "tells that it had not finished are lost"),
        ("hang", "pass", "tells that it had not finished are lost"),
        ("block", "await pool.close()", "had not ended 0.2 s after it was closed"),
    ],
)
def test_tells_that_a_pool_cuts_off_are_reported(method, end, report):
    lines, errors = run_program(f"""
        actors._supervisor.GRACE_SECONDS = {0.2 if method == "block" else 60}
        pool = await actors.start_pool()
        ref = await pool.spawn(Scribe, name="scribe")
        await ref.{method}.tell()
        await ref.write.tell("never")
        {end}
    """)
    assert not lines and report in errors


def test_a_death_just_before_the_pool_closes_is_reported():
    _, errors = run_program("""
        pool = await actors.start_pool()
        ref = await pool.spawn(Scribe)
        await ref.crash.tell()
        await ref.write.tell("never")
        while actors._ref.connection_of(ref).connected():
            time.sleep(0.001)  # The pool's loop has no turn in which to notice.
        await pool.close()
    """)
    assert errors.count("tells that it had not finished are lost") == 1


def test_the_tells_of_an_actor_that_exits_arrive_and_its_death_is_reported(link):
    lines, errors = run_program("""
        async with await actors.start_pool(processes=2, restart=False) as pool:
            leaver, scribe = await pool.spawn(Scribe), await pool.spawn(Scribe)
            await scribe.be_patient()
            await asyncio.gather(leaver.leave(scribe), return_exceptions=True)
            await pool.recovered()
    """)
    assert lines == NUMBERS and "process 0 of the pool exited with status 3" in errors


async def test_tells_that_nobody_awaits_leave_before_their_process_exits(link):
    async with await actors.start_pool(token=link) as pool:
        ref = await pool.spawn(Puppet)
        body = f"""
            os.environ["TOWLINE_TOKEN"] = {link!r}
            ref = actors.ActorRef(*{actors.locate(ref)})
            for n in range(20):
                ref.do.tell(lambda self, n, _: self.log.append(n), n, bytes(n * 100_000))
        """
        assert await asyncio.to_thread(run_program, body) == ([], "")
        assert await ref.until(19) == list(range(20))


@pytest.fixture
def address():
    with reserved() as address:
        yield address


def test_a_tell_that_cannot_leave_is_reported_at_exit(address):
    _, errors = run_program(f"actors.ActorRef({address!r}, 'nobody').write.tell(1)")
    assert "1 of this process's tells had not left" in errors or "nobody looked" in errors


def test_a_tell_that_fails_long_before_the_exit_is_reported(address):
    _, errors = run_program(f"""
        import gc, threading
        gc.disable()
        actors.ActorRef({address!r}, 'nobody').write.tell(1)
        for thread in threading.enumerate():
            if thread.name == "towline-connect":
                thread.join()
    """)
    assert "a call to an actor failed and nobody looked" in errors


@pytest.mark.parametrize("served", [False, True])
def test_a_node_that_drops_tells_says_so_once(pair, node, capfd, served):
    if served:
        node._start_serving("name", False)
    for _ in range(3):
        pair[1]._call_actor("name", 0, b"", True, None, 0).wait()
    pair[1].flush().wait()
    node.close().wait()
    assert capfd.readouterr().err.count("dropped one or more tells") == 1


@pytest.mark.parametrize("end", ["await pool.stop()", "pass"])
def test_xoscars_tells_finish_before_their_pool_ends(link, end):
    assert run_program(f"""
        pool, ref = await xoscar_scribe()
        await ref.be_patient()
        for n in range(20):
            await ref.write.tell(n)
        {end}
    """) == (NUMBERS, "")


def test_xoscars_tells_that_fail_or_are_cut_off_are_reported():
    lines, errors = run_program("""
        pool, ref = await xoscar_scribe()
        await xo.create_actor_ref(pool.external_address, "nobody").write.tell(1)
        await ref.fail.tell()
        await ref.hang.tell()
        await ref.write.tell("never")
        await pool.stop()
    """)
    assert not lines and "a tell was dropped" in errors and "KeyError: 'the cause'" in errors
    assert errors.count("was cancelled before its end") == 2
