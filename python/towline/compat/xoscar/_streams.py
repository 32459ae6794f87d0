"""Methods that stream. These are not towline's streams, which cannot pass to another process."""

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


async def advance(actor: Any, key: str) -> Any:
    if key not in actor._generators:
        raise RuntimeError(
            "the stream was destroyed, or its actor made anew: call its method again"
        )
    items, item = actor._generators[key], _END
    try:
        if inspect.isasyncgen(items):
            item = await anext(items, _END)
        else:
            item = await asyncio.to_thread(next, items, _END)
    finally:
        if item is _END:
            await actor.__xoscar_destroy_generator__(key)
        del items  # Otherwise an error's traceback would keep the generator alive.
    if item is _END:
        raise StopAsyncIteration
    return item


class IteratorWrapper:
    """Reads an actor's generator, and frees it when dropped. After pickling, the copy frees it.

    The attributes have xoscar's names, since Xinference reads and sets them.
    """

    def __init__(self, uid: str, actor_addr: str, actor_uid: Any) -> None:
        self._uid, self._actor_addr, self._actor_uid = uid, actor_addr, actor_uid
        self._actor_ref = core.ActorRef(actor_addr, actor_uid)
        self._ended, self._gc_destroy = False, True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._ended:
            raise StopAsyncIteration
        try:
            return await self._actor_ref.__xoscar_next__(self._uid)
        except StopAsyncIteration:
            self._ended = True
            raise

    async def destroy(self) -> None:
        """Frees the generator now."""
        self._gc_destroy = False
        await self._actor_ref.__xoscar_destroy_generator__(self._uid)

    def __reduce__(self) -> tuple[Any, ...]:
        self._gc_destroy = False
        return IteratorWrapper, (self._uid, self._actor_addr, self._actor_uid)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._gc_destroy and not self._ended and not exiting():
            ref = self._actor_ref
            if actor_host := _addresses.actor_hosts.get((ref.address, ref.uid)):
                actor_host.forget_soon(self._uid)
            else:
                ref._actor_host.forget(self._uid)
