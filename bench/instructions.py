"""Counts the instructions of one 8-byte send and its receive, and fails if they have grown.

    instructions.py PROGRAM

PROGRAM is the build of instructions.c. Unlike a time, a count is the same on a busy machine. It
does depend on the compiler and on Python: the recorded counts are those of GCC 12 and CPython
3.11 on x86-64. After a deliberate change, record the new ones here.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDED = {"C": 1351, "Python, wait()": 4039, "Python, await": 5104}
ALLOWED_GROWTH = 1.1
MESSAGES = 5000

# The coroutine runs with no event loop, which would get its turns by the clock.
PYTHON = """
import os, sys, towline

def waiting(messages):
    for _ in range(messages):
        recv = receiver.recv(into, tag=0)
        sender.send(data).wait()
        recv.wait()

async def exchange(messages):
    for _ in range(messages):
        recv = receiver.recv(into, tag=0)
        await sender.send(data)
        await recv

def awaiting(messages):
    for suspended in exchange(messages).__await__():
        sys.exit(f"an await was suspended: {suspended}")

with towline.Node() as node:
    sender = node.connect(node.listen().address).wait()
    receiver = node.accept().wait()
    data, into = b"12345678", bytearray(8)
    for _ in range(2):
        globals()[sys.argv[1]](int(sys.argv[2]))
        os.getppid()
    assert into == data
"""


def count(command: list[str]) -> int:
    """For each message, in the main thread, between the command's two calls of getppid()."""
    with tempfile.TemporaryDirectory() as folder:
        callgrind = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            f"--callgrind-out-file={folder}/out",
        ]
        parts = ["--dump-before=getppid", "--separate-threads=yes"]
        subprocess.run([*callgrind, *parts, *command, str(MESSAGES)], check=True, timeout=300)
        (total,) = re.findall(r"^totals: (\d+)", Path(folder, "out.2-01").read_text(), re.MULTILINE)
    return round(int(total) / MESSAGES)


def main(program: str) -> int:
    python = [sys.executable, "-I", "-c", PYTHON]
    commands = {
        "C": [program],
        "Python, wait()": [*python, "waiting"],
        "Python, await": [*python, "awaiting"],
    }
    grown = False
    for name, command in commands.items():
        found, recorded = count(command), RECORDED[name]
        print(f"{name}: {found} instructions a message, {found / recorded - 1:+.1%} on {recorded}")
        grown |= found > recorded * ALLOWED_GROWTH
    if grown:
        print(
            "A count has grown by more than a tenth. Find out why with callgrind.", file=sys.stderr
        )
    return int(grown)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
