"""The timed loops. Each takes one batch of messages, which have an array each."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import towline
from towline._bench.payload import Bytes

KIB = 1 << 10
MIB = 1 << 20

DATA = 1
ACK = 2

WINDOW = 64

# A batch is as many messages as fit both limits, or one.
BATCH_MESSAGES = 1024
BATCH_BYTES = 8 * MIB

Messages = list[Bytes]


def drive_pingpong(peer: towline.Peer, outs: Messages, intos: Messages) -> list[float]:
    samples = []
    for out, into in zip(outs, intos, strict=True):
        start = perf_counter()
        peer.send(out, tag=DATA).wait()
        peer.recv(into, tag=DATA).wait()
        samples.append((perf_counter() - start) / 2)
    return samples


def answer_pingpong(peer: towline.Peer, outs: Messages, intos: Messages) -> None:
    for out, into in zip(outs, intos, strict=True):
        peer.recv(into, tag=DATA).wait()
        peer.send(out, tag=DATA).wait()


def windows(messages: Messages) -> list[Messages]:
    return [messages[first : first + WINDOW] for first in range(0, len(messages), WINDOW)]


def drive_windows(peer: towline.Peer, outs: Messages, intos: Messages) -> list[float]:
    samples = []
    for window in windows(outs):
        start = perf_counter()
        towline.gather([peer.send(out, tag=DATA) for out in window]).wait()
        peer.recv(tag=ACK).wait()
        samples.append((perf_counter() - start) / len(window))
    return samples


def answer_windows(peer: towline.Peer, outs: Messages, intos: Messages) -> None:
    for window in windows(intos):
        towline.gather([peer.recv(into, tag=DATA) for into in window]).wait()
        peer.send(b"", tag=ACK).wait()


def drive_arrays(peer: towline.Peer, outs: Messages, intos: Messages) -> list[float]:
    samples = []
    for out in outs:
        start = perf_counter()
        peer.send(out, tag=DATA).wait()
        peer.recv(tag=ACK).wait()  # A send may end while its bytes are still on their way.
        samples.append(perf_counter() - start)
    return samples


def answer_arrays(peer: towline.Peer, outs: Messages, intos: Messages) -> None:
    for into in intos:
        peer.recv(into, tag=DATA).wait()
        peer.send(b"", tag=ACK).wait()


def drive_duplex(peer: towline.Peer, outs: Messages, intos: Messages) -> list[float]:
    samples = []
    for out, into in zip(outs, intos, strict=True):
        start = perf_counter()
        towline.gather([peer.recv(into, tag=DATA), peer.send(out, tag=DATA)]).wait()
        peer.recv(tag=ACK).wait()
        samples.append((perf_counter() - start) / 2)
    return samples


def answer_duplex(peer: towline.Peer, outs: Messages, intos: Messages) -> None:
    for out, into in zip(outs, intos, strict=True):
        towline.gather([peer.recv(into, tag=DATA), peer.send(out, tag=DATA)]).wait()
        peer.send(b"", tag=ACK).wait()


@dataclass(frozen=True)
class Scenario:
    """`drive` returns samples: the seconds of one step, over the messages that it moved."""

    summary: str
    sizes: tuple[int, ...]
    both_ways: bool
    drive: Callable[[towline.Peer, Messages, Messages], list[float]]
    answer: Callable[[towline.Peer, Messages, Messages], None]


SCENARIOS = {
    "pingpong": Scenario(
        "a message there, then one back", (8, KIB, 64 * KIB), True, drive_pingpong, answer_pingpong
    ),
    "small-messages": Scenario(
        f"up to {WINDOW} messages in flight",
        (8, KIB, 16 * KIB),
        False,
        drive_windows,
        answer_windows,
    ),
    "large-array": Scenario(
        "one array at a time", (MIB, 16 * MIB, 64 * MIB), False, drive_arrays, answer_arrays
    ),
    "duplex": Scenario(
        "an array each way at once", (MIB, 16 * MIB), True, drive_duplex, answer_duplex
    ),
}


def batch_count(size: int) -> int:
    return max(1, min(BATCH_MESSAGES, BATCH_BYTES // size))
