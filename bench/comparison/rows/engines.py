"""The rows of engines that run with and without towline."""

from collections.abc import Iterator

from sides.job import Job

from comparison.contenders import OnDask, OnRay, RayOnNixl
from comparison.line import KIB, MIB, Line


def p24() -> Iterator[Line]:
    """Dask's (x + x.T).sum() of 2 GiB on two workers, over towline:// against tcp://.

    A LocalCluster with one thread a worker. x holds float64 in Dask's own chunks, of 128 MiB. Each
    worker has half of its rows beforehand. Every repeat has a new x: Dask keeps the chunks that it
    has fetched, so a second sum would move nothing. The time includes the arithmetic, which the
    second line leaves out: there each worker only fetches the other's half.

    A hypervisor may take back free pages, and the first touch of those can take longer than the
    transfers. In the third line, the client touches and frees 3 GiB just before the time starts.
    """
    for label, work, target in [
        ("Dask transpose, 2 GiB", "transpose", None),
        ("only fetching, 2 GiB", "swap", 2),
        ("the same, free pages touched", "warm_swap", None),
    ]:
        job = Job(work, 2048 * MIB, ranks=1, blocking=True)
        yield Line(label, OnDask(job, "towline"), (OnDask(job, "tcp"),), target)


def p25() -> Iterator[Line]:
    """256 MiB of weights from one Ray actor to another, against Ray's object store.

    Sixteen arrays go from the trainer's memory into the replica's own. With towline the trainer
    writes to the replica's region. With Ray the trainer returns them, and the replica copies them
    out of the store. In the second line the replica reads the trainer's region instead. In the
    third, Ray's replica keeps read-only views of the store, which it has not yet touched when the
    time ends.
    """
    job = Job("weights", 256 * MIB, ranks=1, blocking=True)
    ours = OnRay(job, "towline")
    yield Line("Ray weights, 256 MiB", ours, (OnRay(job, "load"),), 3, 6)
    yield Line("the replica pulls", OnRay(job, "towline, pulling"), (OnRay(job, "load"),), None)
    yield Line("the peer keeps views", ours, (OnRay(job, "view"),), None)


def p34() -> Iterator[Line]:
    """Ray's tensor transport "towline", against the faster of Ray's store and its "nixl".

    One actor returns the tensors, and another takes them as an argument, and so gets new ones that
    it may write. The views lie at random in one tensor of twice their size. The store carries them
    as NumPy arrays, which is its quickest way, and the receiver copies them out.
    """
    for label, size, count, target, goal in (
        ("Ray, one 256 MiB tensor", 256 * MIB, 1, 2, 4),
        ("10,000 views of 16 KiB", 10_000 * 16 * KIB, 10_000, 3, 10),
    ):
        job = Job("tensors", size, blocks=count, ranks=1, blocking=True)
        yield Line(
            label, OnRay(job, "towline"), (OnRay(job, "store"), RayOnNixl(job)), target, goal
        )


ROWS = (p24, p25, p34)
