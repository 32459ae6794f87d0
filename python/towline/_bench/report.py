"""Results as a table and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from towline._bench.session import Result
from towline._terminal import format_size, format_speed, format_time

# Goes up when a field changes its meaning or goes away.
JSON_FORMAT = 1


def format_transports(result: Result) -> str:
    return ", ".join(f"{name}/{device}" for name, device in result.transports)


def print_table(results: Sequence[Result]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Scenario", no_wrap=True)
    for heading in ("Size", "Median", "p99", "Messages/s", "Speed"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Transport", overflow="fold")
    for result in results:
        table.add_row(
            result.scenario,
            format_size(result.size),
            format_time(result.median_seconds),
            format_time(result.p99_seconds),
            f"{result.messages_per_second:,.{0 if result.messages_per_second >= 10 else 2}f}",
            format_speed(result.bytes_per_second),
            Text(format_transports(result)),
        )
    console = Console(highlight=False)
    console.width = max(console.width, 80)  # Better a wrapped line than a figure cut short.
    console.print(table)
    console.print(
        "\nMessages are timed one way, and calls there and back. Every byte was checked.",
        style="dim",
    )


def write_json(results: Sequence[Result], path: Path) -> None:
    document = {
        "format": JSON_FORMAT,
        "towline": version("towline"),
        "results": [dataclasses.asdict(result) for result in results],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")
