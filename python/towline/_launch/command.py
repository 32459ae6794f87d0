"""Starts the ranks of a group on this host.

Each can call towline.Group.from_env(), or torch.distributed.init_process_group(). When one fails,
the others are stopped, and its exit status becomes ours.
"""

import argparse
import os
import signal
import socket
from pathlib import Path

from towline._cli import UsageError, cannot_run, complain
from towline._launch import first_failure
from towline._launch.job import SIGNALLED, Job

MOST_RANKS = 4096


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    parser.usage = "%(prog)s -n N [--keep-going] [--] CMD [ARGUMENT ...]"
    parser.add_argument("-n", type=rank_count, required=True, help="how many ranks to start")
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="let the others run on when a rank fails, so that they can shrink() their group",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def rank_count(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= MOST_RANKS):
        raise argparse.ArgumentTypeError(f"give a number from 1 to {MOST_RANKS}, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or not program[0]:
        raise UsageError("name the program to run, as in `towline run -n 2 -- python program.py`")
    with Job(keep_going=args.keep_going) as job, reserve_port() as reservation:
        shared = environment(args.n, job.directory, reservation.getsockname()[1])
        try:
            for rank in map(str, range(args.n)):
                job.start(program, {**shared, "RANK": rank, "LOCAL_RANK": rank}, f"[{rank}] ")
        except OSError as error:
            if error.filename != program[0]:
                raise
            return cannot_run(program[0], error)
        try:
            job.wait()
        except BrokenPipeError:  # As in `towline run ... | head`.
            return SIGNALLED + (job.interruption or signal.SIGPIPE)
    if job.failures:
        first = min(job.failures, key=lambda failure: failure.follows_another)
        return complain(f"rank {first.rank} {first.how}", first.status)
    if job.interruption:
        return complain("interrupted", SIGNALLED + job.interruption)
    return 0


def reserve_port() -> socket.socket:
    """A port that the kernel gives to nobody else, but on which torch's store can listen."""
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def environment(size: int, directory: str, port: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // size)),
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # We may be running under torchrun.
        "TOWLINE_STORE": Path(directory, "store").as_uri(),
        "TOWLINE_LAUNCHER_PID": str(os.getpid()),
        first_failure.DIRECTORY: directory,
    }
