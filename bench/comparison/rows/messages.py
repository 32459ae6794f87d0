"""The rows of messages."""

from collections.abc import Iterator
from dataclasses import replace

from sides.job import Job

from comparison.contenders import (
    Encrypted,
    Mpi4py,
    Perftest,
    Pyzmq,
    Route,
    Starway,
    StarwayLayer,
    StarwayOnWheel,
    Towline,
    TowlineC,
    UcpLayer,
    UcxPy,
    Unencrypted,
)
from comparison.line import KIB, MIB, Line, blocking

PINGPONG = Job("pingpong")
LARGE = Job("stream", 64 * MIB)


def p1() -> Iterator[Line]:
    """8 B ping-pong from Python, against mpi4py's blocking Send and Recv.

    The figure is the mean time of one way: the whole loop's time over twice its round trips.
    Here and below, mpi4py gets (array, MPI.BYTE) pairs made beforehand, which is its faster form.
    """
    peers = (Mpi4py(blocking(PINGPONG)),)
    yield Line("8 B ping-pong, await", Towline(PINGPONG), peers, 1.8, 3)
    yield Line("8 B ping-pong, wait()", Towline(blocking(PINGPONG)), peers, 1.8, 3)


def p2() -> Iterator[Line]:
    """8 B ping-pong from C, against `ucx_perftest -t tag_lat`, the system's or the wheel's.

    Both figures are the mean time of one way over the whole run (ucx_perftest's "overall"), and
    both loops read the clock once a round trip. towline's is linked to the shared library, waits
    with tow_op_wait() and checks every echo.
    """
    peers = (Perftest(PINGPONG, "system"), Perftest(PINGPONG, "wheel"))
    yield Line("8 B ping-pong, C", TowlineC(PINGPONG), peers, 0.8, 1.0)


def p3() -> Iterator[Line]:
    """1 KiB messages, 64 in flight, against mpi4py.

    Each side starts 64 operations on 64 arrays and waits for all: with towline.gather, or with
    Isend, Irecv and Waitall. The receiver acknowledges each window, within the time.
    """
    job = Job("window", KIB, in_flight=64)
    yield Line("1 KiB, 64 in flight", Towline(job), (Mpi4py(blocking(job)),), 2, 4)


def p4() -> Iterator[Line]:
    """A stream of 1 MiB or 64 MiB arrays, against the fastest of mpi4py, ucx_perftest and Starway.

    One array is sent again and again into one array, a message at a time; the time ends when the
    last is acknowledged. `ucx_perftest -t tag_bw` keeps its default of many messages in flight.
    Starway spins a thread per object, which here shares its process's core.
    """
    for label, job, target, goal in (
        ("1 MiB", Job("stream", MIB), 1.7, 2.5),
        ("64 MiB", LARGE, 1.5, 1.9),
    ):
        perftests = (Perftest(job, "system"), Perftest(job, "wheel"))
        peers = (Mpi4py(blocking(job)), *perftests, Starway(job))
        yield Line(f"{label} stream", Towline(job), peers, target, goal)


def over_tcp(label: str, job: Job, target: float, goal: float) -> Iterator[Line]:
    peers = (Mpi4py(blocking(job), route="tcp"),)
    yield Line(label, Towline(job, route="tcp"), peers, target, goal)


def p5() -> Iterator[Line]:
    """P1's await line over TCP, against mpi4py on Open MPI's own TCP transport.

    Each rank has a network namespace of its own. A veth pair joins them, and its routes lock one
    congestion control. towline has TOWLINE_TRANSPORTS=tcp. Open MPI has pml=ob1 and btl=tcp,self.
    """
    yield from over_tcp("8 B, TCP", PINGPONG, 1.7, 2.1)


def p6() -> Iterator[Line]:
    """P4's 64 MiB stream over TCP, with the settings of P5."""
    yield from over_tcp("64 MiB, TCP", LARGE, 1.3, 1.6)


