"""The rows of one-sided transfers."""

from collections.abc import Iterator
from dataclasses import replace

from sides.job import Job

from comparison.contenders import (
    Contender,
    Memcpy,
    Mooncake,
    Nixl,
    NixlLayer,
    NixlUntuned,
    OneRegistration,
    Route,
    Towline,
)
from comparison.line import KIB, Line, blocking
from comparison.rows.messages import LARGE

READ = Job("read", 16 * KIB, blocks=4096)
WRITE = replace(READ, work="write")


def engines(job: Job, route: Route) -> tuple[Contender, ...]:
    job = blocking(job)
    return Nixl(job, route=route), Nixl(job, "none", route=route), Mooncake(job, route=route)


def p12() -> Iterator[Line]:
    """4,096 scattered blocks of 16 KiB, read and written, against the faster of NIXL and Mooncake.

    The blocks lie at random places in two arrays of 128 MiB, and the owner's program sleeps. Each
    library gets the list of blocks made beforehand, in its own form, and one batch is in flight.
    The lines against memcpy (see P13) show the goal.

    NIXL posts one prepared request again and again, and polls. Only the owner has its progress
    thread: with one in the polling process too, it is half as fast. It runs with its default
    handling of lost peers, and with none. Mooncake uses batch_transfer_sync_read and _write on its
    TCP transport, with its queue made long enough for the batch.
    """
    for job in (READ, WRITE):
        yield Line(f"{job.work} 16 KiB", Towline(job), engines(job, "default"), 2.5)
        yield Line(f"{job.work} 16 KiB, goal", Towline(job), (Memcpy(blocking(READ)),), None, 1.0)


def p13() -> Iterator[Line]:
    """P12's reads from node.allocate memory, also with blocks of 512 B, against memcpy.

    The baseline is a C loop that calls memcpy for each of the same blocks, between two ordinary
    arrays of one process. With 512 B, the arrays have 4 MiB. towline reads into an ordinary array.
    """
    for label, job in (("16 KiB", READ), ("512 B", replace(READ, size=512))):
        ours = Towline(replace(job, allocated=True))
        yield Line(f"allocated, {label}", ours, (Memcpy(blocking(job)),), 0.9, 1.5)


def p14() -> Iterator[Line]:
    """P12 over TCP, against the faster of NIXL and Mooncake.

    towline has the settings of P5, and NIXL has UCX_TLS=tcp. The lines against towline's own
    stream of as many bytes (P6) show the goal.
    """
    for job, target in ((READ, 5), (WRITE, 2.5)):
        ours = Towline(job, route="tcp")
        yield Line(job.work, ours, engines(job, "tcp"), target)
        yield Line(f"{job.work}, goal", ours, (Towline(LARGE, route="tcp"),), None, 0.9)


def p15() -> Iterator[Line]:
    """An 8 B read of an ordinary array while its owner computes, against NIXL.

    The owner runs a Python loop, which holds the GIL and fills the core that all of its threads
    share. The figure is the mean time of a read. NIXL runs as in P12.
    """
    job = Job("peek")
    peers = (Nixl(blocking(job)), Nixl(blocking(job), "none"))
    yield Line("8 B read, owner busy", Towline(job), peers, 1.5, 5)


def p33() -> Iterator[Line]:
    """One program on NIXL's API that reads 4,096 blocks of 16 KiB from 16 registrations.

    It runs on towline's layer and on NIXL. As in an engine, each side has prepared one list of all
    its blocks, and each transfer has new indices and a notification: the time includes making the
    request, polling it and releasing it. The pools are those of P12. Over TCP both have
    UCX_TLS=tcp. NIXL runs as in P12, where the faster counts, and in the lines "NIXL's defaults"
    with its progress thread in both processes. The last lines cut the pools into 1,024
    registrations, against the layer with one.
    """
    job = Job("fetch", 16 * KIB, blocks=4096, registrations=16, blocking=True)
    routes: list[tuple[str, Route, int, int]] = [
        ("one host", "default", 2, 3),
        ("TCP", "tcp", 4, 7),
    ]
    for label, route, target, goal in routes:
        ours = NixlLayer(job, route=route)
        tuned = Nixl(job, route=route), Nixl(job, "none", route=route)
        yield Line(label, ours, tuned, target, goal)
        yield Line(
            f"{label}, NIXL's defaults", ours, (NixlUntuned(job, route=route),), target, goal
        )
    for label, route, _, _ in routes:
        ours = NixlLayer(replace(job, registrations=1024), route=route)
        one = OneRegistration(replace(job, registrations=1), route=route)
        yield Line(f"{label}, 1,024 registrations", ours, (one,), None)


ROWS = (p12, p13, p14, p15, p33)
