"""One line of the table."""

from dataclasses import dataclass, replace
from typing import Literal

from sides.job import Job

from comparison.contenders import Contender

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Line:
    """towline against the fastest of `peers`, where `target` and `goal` are ratios to reach.

    A line without peers is a figure of towline's alone, and both are limits to stay under.
    """

    label: str
    ours: Contender
    peers: tuple[Contender, ...]
    target: float | None
    goal: float | None = None
    metric: Literal["seconds", "cpu_share", "peer_bytes", "time_share", "byte_share"] = "seconds"


def blocking(job: Job) -> Job:
    return replace(job, blocking=True)
