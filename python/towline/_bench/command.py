"""The arguments of `towline bench`, and the order in which it does things."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import towline
from towline._bench import report, session
from towline._bench.calls import NEEDS_TRUST
from towline._bench.local import local_responder
from towline._bench.scenarios import SCENARIOS
from towline._bench.session import MAX_SIZE, Case, Result
from towline._bench.trial import Link
from towline._cli import CommandError, UsageError
from towline._core import parse_size
from towline._terminal import format_size

DEFAULT_SECONDS = 0.2
MAX_SECONDS = 600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Measures latency and speed between two processes, and checks every byte that it moves.\n"
        "It starts the second process itself, unless --listen or --connect is given."
    )
    parser.epilog = "\n".join(
        [
            "scenarios:",
            *(f"  {name:<22}{scenario.summary}" for name, scenario in SCENARIOS.items()),
            "\nbetween two hosts, which share a home or have the same TOWLINE_TOKEN:",
            "  towline bench --listen :7000",
            "  towline bench --connect first-host:7000",
        ]
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("scenarios", nargs="*", type=scenario_name, metavar="SCENARIO", help="default: all")
    add("--listen", metavar="ADDR", help="answer one run from another host")
    add("--connect", metavar="ADDR", help="run against the host that listens there")
    add("--sizes", type=size_list, metavar="LIST", help="such as 8,1KiB,64MiB; each up to 1 GiB")
    add("--seconds", type=duration, metavar="S", help=f"for each size; default: {DEFAULT_SECONDS}")
    add("--transports", metavar="LIST", help="of shm, tcp, rdma and cuda; default: all that work")
    add(
        "--device",
        type=str.strip,
        choices=session.DEVICES,
        help="where the buffers are; default: cpu",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def scenario_name(text: str) -> str:
    for name in SCENARIOS:
        if name.replace("-", "") == text.strip().lower().replace("-", "").replace("_", ""):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SCENARIOS)}")


def size_list(text: str) -> list[int]:
    try:
        sizes = [parse_size(word.strip()) for word in text.split(",") if word.strip()]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not sizes or not all(0 < size <= MAX_SIZE for size in sizes):
        raise argparse.ArgumentTypeError(f"give sizes from 1 B to 1 GiB, not {text!r}")
    return list(dict.fromkeys(sizes))


def duration(text: str) -> float:
    if not 0 < (seconds := float(text)) <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"give more than 0 and at most {MAX_SECONDS}, not {text}")
    return seconds


def require_writable(path: Path) -> None:
    """Leaves the file as it was, since the run may yet fail."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"cannot write {str(path)!r}: {error.strerror}") from None
    if not existed:
        path.unlink()


def require_plotting(path: Path) -> None:
    try:
        from towline._bench.plot import FORMATS
    except ImportError as error:
        raise UsageError(
            f"--plot needs matplotlib ({error}): pip install 'towline[plot]'"
        ) from None
    if path.suffix[1:].lower() not in FORMATS:
        raise UsageError(f"cannot draw {str(path)!r}: end its name in .{', .'.join(FORMATS)}")


def check_outputs(args: argparse.Namespace) -> None:
    if args.plot:
        require_plotting(args.plot)
    for path in filter(None, (args.json, args.plot)):
        require_writable(path)
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise UsageError("--json and --plot name the same file: give each its own")


def listen(args: argparse.Namespace) -> None:
    if args.connect is not None:
        raise UsageError("give --listen on one host and --connect on the other, not both on one")
    if args.scenarios or args.sizes or args.seconds or args.json or args.plot or args.device:
        raise UsageError("--listen only answers: give scenarios, sizes and files with --connect")
    with towline.Node(transports=args.transports) as node:
        with node.listen(args.listen) as listener:
            print(f"Waiting for: towline bench --connect {listener.address}", flush=True)
            peer = node.accept().wait()
        session.respond(Link(node, peer, transports=args.transports))
    print("Done. The other side has the results.")


@contextlib.contextmanager
def remote_responder(address: str, transports: str | None) -> Iterator[Link]:
    with towline.Node(transports=transports) as node:
        yield Link(node, node.connect(address).wait())


def measure_all(link: Link, cases: list[Case], seconds: float) -> list[Result]:
    results: list[Result] = []
    # Redrawn only between cases: a thread that did it would take time from the measurement.
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for case in cases:
            label = f"{case.scenario}, {format_size(case.size)}"
            progress.update(task, description=label, completed=len(results), refresh=True)
            try:
                results.append(session.measure(link, case, seconds))
            except (CommandError, towline.Error) as error:
                raise CommandError(f"{label}: {error}") from None
    return results


def choose_cases(args: argparse.Namespace, link: Link) -> list[Case]:
    names = dict.fromkeys(args.scenarios or SCENARIOS)
    device = args.device or "cpu"
    if "actor" in names and not link.peer.trusted:
        if args.scenarios:
            raise CommandError(NEEDS_TRUST)
        print(f"Leaving out `actor`: {NEEDS_TRUST}.", file=sys.stderr)
        del names["actor"]
    return [
        Case(name, size, device) for name in names for size in args.sizes or SCENARIOS[name].sizes
    ]


def drive(args: argparse.Namespace) -> list[Result]:
    if args.connect is None:
        responder = local_responder(args.transports)
    else:
        responder = remote_responder(args.connect, args.transports)
    with responder as link:
        session.handshake(link.peer)
        results = measure_all(link, choose_cases(args, link), args.seconds or DEFAULT_SECONDS)
        session.finish(link.peer)
    return results


def run(args: argparse.Namespace) -> int:
    if args.listen is not None:
        listen(args)
        return 0
    check_outputs(args)
    results = drive(args)
    report.print_table(results)
    if args.json:
        report.write_json(results, args.json)
    if args.plot:
        from towline._bench.plot import write_plot

        write_plot(results, args.plot)
    return 0
