"""`towline run`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import eventually, within

RUN = [Path(sys.executable).with_name("towline"), "run"]
# The same command, but it gives ranks ten minutes to exit.
PATIENT = "import runpy, towline._launch.job as job; job.TO_EXIT = 600\n"
PATIENT_RUN = [
    sys.executable,
    "-c",
    f"{PATIENT}runpy.run_module('towline', None, '__main__')",
    "run",
]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# Says its id and those of two descendants, one of which has a process group of its own.
FAMILY = "set -m; sleep 50 & a=$!; set +m; sleep 50 & echo $$ $a $!; "


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where the launcher makes its directory, which no way of ending may leave behind."""
    scratch = tmp_path / "scratch 100%41"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    yield
    eventually(lambda: not any(scratch.iterdir()), 30)


def run(*arguments, **options):
    command = [*RUN, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=False, **{"text": True, **options})


@contextlib.contextmanager
def running(script, launcher=RUN):
    """Two ranks that are under way, and the ids that they have printed. None is left afterwards."""
    command = [*launcher, "-n2", "bash", "-c", script]
    with subprocess.Popen(command, text=True, **PIPES) as job:
        try:
            pids = [pid for _ in range(2) for pid in job.stdout.readline().split()[1:]]
            assert len(pids) >= 2
            yield job, pids
        finally:
            job.kill()
    eventually(lambda: all(state(pid) in "ZX" for pid in pids))


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def await_sleep(pids):
    """A shell that is still forking, or on its way into `wait`, may put off a trap."""
    eventually(lambda: {state(pid) for pid in pids} == {"S"})


def test_each_rank_gets_torchruns_variables_and_its_lines_a_prefix():
    script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR; printf oh >&2"
    done = run("-n", 3, "--", "sh", "-c", script)
    assert sorted(done.stdout.splitlines()) == [f"[{r}] {r} {r} 3 3 127.0.0.1" for r in range(3)]
    assert sorted(done.stderr.splitlines()) == ["[0] oh", "[1] oh", "[2] oh"]
    assert done.returncode == 0


def test_arguments_reach_the_program_as_typed():
    arguments = ["-n", "--", "two words", "", "--help", "$HOME"]
    done = run("-n1", "printf", r"%s\n", *arguments)
    assert (done.stdout.splitlines(), done.returncode) == ([f"[0] {a}" for a in arguments], 0)


def test_only_the_first_rank_gets_the_input_and_any_bytes_pass():
    done = run("-n2", "cat", input=b"\xff\0\r\n1%\r2%\n\n", text=False)
    assert (done.stdout, done.returncode) == (b"[0] \xff\0\r\n[0] 1%\r[0] 2%\n[0] \n", 0)


def test_lines_of_busy_ranks_stay_whole_and_in_order():
    done = run("-n3", "seq", 100_000)
    lines = done.stdout.splitlines()
    assert (len(lines), done.returncode) == (300_000, 0)
    for prefix in ("[0] ", "[1] ", "[2] "):
        own = [int(line[4:]) for line in lines if line.startswith(prefix)]
        assert own == list(range(1, 100_001))


def test_endless_line_is_broken_up_and_loses_nothing():
    done = run("-n1", "head", "-c", 5 << 20, "/dev/zero")
    assert (done.stdout.count("\0"), done.returncode) == (5 << 20, 0)
    assert max(map(len, done.stdout.splitlines())) < 2 << 20


