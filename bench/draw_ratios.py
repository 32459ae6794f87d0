#!/usr/bin/env python3
"""Draws docs/ratios.svg from the tables of docs/performance.md.

It shows each line that compares towline with something else, under its section's heading. An
argument names another file to write.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLUMNS = {"Work", "Compared with", "Ratio", "Range"}

Line = dict[str, str]


def table_lines(section: str) -> Iterator[Line]:
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        heads, _, *lines = (
            [cell.strip() for cell in re.sub("[*`]", "", line).split("|")]
            for line in table.splitlines()
        )
        if set(heads) >= COLUMNS:
            yield from (dict(zip(heads, line, strict=True)) for line in lines)


def draw(sections: dict[str, list[Line]], path: Path) -> None:
    height = sum(1 + len(lines) for lines in sections.values())
    figure = Figure(figsize=(7.5, 0.7 + 0.16 * height), layout="constrained")
    axes = figure.add_subplot(xscale="log", ylim=(height - 0.4, -0.6))
    labels, words = [], []
    for heading, lines in sections.items():
        labels.append(heading)
        for line in lines:
            label = f"{line['Work']} ({line['Compared with'].partition(', ')[2]})"
            ratio = float(line["Ratio"])
            low, high = map(float, re.findall(r"[\d.]+", line["Range"]))
            axes.hlines(len(labels), low, high, color="#9ecae1", linewidth=3)
            axes.plot(ratio, len(labels), "o", color="#08519c", markersize=4)
            labels.append(label)
            words.append(f"{label} {ratio:g} times, from {low:g} to {high:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(height), labels, parse_math=False)
    for text in axes.get_yticklabels():
        text.set_fontweight("bold" if text.get_text() in sections else "normal")
    left, right = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.5, 1, 2, 5, 10, 20, 50, 100, 500) if left <= tick <= right]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.tick_params(labeltop=True, left=False)
    axes.set_xlabel("Times as fast as the other library: median and range")
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Description": "\n".join(words)})


def main() -> None:
    parts = re.split(r"^#+ (.*)", (DOCS / "performance.md").read_text(), flags=re.MULTILINE)[1:]
    sections = {
        heading: lines
        for heading, text in zip(parts[::2], parts[1::2], strict=True)
        if (lines := list(table_lines(text)))
    }
    if not sections:
        sys.exit(f"docs/performance.md has no table with the columns {', '.join(sorted(COLUMNS))}")
    style = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "towline"}
    with matplotlib.rc_context(style):
        draw(sections, Path(sys.argv[1]) if sys.argv[1:] else DOCS / "ratios.svg")


if __name__ == "__main__":
    main()
