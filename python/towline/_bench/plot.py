"""Results as a picture. The only module that needs matplotlib."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from towline._bench.report import format_transports
from towline._bench.session import Result
from towline._terminal import format_size

FORMATS = ("png", "svg", "pdf")
MARKERS = "os^"  # With matplotlib's ten colours, 30 scenarios look different.


def draw_scenario(times: Axes, speeds: Axes, results: Sequence[Result], marker: str) -> None:
    sizes = [result.size for result in results]
    medians = [result.median_seconds for result in results]
    (line,) = times.plot(sizes, medians, marker=marker, label=results[0].scenario)
    color = line.get_color()
    times.vlines(sizes, medians, [result.p99_seconds for result in results], color=color, alpha=0.5)
    times.plot(sizes, [result.p99_seconds for result in results], "_", color=color)
    speeds.plot(sizes, [result.bytes_per_second for result in results], marker=marker, color=color)


def label_axes(axes: Axes, title: str, unit: str, sizes: Sequence[int]) -> None:
    axes.set(title=title, xlabel="Message size", xscale="log", yscale="log")
    axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=45, ha="right")
    axes.set_xticks([], minor=True)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter(EngFormatter(unit))
    axes.yaxis.set_minor_formatter(EngFormatter(unit) if high < 10 * low else NullFormatter())
    axes.grid(alpha=0.3)


def write_plot(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    times, speeds = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    scenarios = dict.fromkeys(result.scenario for result in results)
    for scenario, marker in zip(scenarios, itertools.cycle(MARKERS)):
        own = [result for result in results if result.scenario == scenario]
        draw_scenario(times, speeds, sorted(own, key=lambda result: result.size), marker)
    sizes = sorted({result.size for result in results})
    label_axes(times, "Time per message (median, up to p99)", "s", sizes)
    label_axes(speeds, "Speed", "B/s", sizes)
    figure.legend(loc="outside right center")
    figure.suptitle(f"towline over {format_transports(results[0])}", parse_math=False)
    figure.savefig(path, dpi=120)
