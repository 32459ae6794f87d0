"""Methods that stream. towline's own streams would not do, since a reader may pass one on."""

import asyncio
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, Self

from . import _addresses, core

_END = object()


def generator(func: Callable[..., Any]) -> Callable[..., Any]:
    """Lets callers iterate, with `async for`, over the generator that a method gives.

    A plain method runs in a thread, and so does each step of a plain generator.
    """

    @functools.wraps(func)
    async def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(func):
            result = await func(self, *args, **kwargs)
        else:
            result = await asyncio.to_thread(func, self, *args, **kwargs)
        if not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
            return result
        key = os.urandom(16).hex()
        self._generators[key] = result
        return IteratorWrapper(key, self.address, self.uid)

    return method


async def advance(generators: dict[str, Any], key: str) -> Any:
    if key not in generators:
        raise RuntimeError(
            "the stream was destroyed, or its actor made anew: call its method again"
        )
    items, item = generators[key], _END
    try:
        if inspect.isasyncgen(items):
            item = await anext(items, _END)
        else:
            item = await asyncio.to_thread(next, items, _END)
    finally:
        if item is _END:
            generators.pop(key, None)
        del items  # A traceback would keep it.
    if item is _END:
        raise StopAsyncIteration
    return item


class IteratorWrapper:
    """Reads an actor's generator, and frees it when dropped. Pickling passes that duty on."""

    def __init__(self, uid: str, actor_addr: str, actor_uid: Any) -> None:
        self._key, self._ref = uid, core.ActorRef(actor_addr, actor_uid)
        self._ended, self._responsible = False, True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._ended:
            raise StopAsyncIteration
        try:
            return await self._ref.__xoscar_next__(self._key)
        except StopAsyncIteration:
            self._ended = True
            raise

    async def destroy(self) -> None:
        """Frees the generator now."""
        self._responsible = False
        await self._ref.__xoscar_destroy_generator__(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        self._responsible = False
        return IteratorWrapper, (self._key, self._ref.address, self._ref.uid)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._responsible and not self._ended and not exiting():
            if actor_host := _addresses.actor_hosts.get((self._ref.address, self._ref.uid)):
                actor_host.forget(self._key)
            else:
                self._ref._actor_host.forget(self._key)
