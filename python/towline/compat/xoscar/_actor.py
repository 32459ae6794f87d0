"""The base of actors: their lock, and how a message becomes a result.

The layer has its own lock instead of using towline's call order. A LocalActorRef must take the lock
without sending a call, and a method must release it at each `yield`.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator
from typing import Any, Self

from . import _streams, core, debug
from .errors import Return

_UNLOCKED = contextlib.nullcontext()

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class _Base:
    uid: Any = None
    address: Any = None
    _xoscar_lock: contextlib.AbstractAsyncContextManager[Any]
    _generators: dict[str, Any]
    # Each sender's class gets a copy of its own, so that an actor sees its creator's globals.
    _copied_per_origin = True

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._xoscar_lock = _UNLOCKED if issubclass(cls, StatelessActor) else asyncio.Lock()
        self._generators = {}
        return self

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @classmethod
    def default_uid(cls) -> str:
        """The name of the class."""
        return cls.__name__

    def ref(self) -> core.ActorRef:
        """A ref to this actor."""
        return core._nearest_ref(self.address, self.uid)

    async def __post_create__(self) -> None:
        """Runs without the lock, once the actor can be reached."""

    async def __pre_destroy__(self) -> None:
        """Runs without the lock, while the actor can be reached. If it raises, the actor stays."""

    async def __on_receive__(self, message: tuple[Any, ...]) -> Any:
        """Answers `(method_name, 0, args, kwargs)`, or a batch."""
        try:
            with debug._watch("process_message_timeout", message[0], self.uid):
                return await self._xoscar_run(message)
        except Exception as error:
            options = debug.get_debug_options()
            if options and options.log_unhandled_errors and type(error) is not StopAsyncIteration:
                facts = message[0], self.uid, self.address
                debug.logger.exception("%.200s() of %r at %s failed", *facts)
            raise

    async def __xoscar_next__(self, generator_uid: str) -> Any:
        return await _streams.advance(self, generator_uid)

    async def __xoscar_destroy_generator__(self, generator_uid: str) -> None:
        self._generators.pop(generator_uid, None)

    async def _xoscar_run(self, message: tuple[Any, ...]) -> Any:
        name, kind, args, kwargs = message
        method = getattr(self, name)
        unlocked = core._has_no_lock(method) or core._has_no_lock(self)
        if kind == core.CALL_METHOD_BATCH:
            if not hasattr(method, "call_with_lists"):
                raise AttributeError(f"{name}() takes no batches: make it @extensible")
            method, args, kwargs = (
                method.call_with_lists,
                (args[0], args[1] or [{}] * len(args[0])),
                {},
            )
        elif kind != core.CALL_METHOD_DEFAULT:
            raise ValueError(f"a message's second item is 0, or 1 for a batch, not {kind!r}")
        async with _UNLOCKED if unlocked else self._xoscar_lock:
            result = method(*args, **kwargs)
            if inspect.iscoroutine(result):
                with _UNLOCKED if unlocked else debug._watch("actor_lock_timeout", name, self.uid):
                    result = await result
        return result if type(result) in PLAIN_TYPES else await _resolve(self, result)


class Actor(_Base):
    """An actor. One call runs at a time, even across an `await`.

    `uid` and `address` are set after `__init__`.
    """


class StatelessActor(_Base):
    """An actor whose calls do not wait for each other."""


def _is_pending(value: object) -> bool:
    return inspect.isawaitable(value) or inspect.isasyncgen(value)


async def _resolve(actor: _Base, value: Any) -> Any:
    """Waits, without the lock, for what a method has returned or yielded."""
    if inspect.isasyncgen(value):
        return await _drive(actor, value)
    if inspect.isawaitable(value):
        value = await value
    if type(value) is not tuple or not any(map(_is_pending, value)):
        return value
    tasks = {
        index: asyncio.ensure_future(_drive(actor, item) if inspect.isasyncgen(item) else item)
        for index, item in enumerate(value)
        if _is_pending(item)
    }
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    return tuple(tasks[i].result() if i in tasks else item for i, item in enumerate(value))


async def _drive(actor: _Base, steps: AsyncGenerator[Any, Any]) -> Any:
    resume: Any = steps.asend
    sent: Any = None
    while True:
        try:
            async with actor._xoscar_lock:
                yielded = await resume(sent)
        except Return as answer:
            return answer.value
        except StopAsyncIteration:
            return None
        try:
            resume, sent = steps.asend, await _resolve(actor, yielded)
        except (Exception, asyncio.CancelledError) as error:
            resume, sent = steps.athrow, error
