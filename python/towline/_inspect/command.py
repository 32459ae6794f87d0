"""`towline inspect`: its arguments, and looking once or again and again."""

import argparse
import dataclasses
import json
import sys
import time

import towline
from towline._cli import UsageError
from towline._inspect import query, report

RATE_SECONDS = 0.5  # Between the two looks that give the rates.
WATCH_SECONDS = 1.0
CLEAR_SCREEN = "\033[H\033[2J"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists this user's processes that have nodes. With a PID, it shows that process's groups, "
        "peers and regions, and what each pending op waits for."
    )
    parser.add_argument("pid", metavar="PID", type=int, nargs="?")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each look")
    parser.add_argument("--watch", action="store_true", help="look again every second")
    parser.add_argument(
        "--timeout", type=float, default=3.0, metavar="SECONDS", help="for an answer (default: 3)"
    )


def look(args: argparse.Namespace) -> list[query.Process]:
    processes = query.ask(query.find_sockets(args.pid), args.pid, args.timeout)
    if args.pid is not None and not processes:
        raise towline.NotFound(
            f"process {args.pid} has no node. `towline inspect` lists the processes that have"
        )
    return processes


def show(args: argparse.Namespace, processes: list[query.Process]) -> None:
    if args.json:
        print(json.dumps({"processes": list(map(dataclasses.asdict, processes))}), flush=True)
        return
    if args.watch:
        print(CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
    listing = args.pid is None
    lines = report.list_processes(processes) if listing else report.show_process(processes[0])
    print(*lines, sep="\n", flush=True)


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= 3600:
        raise UsageError(f"--timeout is {args.timeout}: give seconds, above 0 and up to 3600")
    earlier = look(args)
    time.sleep(RATE_SECONDS)
    while True:
        processes = look(args)
        query.add_rates(processes, earlier)
        show(args, processes)
        if not args.watch:
            return 0
        earlier = processes
        time.sleep(WATCH_SECONDS)
