"""mpi4py, with the blocking calls that take buffers, and their types named."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from sides.collectives import CollectiveSide
from sides.common import main

WORLD = MPI.COMM_WORLD

CALLS = {
    "allreduce": WORLD.Allreduce,
    "reduce": WORLD.Reduce,
    "reduce_scatter": WORLD.Reduce_scatter_block,
    "allgather": WORLD.Allgather,
    "gather": WORLD.Gather,
    "scatter": WORLD.Scatter,
    "all_to_all": WORLD.Alltoall,
}


class Blocking(CollectiveSide):
    def bind(self) -> Callable[[], Any]:
        work, data, out = self.job.work, (self.data, MPI.FLOAT), (self.out, MPI.FLOAT)
        if work == "broadcast":
            return partial(WORLD.Bcast, data)
        if work == "reduce" and self.rank:
            return partial(WORLD.Reduce, data, None)
        return partial(CALLS[work], MPI.IN_PLACE if self.job.in_place else data, out)

    def close(self) -> dict[str, Any]:
        MPI.Finalize()
        return {}


if __name__ == "__main__":
    main(Blocking, None)
