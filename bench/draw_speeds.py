#!/usr/bin/env python3
"""Measures a ping-pong at each size on each link, and draws docs/speeds.svg.

It runs `towline bench`, with the Python that has towline, on a machine that is otherwise idle.
TCP and TLS run between two network namespaces, as in compare.py. The links take turns, and each
point is the median of its rounds.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from comparison.hosts import Host, open_hosts
from comparison.setting import ROOT, run_in_namespace
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from towline._terminal import format_size

SIZES = [8, *(4**power for power in range(3, 14))]
# Each link's label, and its settings.
LINKS = {
    "Shared memory": {"TOWLINE_TRANSPORTS": "shm,tcp", "TOWLINE_ENCRYPT": "0"},
    "TCP": {"TOWLINE_TRANSPORTS": "tcp", "TOWLINE_ENCRYPT": "0"},
    "TLS": {"TOWLINE_TRANSPORTS": "tcp", "TOWLINE_ENCRYPT": "1"},
}
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")

Rounds = list[list[float]]  # In each round, the seconds that a message of each size takes.


def measure(link: str, hosts: Sequence[Host], seconds: float) -> list[float]:
    transport = LINKS[link]["TOWLINE_TRANSPORTS"].partition(",")[0]
    first, second = (hosts[0], hosts[0]) if transport == "shm" else hosts
    cpus = sorted(os.sched_getaffinity(0))
    environment = os.environ | LINKS[link] | {"TOWLINE_TOKEN": secrets.token_hex(16)}

    def bench(host: Host, cpu: int, *arguments: str) -> list[str]:
        pinned = ["taskset", "--cpu-list", str(cpu), sys.executable]
        return [*host.prefix, *pinned, "-m", "towline", "bench", *arguments]

    listen = bench(first, cpus[0], "--listen", f"{first.address}:0")
    with (
        tempfile.NamedTemporaryFile("r") as file,
        subprocess.Popen(listen, env=environment, stdout=subprocess.PIPE, text=True) as listener,
    ):
        try:
            address = listener.stdout.readline().rpartition(" ")[2].strip()
            connect = bench(second, cpus[-1], "pingpong", "--connect", address, "--json", file.name)
            connect += ["--sizes", ",".join(map(str, SIZES)), "--seconds", str(seconds)]
            subprocess.run(connect, env=environment, stdout=subprocess.DEVNULL, check=True)
        finally:
            listener.kill()
        results = json.load(file)["results"]
    if (used := results[0]["transports"][0][0]) != transport:
        sys.exit(f"draw_speeds.py: the processes used {used}, and not {transport}")
    return [result["median_seconds"] for result in results]


def draw(measured: dict[str, Rounds], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    speeds, times = figure.subplots(1, 2, subplot_kw={"xscale": "log", "yscale": "log"})
    for link, rounds in measured.items():
        seconds = [
            [pick(of_size) for of_size in zip(*rounds, strict=True)]
            for pick in (statistics.median, min, max)
        ]
        rates = [[size / time for size, time in zip(SIZES, row, strict=True)] for row in seconds]
        for axes, (median, *bounds) in (times, seconds), (speeds, rates):
            axes.plot(SIZES, median, marker="o", markersize=3, label=link)
            axes.fill_between(SIZES, *bounds, alpha=0.2)
    ticks = [8, 1 << 10, 1 << 16, 1 << 20, 1 << 26]
    for axes, title, unit in (speeds, "Speed", "B/s"), (times, "Time, one way", "s"):
        axes.set(title=title, xlabel="Message size")
        axes.set_xticks(ticks, map(format_size, ticks))
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    speeds.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, default=ROOT / "docs/speeds.svg", help="another to write")
    add("--rounds", type=int, default=3, metavar="N", help="default: 3")
    add("--seconds", type=float, default=0.1, metavar="S", help="for each size; default: 0.1")
    add("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.in_namespace:
        run_in_namespace([sys.executable, __file__, "--in-namespace", *sys.argv[1:]])
    measured: dict[str, Rounds] = {link: [] for link in LINKS}
    with open_hosts(CONGESTION_CONTROL.read_text().strip(), 2) as hosts:
        for _ in range(args.rounds):
            for link, rounds in measured.items():
                rounds.append(measure(link, hosts, args.seconds))
    style = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "towline"}
    with matplotlib.rc_context(style):
        draw(measured, args.file)


if __name__ == "__main__":
    main()
