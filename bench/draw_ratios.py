#!/usr/bin/env python3
"""Draws the README's plot, docs/ratios.svg, from the tables of docs/performance.md.

It shows the first line of each row that compares towline with something else. An argument
names another file to write.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLUMNS = {"Row", "Work", "Peer", "Ratio", "Range"}


def table_lines(page: str) -> Iterator[dict[str, str]]:
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        heads, _, *lines = (
            [cell.strip() for cell in re.sub("[*`]", "", line).split("|")]
            for line in table.splitlines()
        )
        if set(heads) >= COLUMNS:
            yield from (dict(zip(heads, line, strict=True)) for line in lines)


def draw(lines: list[dict[str, str]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.7 + 0.19 * len(lines)), layout="constrained")
    axes = figure.add_subplot(xscale="log", ylim=(len(lines) - 0.4, -0.6))
    ratios = [float(line["Ratio"]) for line in lines]
    lows, highs = zip(*(map(float, re.findall(r"[\d.]+", x["Range"])) for x in lines), strict=True)
    axes.hlines(range(len(lines)), lows, highs, color="#9ecae1", linewidth=3)
    axes.plot(ratios, range(len(lines)), "o", color="#08519c", markersize=4)
    axes.axvline(1, color="black", linewidth=0.8)
    labels = [f"{x['Row']}: {x['Work']} ({x['Peer'].partition(', ')[2]})" for x in lines]
    axes.set_yticks(range(len(lines)), labels, parse_math=False)
    ticks = [t for t in (0.5, 1, 2, 5, 10, 20, 50, 100, 500) if min(lows) <= t <= max(highs)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_xlabel("Times as fast as the peer: median and range")
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    shown = zip(labels, ratios, lows, highs, strict=True)
    words = "\n".join("{} {:g} times, from {:g} to {:g}".format(*line) for line in shown)
    figure.savefig(path, metadata={"Date": None, "Description": words})


def main() -> None:
    lines = [
        line
        for line in table_lines((DOCS / "performance.md").read_text())
        if line["Row"] and line["Ratio"] and not re.search(r", P\d+$", line["Peer"])
    ]
    if not lines:
        sys.exit(f"docs/performance.md has no table with the columns {', '.join(sorted(COLUMNS))}")
    style = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "towline"}
    with matplotlib.rc_context(style):
        draw(lines, Path(sys.argv[1]) if sys.argv[1:] else DOCS / "ratios.svg")


if __name__ == "__main__":
    main()
