"""`towline trace`: merges the files of TOWLINE_TRACE, which src/node/trace.h describes."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import towline
from towline._cli import UsageError

PATTERN = "towline-*-[0-9]*.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Merges the traces of a job's processes into one file, which Perfetto opens."
    )
    parser.add_argument("folder", metavar="DIRECTORY", type=Path, help="what TOWLINE_TRACE named")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)


def events_in(path: Path) -> Iterator[dict[str, Any]]:
    damaged = 0
    with path.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            text = line.strip().removesuffix(",")
            try:
                if text not in ("", "["):
                    yield dict(json.loads(text))
            except (ValueError, TypeError):  # Its writer was killed, or the disk was full.
                damaged += 1
    if damaged:
        print(f"towline: lines of {str(path)!r} that are no events: {damaged}", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    paths = sorted(args.folder.glob(PATTERN))
    if not paths:
        raise towline.NotFound(
            f"there is no trace in {str(args.folder)!r}. Run the job with TOWLINE_TRACE set to it"
        )
    if args.output.exists() and any(map(args.output.samefile, paths)):
        raise UsageError(f"{str(args.output)!r} is one of the traces: give -o another name")
    ops, separator = 0, ""
    with args.output.open("w", encoding="utf-8") as output:
        output.write('{"traceEvents":[')
        # Processes on two hosts may have the same id, so each file gets a number in its place.
        for number, path in enumerate(paths, 1):
            for event in events_in(path):
                output.write(f"{separator}\n{json.dumps(event | {'pid': number, 'tid': number})}")
                ops += event.get("ph") == "b"
                separator = ","
        output.write("\n]}\n")
    print(f"ops: {ops}, processes: {len(paths)}. Open {args.output} at https://ui.perfetto.dev")
    return 0
