"""The `towline` command.

A subcommand is a module with `configure(parser)` and `run(args) -> int`, listed in COMMANDS. Only
the chosen one is imported. It reports what went wrong by raising, and main() makes one line of it.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

import towline

COMMANDS = {
    "bench": ("towline._bench.command", "measure latency and speed between two processes"),
    "compat": ("towline.compat._command", "run a NIXL, Starway, UCX-Py, DLSlime or xoscar program"),
    "doctor": ("towline._doctor", "say what works here, what is in the way and how to cure it"),
    "inspect": ("towline._inspect.command", "show what a running program's nodes wait for"),
    "members": ("towline._stores.members_command", "list who has joined a store"),
    "run": ("towline._launch.command", "start the ranks of a group on this host"),
    "serve": ("towline._stores.serve_command", "run a store"),
    "trace": ("towline._trace", "merge the traces of a job into one timeline"),
}
RUN_A_PROGRAM = {"compat", "run"}  # Options that follow the program's name are its own.

FAILED = 1
WRONG_USAGE = 2
CANNOT_RUN = 126  # These three are a shell's.
NOT_FOUND = 127
INTERRUPTED = 130


class CommandError(Exception):
    """The command ran and failed."""


class UsageError(Exception):
    """The command cannot start as it was typed."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def make_parser() -> Parser:
    parser = Parser(
        prog="towline",
        usage="%(prog)s [--version] COMMAND ...",
        description="Moves memory between processes, over shared memory, TCP and RDMA.",
        epilog="commands:\n" + "\n".join(f"  {n:<12}{text}" for n, (_, text) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"towline {version('towline')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def dispatch(arguments: Sequence[str]) -> int:
    name = make_parser().parse_args([word.strip() for word in arguments[:1]]).command
    command = importlib.import_module(COMMANDS[name][0])
    parser = Parser(prog=f"towline {name}")
    command.configure(parser)
    if name in RUN_A_PROGRAM:
        return int(command.run(parser.parse_args(arguments[1:])))
    # A script that was saved with CRLF ends the last word with a CR, or makes a word of it.
    words = [word.removesuffix("\r") for word in arguments[1:] if word != "\r"]
    return int(command.run(parser.parse_intermixed_args(words)))


def complain(problem: object, status: int) -> int:
    print("towline:", *str(problem).splitlines(), file=sys.stderr)
    return status


def cannot_run(program: str, error: OSError) -> int:
    cure = f": try `python {program}`" if program.endswith(".py") else ""
    status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
    return complain(f"cannot run {program} ({error.strerror}){cure}", status)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except (UsageError, ValueError) as error:  # The library refuses a wrong setting by ValueError.
        return complain(error, WRONG_USAGE)
    except (CommandError, towline.Error, OSError, MemoryError) as error:
        return complain(str(error) or type(error).__name__, FAILED)
    except KeyboardInterrupt:
        return complain("interrupted", INTERRUPTED)
