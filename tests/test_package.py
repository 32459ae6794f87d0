"""The package as a whole: what importing it does, and its type stub."""

import subprocess
import sys
from pathlib import Path

import towline
from harness import require

IMPORT = """
import os, sys

def state():
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")

before = state()
import towline
assert state() == before, (before, state())
heavy = {"asyncio", "logging", "numpy", "rich", "threading", "torch", "libucx"} & set(sys.modules)
assert not heavy, heavy
with open("/proc/self/maps") as maps:
    assert "libuc" not in maps.read()
"""


def test_import_starts_no_thread_opens_nothing_and_loads_no_library():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


def test_stub_agrees_with_the_extension(tmp_path):
    require(sys.executable, "-c", "import mypy")
    # The stub's parts are no modules at run time. What they declare is checked in the whole.
    parts = (Path(towline.__file__).parent / "_core").glob("[!_]*.pyi")
    (tmp_path / "absent").write_text("".join(f"towline._core.{part.stem}\n" for part in parts))
    command = [sys.executable, "-m", "mypy.stubtest", "--allowlist=absent", "towline._core"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
