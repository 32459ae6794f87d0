"""The table, printed a row at a time, and the JSON."""

import os
import platform
import statistics
import textwrap
from typing import Any

from comparison.line import KIB, Line
from comparison.rounds import Outcome
from comparison.setting import Setting

JSON_FORMAT = 1

COLUMNS = "{:<4}{:<28}{:>11}{:>11}  {:<22}{:>6} {:<12}{:>11}{:>12}  {}"


def overrides() -> dict[str, str]:
    """Variables that move a library off its default settings."""
    prefixes = (
        "TOWLINE_",
        "UCX_",
        "OMPI_MCA_",
        "STARWAY_",
        "NIXL_",
        "MC_",
        "GLOO_",
        "RAY_",
        "XOSCAR_",
    )
    harmless = ("TOWLINE_BUILD_DIR", "TOWLINE_TOKEN")
    return {k: v for k, v in os.environ.items() if k.startswith(prefixes) and k not in harmless}


def print_heading(setting: Setting, rounds: int) -> None:
    first, second = setting.cpus
    print(f"Medians of {rounds} x {setting.seconds} s, on cores {first} and {second}.", end=" ")
    print("Above 1, towline is faster.")
    print(f"TCP runs over veth, with the congestion control {setting.congestion_control}.")
    if rounds < 5:
        print("Figures to be quoted need at least five rounds.")
    for name, value in overrides().items():
        print(f"Not the default: {name}={value}")
    names = ("", "Work", "towline", "Peer", "", "Ratio", "Range", "Target", "Goal", "")
    print("\n" + COLUMNS.format(*names).rstrip(), flush=True)


def figure(line: Line, values: list[float]) -> str:
    """The median of `values`, in the unit that suits the line's work."""
    if not values:
        return "-"
    value, job = statistics.median(values), line.ours.job
    if line.metric in ("cpu_share", "time_share"):
        return f"{value:.3%}"
    if line.metric == "byte_share":
        return f"{value:.3f}"
    if line.metric == "peer_bytes":
        return f"{value / KIB:.0f} KiB"
    if job.work in ("stream", "read", "write", "fetch") or job.area == "gpu":
        return f"{job.size * job.blocks / value / 1e9:.2f} GB/s"
    if job.work == "window":
        return f"{1e-6 / value:.2f} M/s"
    if job.work == "calls":
        return f"{1e-3 / value:.1f} k/s"
    if value >= 1e-3:
        return f"{value * 1e3:.2f} ms"
    return f"{value * 1e6:.{3 if value < 1e-6 else 2}f} µs"


def bound(line: Line, value: float | None) -> str:
    """The line's target or goal."""
    if value is None:
        return ""
    return f"{round(float(value), 2)}" if line.peers else "<" + figure(line, [value])


def print_outcome(row: str, outcome: Outcome) -> None:
    line, ratios, fastest = outcome.line, outcome.ratios, outcome.fastest
    cells = (
        row,
        line.label,
        figure(line, outcome.ours),
        figure(line, outcome.peers[fastest]) if fastest else "",
        fastest or "",
        f"{statistics.median(ratios):.2f}" if ratios else "",
        f"{min(ratios):.2f}-{max(ratios):.2f}" if ratios else "",
        bound(line, line.target),
        bound(line, line.goal),
        outcome.verdict,
    )
    print(COLUMNS.format(*cells).rstrip())
    for name, values in outcome.peers.items():
        if name != fastest:
            note = "(its spinning thread shares the core)" if name.startswith("Starway") else ""
            print(f"{figure(line, values):>54}  {name} {note}".rstrip())
    for contender, failure in outcome.failures.items():
        print(textwrap.indent(f"{contender.name} did not run: {failure}", " " * 6))
    print(end="", flush=True)


def as_json(outcomes: list[tuple[str, Outcome]], setting: Setting) -> dict[str, Any]:
    return {
        "format": JSON_FORMAT,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpus": setting.cpus,
        "seconds": setting.seconds,
        "congestion_control": setting.congestion_control,
        "overrides": overrides(),
        "lines": [line_as_json(row, outcome) for row, outcome in outcomes],
    }


def line_as_json(row: str, outcome: Outcome) -> dict[str, Any]:
    return {
        "row": row,
        "label": outcome.line.label,
        "size": outcome.line.ours.job.size,
        "metric": outcome.line.metric,
        "towline": outcome.ours,
        "peers": outcome.peers,
        "fastest": outcome.fastest,
        "ratios": outcome.ratios,
        "ratio": statistics.median(outcome.ratios) if outcome.ratios else None,
        "target": outcome.line.target,
        "goal": outcome.line.goal,
        "verdict": outcome.verdict,
        "failures": {who.name: str(why) for who, why in outcome.failures.items()},
    }
