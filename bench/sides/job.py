"""What compare.py asks of a pair of processes."""

from dataclasses import dataclass
from typing import Literal

# Seconds of silence before each message of the work "wake".
SILENCE = 0.01

# Seconds for which the work "idle" watches a node.
IDLE_SECONDS = 2.0


@dataclass(frozen=True)
class Job:
    """`work` names one of these loops, which every library writes in its own idiom.

    pingpong  Rank 0 sends and then receives; rank 1 receives and then sends.
    stream    Rank 0 sends one array again and again; rank 1 acknowledges the last.
    window    Rank 0 starts `in_flight` sends and waits for all, rank 1 as many receives; rank 1
              acknowledges each window.
    wake      Rank 0 sleeps for SILENCE and then sends; rank 1 is waiting in a receive.
    idle      Both wait, for IDLE_SECONDS, for a message that does not come.
    """

    work: Literal["pingpong", "stream", "window", "wake", "idle"]
    size: int = 8
    in_flight: int = 1
    idle_peers: int = 0
    other_receives: int = 0
    blocking: bool = False
    one_core: bool = False
