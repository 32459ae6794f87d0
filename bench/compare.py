#!/usr/bin/env python3
"""Measures towline beside its peers, and prints each ratio against its target.

Run it with the Python that has towline. Libraries take turns, in fresh processes with the same
pinning, default settings and ordinary NumPy arrays, inside a network namespace that has only lo.
In the TCP rows, each rank has a namespace of its own, and a veth pair joins the two.
After the warm-up the arrays get new contents, and after the timed loop the receivers check them.

The exit status is 1 if a line could not be measured; a missed target is only printed.
To profile: perf record -g bench/compare.py P1 --match await --towline-only --rounds 1 --seconds 5
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from comparison import report
from comparison.hosts import open_hosts
from comparison.line import Line
from comparison.rounds import Outcome, run_rounds
from comparison.rows import ROWS, method
from comparison.setting import ROOT, Setting, install_peers, raise_loopback, run_in_namespace

SYSTEM_CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row:<4}{method(row).splitlines()[0]}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="default: all")
    add("--match", default="", metavar="TEXT", help="only the lines whose label holds TEXT")
    add("--against", default="", metavar="TEXT", help="only the peers whose name holds TEXT")
    add("--rounds", type=int, default=5, metavar="N", help="default: 5")
    add("--seconds", type=float, default=0.25, metavar="S", help="of a measurement; default: 0.25")
    add("--cpus", type=int, nargs=2, metavar="CPU", help="the two cores; default: the first two")
    add("--congestion", metavar="NAME", help="TCP's congestion control; default: the system's")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures")
    add("--peers", type=Path, metavar="DIR", help="a ready environment, in place of build/peers")
    add("--towline-only", action="store_true", help="leave the peers out, for profiling")
    add("--method", action="store_true", help="print how the rows are measured, and stop")
    add("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    args.rows = " ".join(args.rows).upper().replace(",", " ").split() or list(ROWS)
    allowed = sorted(os.sched_getaffinity(0))
    args.cpus = args.cpus or allowed[:2]
    args.congestion = args.congestion or SYSTEM_CONGESTION_CONTROL.read_text().strip()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    if not any(chosen_lines(row, args) for row in args.rows):
        parser.error("no line of those rows fits --match and --against")
    if args.rounds < 1 or not 0 < args.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 3600")
    if len(set(args.cpus).intersection(allowed)) != 2:
        parser.error(f"two different cores are needed, and this process may use {allowed}")
    if args.peers and not (args.peers / "bin/python").exists():
        parser.error(f"{args.peers} is no virtual environment: leave --peers out to have one made")
    return args


def chosen_lines(row: str, args: argparse.Namespace) -> list[Line]:
    lines = []
    for line in ROWS[row]():
        peers = tuple(peer for peer in line.peers if args.against.lower() in peer.name.lower())
        if args.match.lower() in line.label.lower() and (peers or not args.against):
            lines.append(dataclasses.replace(line, peers=peers))
    return lines


def measure_row(row: str, args: argparse.Namespace, setting: Setting) -> list[Outcome]:
    lines = chosen_lines(row, args)
    contenders = [
        contender
        for line in lines
        for contender in (line.ours, *(() if args.towline_only else line.peers))
    ]
    with contextlib.ExitStack() as stack:
        if ranks := [contender.job.ranks for contender in contenders if contender.route == "tcp"]:
            hosts = stack.enter_context(open_hosts(setting.congestion_control, max(2, *ranks)))
            setting = dataclasses.replace(setting, hosts=hosts)
        rounds = run_rounds(contenders, args.rounds, setting)
    outcomes = [Outcome.of(line, rounds) for line in lines]
    if sweep := [each for each in outcomes if each.line.ours.job.sweep and each.ratios]:
        worst = min(sweep, key=lambda outcome: statistics.median(outcome.ratios))
        line = dataclasses.replace(worst.line, label=f"the worst: {worst.line.label}")
        outcomes.append(dataclasses.replace(worst, line=line))
    return outcomes


def compare(args: argparse.Namespace, setting: Setting) -> int:
    report.print_heading(setting, args.rounds)
    outcomes = []
    for row in args.rows:
        for outcome in measure_row(row, args, setting):
            report.print_outcome(row, outcome)
            outcomes.append((row, outcome))
    if args.json:
        args.json.write_text(json.dumps(report.as_json(outcomes, setting), indent=2) + "\n")
    return int(any(outcome.verdict == "FAILED" for _, outcome in outcomes))


def main() -> int:
    args = parse_arguments()
    if args.method:
        print("\n\n".join(f"{row}: {method(row)}" for row in args.rows))
        return 0
    peers = (args.peers or ROOT / "build/peers").absolute()
    if args.in_namespace:
        raise_loopback()
        build = ROOT / os.environ.get("TOWLINE_BUILD_DIR", "build/c")
        return compare(args, Setting(peers, build, tuple(args.cpus), args.seconds, args.congestion))
    if importlib.util.find_spec("towline") is None:
        sys.exit(f"compare.py: {sys.executable} has no towline: use the Python that has")
    if args.json:
        args.json.open("a").close()  # Better to fail now than after the run.
    if (
        not args.peers
        and not args.towline_only
        and not (args.rows and set(args.rows) <= {"P23", "P28"})
    ):
        install_peers(peers)
    run_in_namespace([sys.executable, __file__, "--in-namespace", *sys.argv[1:]])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