def p7() -> Iterator[Line]:
    """Ten idle peers: their cost in CPU, and a message after 10 ms of silence, against pyzmq.

    The share is the CPU time of all threads of the busier process, over two seconds in which it
    awaits a receive. The latency runs from just before the send to just after the receive, on the
    host's monotonic clock; a round's figure is the median of its messages. pyzmq has ten idle
    connections too. Await against blocking pyzmq has no target: only one side runs an event loop.
    """
    yield Line("idle CPU", Towline(Job("idle", idle_peers=10)), (), 0.005, metric="cpu_share")
    job = Job("wake", idle_peers=10)
    yield Line("after silence, await", Towline(job), (Pyzmq(job),), 1.0, 1.5)
    yield Line("after silence, wait()", Towline(blocking(job)), (Pyzmq(blocking(job)),), 1.0, 1.5)
    yield Line("after silence, await", Towline(job), (Pyzmq(blocking(job)),), None)


def p8() -> Iterator[Line]:
    """P1 with both processes pinned to one core, against blocking pyzmq."""
    job = replace(PINGPONG, one_core=True)
    peers = (Pyzmq(blocking(job)),)
    yield Line("one core, await", Towline(job), peers, 2, 5)
    yield Line("one core, wait()", Towline(blocking(job)), peers, 2, 5)


def p9() -> Iterator[Line]:
    """P1's await line with 200 idle peers and 10,000 other receives, against itself without them.

    Both processes carry all of them. The receives have distinct tags; a third are on the busy
    peer, a third on the node and a third on the idle peers. Memory is the larger growth of the two
    resident sets, shared pages included, while the peers connect and pass 1 MiB each way.
    """
    crowded = Towline(replace(PINGPONG, idle_peers=200, other_receives=10_000))
    yield Line("ping-pong in a crowd", crowded, (Towline(PINGPONG),), 0.7, 0.9)
    yield Line("memory a peer", crowded, (), MIB, metric="peer_bytes")


def p10() -> Iterator[Line]:
    """P4's 64 MiB stream with copies across processes forbidden, against mpi4py likewise.

    towline has TOWLINE_SINGLE_COPY=off, and its counters must show no such copy. Open MPI has its
    shared-memory transport and no single-copy component (smsc).
    """
    peers = (Mpi4py(blocking(LARGE), route="no single copy"),)
    yield Line("64 MiB, no single copy", Towline(LARGE, route="no single copy"), peers, 1.0, 1.5)


# The work of P1, P3 and P4, with the target and the goal of a layer.
THROUGH_A_LAYER = (
    ("8 B ping-pong", PINGPONG, 3, 10),
    ("1 KiB, 64 at once", Job("window", KIB, in_flight=64), 3, 10),
    ("1 MiB stream", Job("stream", MIB), 1.2, 2),
    ("64 MiB stream", LARGE, 1.2, 2),
)


def p11() -> Iterator[Line]:
    """P1, P3 and P4 through the compatibility layers, against the real libraries.

    One program runs on the real library and under `towline compat`; it waits for a window with
    asyncio.gather. Starway connects by a worker address, which lets it use shared memory, and runs
    with the system's UCX and with the wheel's. It spins a thread per object, which here shares its
    process's core: with cores to spare, it is much faster than it is here.

    UCX-Py connects by host and port, and is measured only where somebody has installed it among
    the peers. Lines without a target set the ucp layer beside other users of UCX.
    """
    for label, job, target, goal in THROUGH_A_LAYER:
        peers = (Starway(job), StarwayOnWheel(job))
        yield Line(f"starway {label}", StarwayLayer(job), peers, target, goal)
        yield Line(f"ucp {label}", UcpLayer(job), (UcxPy(job),), target, goal)
        if job.work == "stream":
            peers += (Perftest(job, "system"), Perftest(job, "wheel"))
        yield Line(f"ucp {label}", UcpLayer(job), peers, None)


def size_label(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}" + (f" + {size % unit}" if size % unit else "")


