"""What the driver and the responder say to each other around the timed loops.

The driver asks, in JSON, and the responder replies to each request with {} or {"error": text}:

    {"do": "hello", "protocol": 1}
    {"do": "case", "scenario": name, "size": bytes, "device": "cpu" or "cuda"}
                        Its reply is {"port": number}.
    {"do": "batch"}     Followed by the scenario's loop.
    {"do": "check"}
    {"do": "bye"}

Filling and checking lie between the loops, so every byte is checked and no check is timed.
"""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

import towline
from towline._bench.scenarios import SCENARIOS
from towline._bench.trial import Link, Trial
from towline._cli import CommandError

PROTOCOL = 1
CONTROL = 0
CONTROL_BYTES = 4096
HELLO_SECONDS = 10.0

DEVICES = ("cpu", "cuda")
MAX_SIZE = 1 << 30
GPU_PATHS = ("staged", "ipc", "direct")
FEWEST_BATCHES = 5

NOT_A_BENCH = "the other side is not `towline bench`, or is another version of it"


@dataclass(frozen=True)
class Case:
    scenario: str
    size: int
    device: str = "cpu"

    def trial(self, link: Link, *, driver: bool) -> Trial:
        return SCENARIOS[self.scenario].trial(link, self.size, driver, self.device == "cuda")


@dataclass(frozen=True)
class Result:
    """A "message" is also a transfer of blocks, a collective, or a call with its reply."""

    scenario: str
    size: int
    samples: int
    median_seconds: float
    p99_seconds: float
    messages_per_second: float
    bytes_per_second: float
    transports: list[tuple[str, str]]


def say(peer: towline.Peer, **fields: object) -> None:
    peer.send(json.dumps(fields).encode(), tag=CONTROL).wait()


def hear(peer: towline.Peer, timeout: float | None = None) -> dict[str, Any]:
    text = bytearray(CONTROL_BYTES)
    try:
        size = peer.recv(text, tag=CONTROL, timeout=timeout).wait().size
        return dict(json.loads(text[:size]))
    except (towline.Timeout, towline.Truncated, TypeError, ValueError, RecursionError):
        raise CommandError(NOT_A_BENCH) from None


def ask(
    peer: towline.Peer, do: str, timeout: float | None = None, **fields: object
) -> dict[str, Any]:
    say(peer, do=do, **fields)
    reply = hear(peer, timeout)
    if error := reply.get("error"):
        raise CommandError(f"on the other side: {error}")
    return reply


def handshake(peer: towline.Peer) -> None:
    ask(peer, "hello", HELLO_SECONDS, protocol=PROTOCOL)


def finish(peer: towline.Peer) -> None:
    ask(peer, "bye")


def drive_batch(trial: Trial) -> list[float]:
    trial.advance()
    ask(trial.peer, "batch")
    samples = trial.drive()
    trial.check()
    ask(trial.peer, "check")
    return samples


def measure(link: Link, case: Case, seconds: float) -> Result:
    """Runs batches for about `seconds`, after one that warms up."""
    batches: list[Any] = []
    with case.trial(link, driver=True) as trial:
        trial.prepare()
        port = ask(link.peer, "case", **dataclasses.asdict(case)).get("port")
        if not isinstance(port, int):
            raise CommandError(NOT_A_BENCH)
        trial.meet(port)
        node = trial.moving_node()
        before = node.stats()
        drive_batch(trial)
        end = perf_counter() + seconds
        while len(batches) < FEWEST_BATCHES or perf_counter() < end:
            batches.append(np.array(drive_batch(trial)))
    samples = np.concatenate(batches)
    transports = list(link.peer.transports)
    if case.device == "cuda":
        after = node.stats()
        moved = {
            path: after[f"gpu_{path}_bytes"] - before[f"gpu_{path}_bytes"] for path in GPU_PATHS
        }
        transports.append(("cuda", max(moved, key=moved.__getitem__)))
    rate = 1 / float(samples.mean())
    return Result(
        scenario=case.scenario,
        size=case.size,
        samples=len(samples),
        median_seconds=float(np.median(samples)),
        p99_seconds=float(np.percentile(samples, 99, method="higher")),
        messages_per_second=rate,
        bytes_per_second=rate * case.size,
        transports=transports,
    )


def answer_requests(link: Link, current: contextlib.ExitStack) -> None:
    peer = link.peer
    if hear(peer, HELLO_SECONDS) != {"do": "hello", "protocol": PROTOCOL}:
        raise CommandError(NOT_A_BENCH)
    say(peer)
    trial = None
    while (request := hear(peer)) != {"do": "bye"}:
        device = request.get("device", "cpu")
        match request:
            case {"do": "case", "scenario": str(name), "size": int(size)} if (
                name in SCENARIOS and 0 < size <= MAX_SIZE and device in DEVICES
            ):
                current.close()
                trial = current.enter_context(Case(name, size, device).trial(link, driver=False))
                say(peer, port=(port := trial.prepare()))
                trial.meet(port)
            case {"do": "batch"} if trial:
                trial.advance()
                say(peer)
                trial.answer()
            case {"do": "check"} if trial:
                trial.check()
                say(peer)
            case _:
                raise CommandError(NOT_A_BENCH)
    current.close()
    say(peer)


def respond(link: Link) -> None:
    """Answers one driver until it is done. A failure is told to the driver, and raised."""
    try:
        with contextlib.ExitStack() as current:
            answer_requests(link, current)
    except (CommandError, MemoryError, towline.Unsupported) as error:
        say(link.peer, error=str(error) or type(error).__name__)
        raise
