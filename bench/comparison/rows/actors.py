"""The rows of actors."""

from collections.abc import Iterator

from sides.job import Job

from comparison.contenders import Ray, Towline, Xoscar
from comparison.line import MIB, Line, blocking


def against_both(label: str, job: Job, target: float, goal: float) -> Line:
    return Line(label, Towline(job), (Xoscar(job), Ray(blocking(job))), target, goal)


def p20() -> Iterator[Line]:
    """An actor call's round trip, against the faster of xoscar and Ray.

    A plain method adds an integer and returns the sum. The caller has one core and the actor's
    process the other; Ray's helper processes may use both. The callers run asyncio's own loop, and
    Ray's blocks in ray.get. xoscar's actor runs on uvloop, as it does by default.
    """
    yield against_both("actor call", Job("call", ranks=1), 30, 100)


def p21() -> Iterator[Line]:
    """P20's calls, 200 in flight, against the faster of xoscar and Ray.

    towline and xoscar wait for them with asyncio.gather, and Ray with one ray.get.
    """
    yield against_both("200 calls in flight", Job("calls", in_flight=200, ranks=1), 20, 60)


def p22() -> Iterator[Line]:
    """An actor call whose argument is a 64 MiB array, against the faster of Ray and xoscar.

    The array is passed by value in each call, and the actor returns an integer without reading it,
    so Ray copies it once, into its object store. The actor keeps the last one for the check.
    """
    yield against_both("call with 64 MiB", Job("hand", 64 * MIB, ranks=1), 5, 12)


ROWS = (p20, p21, p22)
