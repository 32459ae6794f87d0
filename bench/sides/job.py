"""What compare.py asks of the processes of one measurement."""

from dataclasses import dataclass

# Seconds of silence before each message of the work "wake".
SILENCE = 0.01

# Seconds for which the work "idle" watches a node.
IDLE_SECONDS = 2.0

COLLECTIVES = (
    "allreduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "allgather",
    "gather",
    "scatter",
    "all_to_all",
)

# Each area's package describes its works, which every library writes in its own idiom.
WORKS = {
    "messages": ("pingpong", "stream", "window", "wake", "idle", "connect", "posted"),
    "fairness": ("read_beside", "reply_beside"),
    "regions": ("read", "write", "peek"),
    "caches": ("fetch",),
    "collectives": (*COLLECTIVES, "train"),
    "gpu": ("within", "upload", "download", "blocks"),
    "actors": ("call", "calls", "hand"),
    "tensors": ("tensors",),
    "engines": ("transpose", "swap", "warm_swap", "weights"),
    "weights": ("sync", "publish", "fan_out", "delta"),
}


@dataclass(frozen=True)
class Job:
    work: str
    size: int = 8
    in_flight: int = 1
    idle_peers: int = 0
    other_receives: int = 0
    blocks: int = 1
    registrations: int = 1
    allocated: bool = False  # The region, or what is sent, is memory that the library handed out.
    in_place: bool = False
    ranks: int = 2
    blocking: bool = False
    one_core: bool = False
    sweep: bool = False  # One of many sizes, which share their processes.

    @property
    def area(self) -> str:
        return next(area for area, works in WORKS.items() if self.work in works)

    @property
    def operations(self) -> int:
        """How many of them one repeat counts as."""
        return 2 if self.work in ("pingpong", "posted") else self.in_flight
