"""The rows of towline.weights."""

from collections.abc import Iterator

from sides.job import Job

from comparison.contenders import Gloo, Memcpy, Safetensors, Towline
from comparison.line import MIB, Line

SYNC = Job("sync", 1024 * MIB, blocking=True)


def p35() -> Iterator[Line]:
    """1 GiB of weights in 300 tensors, from a trainer's tensors to a replica's.

    towline's time runs from the call of publish() to the end of a pull that was waiting. Gloo
    broadcasts each tensor in place, and so holds the trainer to the end. safetensors writes a file
    in /dev/shm, which the replica maps and copies from.
    """
    yield Line("1 GiB of weights, shm", Towline(SYNC), (Gloo(SYNC), Safetensors(SYNC)), 2, 3)
    peers = (Gloo(SYNC, route="tcp"),)
    yield Line("1 GiB of weights, TCP", Towline(SYNC, route="tcp"), peers, 1.2, 1.6)


def p36() -> Iterator[Line]:
    """How long publish() holds the trainer with P35's weights, against one memcpy of them.

    The trainer has one core, so publish() copies on one thread.
    """
    job = Job("publish", SYNC.size, ranks=1, blocking=True)
    yield Line("publish 1 GiB", Towline(job), (Memcpy(job),), 0.8, 1.5)


def p37() -> Iterator[Line]:
    """The bytes that a trainer's host sends for a version, as a multiple of its 256 MiB of weights.

    In the first line, 8 replicas on 8 hosts pull at once. In the second, one replica pulls with
    delta=True, after a random 1% of the elements have changed. Headers and the store are counted.
    """
    for label, work, ranks, bounds in (
        ("sent to 8 replicas", "fan_out", 9, (2, 1)),
        ("sent for a delta of 1%", "delta", 2, (0.05, 0.03)),
    ):
        job = Job(work, 256 * MIB, ranks=ranks, blocking=True)
        yield Line(label, Towline(job, route="tcp"), (), *bounds, metric="byte_share")


ROWS = (p35, p36, p37)
