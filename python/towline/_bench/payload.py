"""The bytes of a batch, and the proof that they arrived."""

import numpy as np
from numpy.typing import NDArray

from towline._cli import CommandError

Bytes = NDArray[np.uint8]


class Corrupt(CommandError):
    """What was received is not what was sent."""


def random_bytes(seed: int, count: int, size: int) -> Bytes:
    """`count` messages of `size` bytes, which both sides can compute. A misplaced piece shows."""
    # Unlike NumPy's distributions, the raw stream is the same in every version.
    words = np.random.PCG64(seed).random_raw(-(-count * size // 8)).astype("<u8", copy=False)
    return words.view(np.uint8)[: count * size].reshape(count, size)


class Inbox:
    """Room for a batch. It starts as if the batch before the first had come, with `expected`.

    Every byte grows by `step` from one batch to the next, so a piece that was not delivered shows.
    """

    def __init__(self, expected: Bytes, step: int = 1) -> None:
        self._expected, self._step = expected, step
        self.array = expected.copy()

    def advance(self) -> None:
        self._expected += self._step

    def check(self) -> None:
        wrong = self.array != self._expected
        if wrong.any():
            message, offset = divmod(int(wrong.argmax()), wrong.shape[1])
            raise Corrupt(
                f"{np.count_nonzero(wrong)} of {wrong.size} bytes arrived wrong, the first at "
                f"offset {offset} of message {message}. Please report this as a bug in towline."
            )
