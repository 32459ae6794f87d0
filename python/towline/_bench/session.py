"""What the driver and the responder say to each other around the timed loops.

The driver asks, in JSON, and the responder replies to each request with {} or {"error": text}:

    {"do": "hello", "protocol": 1}
    {"do": "case", "scenario": name, "size": bytes}
    {"do": "batch"}     Followed by the scenario's loop.
    {"do": "check"}
    {"do": "bye"}

Filling and checking lie between the loops, so every byte is checked and no check is timed.
"""

import json
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

import towline
from towline._bench.payload import Inbox, Payload
from towline._bench.scenarios import SCENARIOS, batch_count
from towline._cli import CommandError

PROTOCOL = 1
CONTROL = 0
CONTROL_BYTES = 4096
HELLO_SECONDS = 10.0

MAX_SIZE = 1 << 30
FEWEST_BATCHES = 5

NOT_A_BENCH = "the other side is not `towline bench`, or is another version of it"


@dataclass(frozen=True)
class Case:
    scenario: str
    size: int


@dataclass(frozen=True)
class Result:
    """Times are those of one message; the rates count both directions."""

    scenario: str
    size: int
    samples: int
    median_seconds: float
    p99_seconds: float
    messages_per_second: float
    bytes_per_second: float
    transports: list[tuple[str, str]]


class Buffers:
    """One side's arrays for one case."""

    def __init__(self, case: Case, *, driver: bool) -> None:
        self.scenario = SCENARIOS[case.scenario]
        forth = batch_count(case.size)
        back = forth if self.scenario.both_ways else 0
        self.out = Payload(int(driver), forth if driver else back, case.size)
        self.inbox = Inbox(int(not driver), back if driver else forth, case.size)

    def advance(self) -> None:
        self.out.advance()
        self.inbox.advance()


def say(peer: towline.Peer, **fields: object) -> None:
    peer.send(json.dumps(fields).encode(), tag=CONTROL).wait()


def hear(peer: towline.Peer, timeout: float | None = None) -> dict[str, Any]:
    text = bytearray(CONTROL_BYTES)
    try:
        size = peer.recv(text, tag=CONTROL, timeout=timeout).wait().size
        return dict(json.loads(text[:size]))
    except (towline.Timeout, towline.Truncated, TypeError, ValueError, RecursionError):
        raise CommandError(NOT_A_BENCH) from None


def ask(peer: towline.Peer, do: str, timeout: float | None = None, **fields: object) -> None:
    say(peer, do=do, **fields)
    if error := hear(peer, timeout).get("error"):
        raise CommandError(f"on the other side: {error}")


def greet(peer: towline.Peer) -> None:
    ask(peer, "hello", HELLO_SECONDS, protocol=PROTOCOL)


def dismiss(peer: towline.Peer) -> None:
    ask(peer, "bye")


def drive_batch(peer: towline.Peer, buffers: Buffers) -> list[float]:
    buffers.advance()
    ask(peer, "batch")
    samples = buffers.scenario.drive(peer, buffers.out.messages, buffers.inbox.messages)
    buffers.inbox.check()
    ask(peer, "check")
    return samples


def measure(peer: towline.Peer, case: Case, seconds: float) -> Result:
    """Runs batches for about `seconds`, after one that warms up."""
    ask(peer, "case", scenario=case.scenario, size=case.size)
    buffers = Buffers(case, driver=True)
    drive_batch(peer, buffers)
    batches: list[Any] = []
    end = perf_counter() + seconds
    while len(batches) < FEWEST_BATCHES or perf_counter() < end:
        batches.append(np.array(drive_batch(peer, buffers)))
    samples = np.concatenate(batches)
    rate = 1 / float(samples.mean())
    return Result(
        scenario=case.scenario,
        size=case.size,
        samples=len(samples),
        median_seconds=float(np.median(samples)),
        p99_seconds=float(np.percentile(samples, 99, method="higher")),
        messages_per_second=rate,
        bytes_per_second=rate * case.size,
        transports=list(peer.transports),
    )


def answer_requests(peer: towline.Peer) -> None:
    if hear(peer, HELLO_SECONDS) != {"do": "hello", "protocol": PROTOCOL}:
        raise CommandError(NOT_A_BENCH)
    say(peer)
    buffers = None
    while (request := hear(peer)) != {"do": "bye"}:
        match request:
            case {"do": "case", "scenario": str(name), "size": int(size)} if (
                name in SCENARIOS and 0 < size <= MAX_SIZE
            ):
                buffers = Buffers(Case(name, size), driver=False)
                say(peer)
            case {"do": "batch"} if buffers:
                buffers.advance()
                say(peer)
                buffers.scenario.answer(peer, buffers.out.messages, buffers.inbox.messages)
            case {"do": "check"} if buffers:
                buffers.inbox.check()
                say(peer)
            case _:
                raise CommandError(NOT_A_BENCH)
    say(peer)


def respond(peer: towline.Peer) -> None:
    """Answers one driver until it is done. A failure is told to the driver, and raised."""
    try:
        answer_requests(peer)
    except (CommandError, MemoryError) as error:
        say(peer, error=str(error) or type(error).__name__)
        raise
