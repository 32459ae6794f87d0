"""`towline compat`."""

import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMPAT = [Path(sys.executable).with_name("towline"), "compat"]
WHICH = "import starway; print(starway.__name__)"


@pytest.fixture(autouse=True)
def _bare_path(_environment, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")


@pytest.fixture
def installed_starway(tmp_path, monkeypatch):
    (tmp_path / "starway.py").touch()
    (tmp_path / "neighbour.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_reach_the_program_as_typed(separator):
    arguments = ["--help", "--", "two words", "", "-x", "$HOME", "--"]
    result = run(*COMPAT, *separator, "printf", r"%s\n", *arguments)
    assert result.stdout.splitlines() == arguments


def test_streams_and_exit_status_are_the_programs():
    result = run(*COMPAT, "--", "sh", "-c", "cat; echo complaint >&2; exit 42", input="words")
    assert (result.stdout, result.stderr, result.returncode) == ("words", "complaint\n", 42)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_signal_ends_the_program(number):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [*COMPAT, "--", "sh", "-c", "echo $$; read line"]
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        os.kill(process.pid, number)
        assert process.wait(10) == -number


def test_layer_comes_first_in_child_processes_and_the_path_is_kept(installed_starway):
    code = f"import neighbour; {WHICH}"
    start_child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    result = run(*COMPAT, "--", sys.executable, "-c", start_child)
    assert result.stdout == "towline.compat.starway\n", result.stderr


def test_layer_comes_first_in_a_child_with_the_real_library_ahead_on_its_path(tmp_path):
    (tmp_path / "starway.py").touch()
    script = 'PYTHONPATH="$1:$PYTHONPATH" exec "$2" -c "$3"'
    result = run(*COMPAT, "--", "sh", "-c", script, "sh", tmp_path, sys.executable, WHICH)
    assert result.stdout == "towline.compat.starway\n", result.stderr
    assert "sitecustomize" not in result.stderr


def test_programs_own_sitecustomize_runs_once(installed_starway, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    code = f"import sys; print(sys.runs); import sitecustomize; print(sys.runs); {WHICH}"
    result = run(*COMPAT, "--", sys.executable, "-c", code)
    assert result.stdout == "1\n1\ntowline.compat.starway\n", result.stderr
    assert "sitecustomize" not in result.stderr


def test_real_library_is_not_shadowed_outside_the_command(installed_starway):
    result = run(sys.executable, "-c", f"import towline.compat.starway; {WHICH}")
    assert result.stdout == "starway\n", result.stderr


def test_installing_towline_adds_no_other_top_level_name():
    files = importlib.metadata.files("towline")
    assert {file.parts[0].partition("-")[0] for file in files} <= {"towline", ".."}


@pytest.mark.parametrize(
    ("command", "status", "advice"),
    [
        ([], 2, "name the program"),
        (["--"], 2, "name the program"),
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--", "./script.py"], 126, "try `python ./script.py`"),
    ],
)
def test_program_that_cannot_start_gives_one_line(tmp_path, command, status, advice):
    (tmp_path / "script.py").touch()
    result = run(*COMPAT, *command, cwd=tmp_path)
    assert result.returncode == status
    assert advice in result.stderr
    assert len(result.stderr.splitlines()) == 1
