"""The bytes of a batch, and the proof that they arrived."""

import numpy as np
from numpy.typing import NDArray

from towline._cli import CommandError

Bytes = NDArray[np.uint8]


class Corrupt(CommandError):
    """What was received is not what was sent."""


class Payload:
    """`count` messages of `size` bytes, which both sides can compute from `seed`.

    The bytes are random, so that a misplaced piece shows, and every one of them changes from one
    batch to the next, so that a piece which was not delivered shows too.
    """

    def __init__(self, seed: int, count: int, size: int) -> None:
        # Unlike NumPy's distributions, the raw stream is the same in every version.
        words = np.random.PCG64(seed).random_raw(-(-count * size // 8)).astype("<u8", copy=False)
        self.array: Bytes = words.view(np.uint8)[: count * size].reshape(count, size)
        self.messages: list[Bytes] = list(self.array)

    def advance(self) -> None:
        self.array += 1


class Inbox:
    """Room for the other side's payload. It starts as if the batch before the first had come."""

    def __init__(self, seed: int, count: int, size: int) -> None:
        self._expected = Payload(seed, count, size)
        self._array = self._expected.array.copy()
        self.messages: list[Bytes] = list(self._array)

    def advance(self) -> None:
        self._expected.advance()

    def check(self) -> None:
        wrong = self._array != self._expected.array
        if wrong.any():
            message, offset = divmod(int(wrong.argmax()), wrong.shape[1])
            raise Corrupt(
                f"{np.count_nonzero(wrong)} of {wrong.size} bytes arrived wrong, the first at "
                f"offset {offset} of message {message}. Please report this as a bug in towline."
            )
