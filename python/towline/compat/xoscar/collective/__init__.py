"""Collectives between the processes of pools."""

from . import xoscar_pygloo as xoscar_pygloo
from .core import (
    RankActor,
    allgather,
    allreduce,
    alltoall,
    broadcast,
    gather,
    init_process_group,
    new_group,
    reduce,
    reduce_scatter,
    scatter,
)

__all__ = [
    "RankActor",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "gather",
    "init_process_group",
    "new_group",
    "reduce",
    "reduce_scatter",
    "scatter",
]
