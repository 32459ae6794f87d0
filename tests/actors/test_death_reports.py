"""What a caller learns when the process that it called dies."""

import asyncio
import ctypes
import os
import pickle
import signal
import sys
import venv

import pytest
from cast import Puppet

import towline
from harness import descriptors, eventually, within
from harness.checks import short_timeout
from towline import actors
from towline.actors import _deaths, _output, _routes

ANSWER_SECONDS = _deaths._ANSWER_SECONDS


@pytest.fixture(autouse=True)
def _new_caller_node(link, monkeypatch):
    """A process keeps one calling node for each token, with the settings that it first had."""
    monkeypatch.setenv("TOWLINE_TOKEN", os.urandom(8).hex())


@pytest.fixture(autouse=True)
def _patient_reports(monkeypatch):
    """An error goes without its report if that is late, as it may be on a busy machine."""
    monkeypatch.setattr(_deaths, "_ANSWER_SECONDS", 60)
    monkeypatch.setattr(_deaths, "_EXIT_SECONDS", 60)
    monkeypatch.setattr(_output, "_DRAIN_SECONDS", 60)


async def loss(call):
    with pytest.raises(towline.PeerLost) as lost:
        await call
    return str(lost.value)


def say_and_exit(_, status):
    print(f"printed before {status}")
    os.write(2, f"written by C before {status} \xff\n".encode("latin-1"))
    os._exit(status)


async def test_error_names_the_signal_or_status_and_quotes_the_last_output(capfd):
    async with await actors.start_pool() as pool:
        ref = await pool.spawn(Puppet)
        pid = await ref.pid()
        text = await loss(ref.do(say_and_exit, 3))
        assert text.endswith(
            f"The process (pid {pid}) exited with status 3\n"
            "Its last lines on standard output:\n    printed before 3\n"
            "Its last lines on standard error:\n    written by C before 3 \ufffd"
        )
        text = await loss(ref.do(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
        assert "got signal 9 (SIGKILL" in text and "last lines" not in text
        text = await loss(ref.do(lambda _: sys.exit("no weights")))
        assert "exited with status 1" in text and "    no weights" in text
    out, err = capfd.readouterr()
    assert out == "printed before 3\n" and "written by C before 3" in err


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
async def test_what_c_code_has_printed_outlasts_an_exit(capfd, ending):
    def print_and_exit(_):
        ctypes.CDLL(None).puts(b"printed by C")
        raise ending

    async with await actors.start_pool(restart=False) as pool:
        await loss((await pool.spawn(Puppet)).do(print_and_exit))
    assert capfd.readouterr().out == "printed by C\n"


async def test_calls_to_a_process_that_stays_dead_also_say_why():
    def read_null(_):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    async with await actors.start_pool(restart=False) as pool:
        ref = await pool.spawn(Puppet)
        text = await loss(ref.do(read_null))
        assert "got signal 11 (SIGSEGV)" in text
        await pool.recovered()
        assert "SIGSEGV" in await loss(ref.add())


async def test_flood_of_output_is_passed_on_whole_and_quoted_briefly(capfd):
    def flood(_):
        for number in range(30_000):
            print(number, file=sys.stderr)
        os._exit(1)

    async with await actors.start_pool(restart=False) as pool:
        text = await loss((await pool.spawn(Puppet)).do(flood))
    assert text.partition("standard error:")[2].split() == [str(n) for n in range(29_990, 30_000)]
    assert "".join(f"{n}\n" for n in range(30_000)) in capfd.readouterr().err


@pytest.mark.alone  # The deaths are told apart by their times, which are a restart apart.
async def test_call_that_is_awaited_late_tells_of_the_death_that_ended_it():
    async with await actors.start_pool() as pool:
        ref, calls = await pool.spawn(Puppet), {}
        for status in 4, 5:
            pid = await ref.pid()
            calls[status] = ref.do(say_and_exit, status)
            eventually(calls[status].done)
            await pool.recovered(0)
            assert await ref.pid() != pid
        for status, call in calls.items():
            assert f"exited with status {status}" in await loss(call)


async def test_other_process_learns_why_while_the_owners_loop_is_blocked(spawn):
    def call(parent, address, name, token):
        async def main():
            ref = actors.ActorRef(address, name, token=token)
            await ref.add()
            assert token.encode() not in pickle.dumps(ref)
            assert "exited with status 7" in await loss(ref.do(lambda _: os._exit(7)))

        _deaths._ANSWER_SECONDS = 60
        asyncio.run(main())

    token = os.urandom(8).hex()
    async with await actors.start_pool(token=token) as pool:
        spawn(call, *actors.locate(await pool.spawn(Puppet)), token).join()


async def test_kill_and_a_stopped_process_are_told_apart_from_a_crash(monkeypatch):
    monkeypatch.setenv("TOWLINE_PEER_TIMEOUT", str(short_timeout()))
    async with await actors.start_pool() as pool:
        ref = await pool.spawn(Puppet)
        held = ref.hold()
        await ref.until("held")
        await actors.kill(ref)
        assert "killed on request" in await loss(held)
        pid = await ref.pid()
        assert "is stopped" in await loss(ref.do(lambda _: signal.raise_signal(signal.SIGSTOP)))
        os.kill(pid, signal.SIGCONT)


def test_frozen_owner_delays_the_error_only_once_and_briefly(spawn, monkeypatch):
    def own(parent):
        async def main():
            async with await actors.start_pool(processes=3, restart=False) as pool:
                parent.tell([await pool.spawn(Puppet) for _ in range(3)])
                await asyncio.to_thread(parent.hear)

        asyncio.run(main())

    async def main():
        refs = owner.hear()
        await asyncio.gather(*(ref.add() for ref in refs))
        owner.freeze()
        asked, find = [], _routes.find
        monkeypatch.setattr(_routes, "find", lambda *place: asked.append(place) or find(*place))
        try:
            with within(9):  # Less than peer_timeout.
                for ref in refs:
                    assert "The process" not in await loss(ref.do(lambda _: os._exit(1)))
        finally:
            owner.thaw()
        assert len(asked) == 1

    monkeypatch.setattr(_deaths, "_ANSWER_SECONDS", ANSWER_SECONDS)
    owner = spawn(own)
    asyncio.run(main())
    owner.tell("done")


async def test_process_runs_another_python_or_says_why_it_cannot(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    async with await actors.start_pool(processes=0) as pool:
        await pool.config()
        before = descriptors()
        assert "No such file" in await loss(pool.add_process(python=tmp_path / "none"))
        text = await loss(pool.add_process({"PYTHONPATH": ""}, python=python))
        assert "as it started" in text and "No module named 'towline'" in text
        eventually(lambda: descriptors() <= before)  # Earlier tests' nodes may be collected.

        [packages] = tmp_path.glob("env/lib/*/site-packages")
        (packages / "ours.pth").write_text("\n".join(sys.path))
        ref = await pool.spawn(Puppet, process=await pool.add_process(python=python))
        for _ in range(2):
            prefix, path = await ref.do(lambda _: (sys.prefix, sys.path))
            assert prefix == str(tmp_path / "env") and str(packages) in path
            await actors.kill(ref)
