"""`towline doctor`: prints what the library finds."""

import argparse
import json
import shutil
import textwrap
from typing import NamedTuple

import towline
from towline._cli import FAILED
from towline._core import _examine
from towline._options import wheel_ucx

_MARGIN = 24


class Finding(NamedTuple):
    verdict: str
    topic: str
    text: str
    cure: str | None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Says which devices a node can use, what is in the way and how to cure it, and "
        "tests each link on loopback. Run it with the program's user, container and TOWLINE_ "
        "variables. The exit status is 1 if something has failed."
    )
    parser.add_argument(
        "--connect",
        metavar="HOST:PORT",
        help="test the path to that listener instead; its program sees no peer",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def show(finding: Finding) -> None:
    width = max(shutil.get_terminal_size((100, 0)).columns, 60)
    paragraphs = {f"{finding.verdict:<9}{finding.topic}": finding.text}
    if finding.cure:
        paragraphs[""] = f"Cure: {finding.cure}."
    for label, text in paragraphs.items():
        wrapper = textwrap.TextWrapper(
            width,
            label.ljust(_MARGIN),
            " " * _MARGIN,
            break_long_words=False,
            break_on_hyphens=False,
        )
        print(wrapper.fill(text), flush=True)


def run(args: argparse.Namespace) -> int:
    findings: list[Finding] = []

    def take(verdict: str, topic: str, text: str, cure: str | None) -> None:
        findings.append(Finding(verdict, topic, text, cure))
        if not args.json:
            show(findings[-1])

    works = _examine(take, wheel_ucx(), args.connect)
    if args.json:
        listed = [finding._asdict() for finding in findings]
        report = {"version": towline.__version__, "works": works, "findings": listed}
        print(json.dumps(report, indent=2))
    else:
        failed = ", ".join(finding.topic for finding in findings if finding.verdict == "failed")
        subject = f"towline {towline.__version__}"
        if args.connect is not None:
            subject = f"The path to {args.connect}"
        print(f"\n{subject}", "works." if works else f"has failed: {failed}.")
    return 0 if works else FAILED
