"""The actor's side of a stream. Each step is a call, so the reader sets the pace."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from towline._core import Op, Peer
from towline.actors._slot import Invocation, Slot


class Stream:
    """Lasts until it ends, fails or is closed, or its reader's process or its actor goes."""

    def __init__(self, slot: Slot, peer: Peer, serial: int, name: str, *arguments: Any) -> None:
        self.name = name
        self.exclusive = slot.look_up(name)
        self._method: Callable[..., Any] = getattr(slot.actor, name)
        self._slot, self._key, self._arguments = slot, (peer, serial), arguments
        self._items: Any = None
        self._busy = asyncio.Lock()  # A close may overtake the cancel of a concurrent step.
        self._reader_gone = peer.closed()
        self._reader_gone.add_done_callback(self._on_reader_gone)
        slot.streams[self._key] = self

    async def _open(self) -> Any:
        args, kwargs = self._arguments
        self._arguments = ()
        items = self._method(*args, **kwargs)
        if inspect.iscoroutine(items):
            items = await items
        if isinstance(items, AsyncIterable):
            return aiter(items)
        if isinstance(items, Iterable):
            return iter(items)
        raise TypeError(f"{self.name}() gave a {type(items).__name__}: to stream, it must yield")

    async def step(self) -> list[Any]:
        """The next item in a list, or an empty list at the end."""
        async with self._busy:
            try:
                if self._items is None:
                    self._items = await self._open()
                items = self._items
                return [await anext(items) if hasattr(items, "__anext__") else next(items)]
            except (StopIteration, StopAsyncIteration):
                self._forget()
                return []
            except BaseException:
                self._forget()
                raise

    async def close(self) -> None:
        self._forget()
        async with self._busy:
            if inspect.isasyncgen(self._items):
                await self._items.aclose()
            elif inspect.isgenerator(self._items):
                self._items.close()

    def _forget(self) -> None:
        self._slot.streams.pop(self._key, None)
        self._reader_gone.cancel()

    def _on_reader_gone(self, gone: Op[None]) -> None:
        if not gone.exception():
            self._slot.host.in_background(self._close_exclusively())

    async def _close_exclusively(self) -> None:
        invocation = Invocation(self._slot, None, 0, self.name)
        try:
            if self.exclusive and not self._slot.removed:
                await self._slot.enter(invocation)
            await self.close()
        finally:
            self._slot.leave(invocation)
