"""`with` and `async with`, for publishers and subscribers."""

import abc
import contextlib
from typing import Self

from towline import _core


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self, *, timeout: float | None = None) -> _core.Op[None]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.suppress(_core.Closed):  # A forked child has nothing to close.
            self.close().wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        with contextlib.suppress(_core.Closed):
            await self.close()
