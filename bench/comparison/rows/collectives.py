"""The rows of collectives."""

from collections.abc import Iterator
from dataclasses import replace

from sides.job import COLLECTIVES, Job

from comparison.contenders import Gloo, Mpi4py, Towline, TowlineBackend
from comparison.line import KIB, MIB, Line, blocking


def p16() -> Iterator[Line]:
    """Allreduce of float32 between 2 ranks with wait(), 1 MiB and 64 MiB, against mpi4py.

    Both do it in place, and into a second array. Here and below, the figure is the slowest rank's
    mean time over calls that follow each other with no barrier, and the lines of a row share each
    round's processes. Sums in place overflow, so one more call, after the time, is checked.
    """
    for label, size, target, goal in (("1 MiB", MIB, 2, 4), ("64 MiB", 64 * MIB, 3.5, 5)):
        for form, in_place in (("in place", True), ("into out", False)):
            job = Job("allreduce", size, in_place=in_place, blocking=True)
            yield Line(f"allreduce {label}, {form}", Towline(job), (Mpi4py(job),), target, goal)


def p17() -> Iterator[Line]:
    """Allreduce of 8 B between 2 ranks, in place, against mpi4py."""
    job = Job("allreduce", in_place=True)
    peers = (Mpi4py(blocking(job)),)
    yield Line("allreduce 8 B, await", Towline(job), peers, 1.0, 1.5)
    yield Line("allreduce 8 B, wait()", Towline(blocking(job)), peers, 1.0, 1.5)


def p18() -> Iterator[Line]:
    """Each collective at 1 MiB, over TCP and with 4 ranks on 2 cores, against Gloo and mpi4py.

    1 MiB is a rank's largest array. Reduce and allreduce work in place, as Gloo's must. Over TCP
    there are 2 ranks, with the settings of P5. With 4 ranks, the even ones share a core and the odd
    ones the other; Open MPI yields when idle, as it does when it knows that cores are short.
    """
    for place, ranks, route in (("TCP", 2, "tcp"), ("4 ranks", 4, "default")):
        for work in COLLECTIVES:
            job = Job(work, MIB, ranks=ranks, in_place=work.endswith("reduce"))
            peers = (Mpi4py(blocking(job), route=route), Gloo(blocking(job), route=route))
            target = 1.15 if route == "tcp" else 1.0
            yield Line(f"{place}: {work}", Towline(job, route=route), peers, target, 1.5)


def p19() -> Iterator[Line]:
    """torch.distributed on the backend "towline", against Gloo: all_reduce, and a DDP step.

    One program runs on both, with 2 ranks and one thread of torch each. The step is SGD on four
    linear layers of 1024 by 1024 (16 MiB of gradients), with 64 samples a rank.
    """
    job = Job("allreduce", in_place=True, blocking=True)
    for label, size in (("8 B", 8), ("16 KiB", 16 * KIB), ("1 MiB", MIB), ("64 MiB", 64 * MIB)):
        sized = replace(job, size=size)
        yield Line(f"all_reduce {label}", TowlineBackend(sized), (Gloo(sized),), 2, 4)
    job = Job("train", blocking=True)
    yield Line("DDP step", TowlineBackend(job), (Gloo(job),), 1.05, 1.3)


ROWS = (p16, p17, p18, p19)
