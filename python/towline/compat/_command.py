"""Runs a program that was written for another library, on towline.

In the program and in its child processes, importing such a library gives towline's layer.
"""

import argparse
import os
import signal

from towline._cli import UsageError, cannot_run
from towline.compat._alias import LAYERS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    parser.usage = "%(prog)s [--] CMD [ARGUMENT ...]"
    libraries = {file.stem for file in LAYERS.glob("*.py")} - {"sitecustomize"}
    parser.epilog = "libraries: " + ", ".join(sorted(libraries))
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    """Becomes the program, so that no process stands between it and its signals or its status."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or not program[0]:
        raise UsageError("name the program to run, as in `towline compat -- python program.py`")
    path = os.pathsep.join(filter(None, [str(LAYERS), os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would its heir.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, {**os.environ, "PYTHONPATH": path})
    except OSError as error:
        return cannot_run(program[0], error)
