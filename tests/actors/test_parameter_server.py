"""The parameter server runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.timeout(360)
def test_a_killed_replica_of_the_parameter_server_catches_up():
    pytest.importorskip("torch")
    before, after = output_of(ROOT / "examples/parameter_server/main.py").split("was killed")
    pattern = r"replica 1 has version (\d), and gets (\d+)%"
    assert [version for version, _ in re.findall(pattern, before)] == ["1", "2"]
    versions, scores = zip(*re.findall(pattern, after), strict=True)
    assert versions == ("2", "3", "4")
    assert int(scores[-1]) > 90