@pytest.mark.parametrize(
    ("ending", "status", "how"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was ended by signal 9 (Killed)")],
)
def test_first_failure_stops_the_others_and_gives_the_status(ending, status, how):
    script = f"trap 'exit 3' TERM; {FAMILY} if [ $RANK = 0 ]; then read; {ending}; fi; wait"
    with running(script) as (job, _):
        assert job.communicate("\n")[1].endswith(f"towline: rank 0 {how}\n")
        assert job.returncode == status


def test_rank_that_fails_for_losing_another_is_not_the_first_failure():
    program = """if True:
        import os, select, sys, numpy, towline
        group, pids = towline.Group.from_env(), numpy.empty(2, int)
        group.allgather(numpy.array([os.getpid()]), pids).wait()
        other = towline._core._pidfd_open(pids[0])
        group.barrier().wait()
        if group.rank == 1:
            group.close().wait()
            select.select([other], [], [])
            sys.exit(7)
        group.barrier().wait()
    """
    done = run("-n2", sys.executable, "-c", program)
    assert done.stderr.endswith("towline: rank 1 exited with status 7\n")
    assert done.returncode == 7


def test_keep_going_lets_the_survivors_shrink():
    program = """if True:
        import os, towline
        group = towline.Group.from_env()
        if group.rank == 1:
            os._exit(7)
        try:
            group.barrier().wait()
        except towline.PeerLost:
            group = group.shrink().wait()
        if group.rank == 0:
            print(group.size, "are left")
            input()
        group.barrier().wait()
    """
    command = [*RUN, "-n3", "--keep-going", sys.executable, "-c", program]
    with subprocess.Popen(command, text=True, **PIPES) as job:
        assert job.stdout.readline() == "[0] 2 are left\n"
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(1.5)  # Longer than the others get without the option.
        assert job.communicate("\n")[1].endswith("towline: rank 1 exited with status 7\n")
    assert job.returncode == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_reaches_every_rank_and_gives_the_status(number):
    with running(f"trap 'echo bye; exit' {number}; {FAMILY} wait") as (job, pids):
        await_sleep(pids)
        job.send_signal(number)
        assert sorted(job.communicate()[0].splitlines()) == ["[0] bye", "[1] bye"]
        assert job.returncode == 128 + number


def test_second_ctrl_c_kills_ranks_that_go_on():
    with running(f"trap 'echo no' INT; {FAMILY} wait; wait", PATIENT_RUN) as (job, pids):
        await_sleep(pids)
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline().endswith("no\n")
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130


def test_ranks_that_ignore_a_signal_are_killed_after_five_seconds():
    with running(f"trap '' TERM; {FAMILY} wait") as (job, _), within(30, at_least=5):
        job.terminate()
        assert job.wait() == 143


def test_ctrl_z_stops_the_ranks_too():
    with running("echo $$; exec sleep 50") as (job, pids):
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: {state(pid) for pid in [job.pid, *pids]} == {"T"})
        job.send_signal(signal.SIGCONT)
        await_sleep(pids)


def test_killed_launcher_leaves_no_orphans():
    with running(f"trap '' TERM HUP; {FAMILY} wait") as (job, pids):
        assert len(pids) == 6
        job.kill()
        assert job.wait() == -signal.SIGKILL


def test_what_ranks_leave_running_neither_delays_nor_outlives_the_job():
    with running(FAMILY) as (job, _):
        assert job.wait(30) == 0


def test_job_ends_when_its_reader_does():
    with running("echo $$; [ $RANK = 0 ] && read && exec yes; sleep 50") as (job, _):
        job.stdout.close()
        os.write(job.stdin.fileno(), b"\n")
        assert (job.stderr.read(), job.wait()) == ("", 128 + signal.SIGPIPE)


def test_signal_ends_a_job_whose_reader_has_stalled():
    with running("echo $$; [ $RANK = 0 ] && read && exec yes; sleep 50") as (job, _):
        os.write(job.stdin.fileno(), b"\n")
        assert job.stdout.readline() == "[0] y\n"
        job.terminate()
        assert job.wait(30) == 143


def test_signal_ends_a_job_whose_reader_stalls_afterwards():
    # One write of a line that the pipe cannot hold.
    flood = "exec dd if=/dev/zero bs=2M count=1 status=none"
    with running(f"trap '{flood}' TERM; echo $$; while :; do sleep 0.1; done") as (job, _):
        job.terminate()
        assert job.wait(30) == 143


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["true"], 2, "required: -n"),
        (["-n", "0", "true"], 2, "give a number from 1 to 4096, not '0'"),
        (["-n", "2", "--"], 2, "name the program to run"),
        (["-n", "2", "no-such-program.py"], 127, "try `python no-such-program.py`"),
    ],
)
def test_wrong_command_gets_one_line_that_names_the_cure(arguments, status, said):
    done = run(*arguments)
    [line] = done.stderr.splitlines()
    assert said in line
    assert done.returncode == status


def test_ranks_start_on_a_python_without_pidfd_open_as_condas():
    code = "import os, runpy; vars(os).pop('pidfd_open', None)\n"
    code += "runpy.run_module('towline', run_name='__main__')"
    command = [sys.executable, "-c", code, "run", "-n2", "echo", "here"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("here")) == (0, 2), result.stderr
