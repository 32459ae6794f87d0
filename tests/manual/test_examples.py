"""The examples run, over both links."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TOWLINE_BUILD_DIR", "build/c")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_c_example_gets_its_sums_from_another_process(link):
    program = BUILD / "examples/messaging"
    assert program.exists(), "build the C programs with `make`, or set TOWLINE_BUILD_DIR"
    sums = [f"1 + ... + {n} = {n * (n + 1) // 2}" for n in (100, 10_000, 1_000_000)]
    assert output_of(program).splitlines() == [f"connected over {link}", *sums]


def test_python_example_prints_speed_and_transport(link):
    output = output_of(sys.executable, ROOT / "examples/messaging.py")
    speed, transport = re.search(
        r"([\d.]+) GB/s over (\w+), and its row sums match", output
    ).groups()
    assert float(speed) > 0
    assert transport == link