def sweep(route: Route, target: float, goal: float) -> Iterator[Line]:
    powers = [1 << shift for shift in range(3, 25)]
    just_past = [size + 1 for size in powers if KIB <= size < 16 * MIB]
    for size in sorted([*powers, *just_past, 48 * KIB, 96 * KIB]):
        job = replace(PINGPONG, size=size, sweep=True)
        peers = (Mpi4py(blocking(job), route=route),)
        yield Line(size_label(size), Towline(job, route=route), peers, target, goal)


def p26() -> Iterator[Line]:
    """Ping-pong over TCP at every size from 8 B to 16 MiB, against mpi4py; the worst counts.

    The sizes are the powers of two, 48 KiB and 96 KiB. From 1 KiB on, they also include one byte
    more than each power, since that is where libraries change their protocol. All sizes share each
    round's processes. The settings are those of P5.
    """
    yield from sweep("tcp", 1.1, 1.5)


def p27() -> Iterator[Line]:
    """1 KiB and 64 B messages over TCP, 64 in flight, against blocking pyzmq.

    The work is that of P3, with the settings of P5. pyzmq queues each send for its I/O thread, and
    receives into the arrays one by one.
    """
    for size in (KIB, 64):
        job = Job("window", size, in_flight=64)
        peers = (Pyzmq(blocking(job), route="tcp"),)
        yield Line(f"{size_label(size)}, 64 in flight", Towline(job, route="tcp"), peers, 2, 5)


def p28() -> Iterator[Line]:
    """An 8 B ping-pong and a 64 MiB stream with `encrypt=True`, against the same without.

    The settings are those of P5.
    """
    lines = ("8 B ping-pong", PINGPONG, 0.7, 0.85), ("64 MiB stream", LARGE, 0.45, 0.6)
    for label, job, target, goal in lines:
        peers = (Unencrypted(job, route="tcp"),)
        yield Line(f"{label}, encrypted", Encrypted(job, route="tcp"), peers, target, goal)


def p29() -> Iterator[Line]:
    """The time and the memory of a new peer over TCP.

    Two nodes that are already connected make 100 more connections, one after another, and pass 8 B
    each way on each. Memory is the growth of both resident sets together, so both ends count.
    """
    ours = Towline(Job("connect", blocking=True), route="tcp")
    yield Line("a new peer, time", ours, (), 1e-3, 0.3e-3)
    yield Line("a new peer, memory", ours, (), 100 * KIB, 32 * KIB, metric="peer_bytes")


def p30() -> Iterator[Line]:
    """P4's 64 MiB stream out of `node.allocate` memory, against mpi4py with ordinary arrays."""
    ours = Towline(replace(LARGE, allocated=True))
    yield Line("64 MiB stream, allocated", ours, (Mpi4py(blocking(LARGE)),), 2.0, 2.5)


def p31() -> Iterator[Line]:
    """P26 on one host, with default settings."""
    yield from sweep("default", 1.3, 1.8)


def p32() -> Iterator[Line]:
    """A 64 KiB read or reply beside a 512 MiB message to the same peer, on each link.

    The 64 KiB travel in the message's direction, and are asked for when a tenth of its time has
    passed. The figure is their time as a share of the message's, and the median of a round.
    """
    routes: dict[str, Route] = {"shm": "default", "ring": "no single copy", "TCP": "tcp"}
    for link, route in routes.items():
        for what in ("read", "reply"):
            ours = Towline(Job(f"{what}_beside", 512 * MIB, blocking=True), route=route)
            yield Line(f"{link}: 64 KiB {what}", ours, (), 0.05, 0.01, metric="time_share")


def p38() -> Iterator[Line]:
    """The ucp layer's low-level ping-pong with 20,000 receives posted, against itself with 200.

    Both processes post them, with distinct tags that no message has, and poll with progress().
    """
    few, many = (UcpLayer(Job("posted", other_receives=n, blocking=True)) for n in (200, 20_000))
    yield Line("ucp, 20,000 receives", many, (few,), 0.8, 1.0)


ROWS = (p1, p2, p3, p4, p5, p6, p7, p8, p9, p10, p11, p26, p27, p28, p29, p30, p31, p32, p38)
