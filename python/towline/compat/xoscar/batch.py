"""Methods that can take many calls at once."""

import asyncio
import collections
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from .core import _NO_LOCK, _Delayed


class _Extensible:
    """What @extensible leaves in the class."""

    def __init__(self, single: Callable[..., Any]) -> None:
        self.single = single
        self.many: Callable[..., Any] | None = None

    def batch(self, many: Callable[..., Any]) -> Self:
        """Decorates the batch form, which takes `(args_list, kwargs_list)`."""
        self.many = many
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.single
        kind = _AsyncBound if inspect.iscoroutinefunction(self.single) else _Bound
        bound = kind(self.single.__get__(instance), self.many and self.many.__get__(instance))
        if any(hasattr(part, _NO_LOCK) for part in (self, self.single, self.many)):
            setattr(bound, _NO_LOCK, True)
        return bound


class _Bound:
    def __init__(self, single: Any, many: Any) -> None:
        self._single, self._many, self.__self__ = single, many, single.__self__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._falling_back():
            return self._single(*args, **kwargs)
        return _only(self._many([args], [kwargs]))

    def _falling_back(self) -> contextlib.suppress:
        return contextlib.suppress(*[NotImplementedError] if self._many else [])

    def call_with_lists(self, args_list: list[Any], kwargs_list: list[Any]) -> Any:
        if self._many and args_list:
            return self._many(args_list, kwargs_list)
        return [self._single(*a, **k) for a, k in zip(args_list, kwargs_list, strict=True)]

    def delay(self, /, *args: Any, **kwargs: Any) -> _Delayed:
        return _Delayed(self._single.__name__, args, kwargs)

    def batch(self, *delays: _Delayed) -> Any:
        return self.call_with_lists([d.args for d in delays], [d.kwargs for d in delays])

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The arguments as a named tuple, in declared order and with their defaults."""
        signature, record = _shape(self._single.__func__)
        arguments = signature.bind(self.__self__, *args, **kwargs)
        arguments.apply_defaults()
        return record(*list(arguments.arguments.values())[1:])


class _AsyncBound(_Bound):
    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._falling_back():
            return await self._single(*args, **kwargs)
        return _only(await self._many([args], [kwargs]))

    async def call_with_lists(self, args_list: list[Any], kwargs_list: list[Any]) -> Any:
        if self._many and len(args_list) > 1:
            return await self._many(args_list, kwargs_list)
        calls = [self(*a, **k) for a, k in zip(args_list, kwargs_list, strict=True)]
        return await asyncio.gather(*calls)


def _only(results: Any) -> Any:
    return None if results is None else results[0]


@functools.lru_cache(1024)
def _shape(function: Callable[..., Any]) -> tuple[inspect.Signature, Any]:
    signature = inspect.signature(function)
    names = list(signature.parameters)[1:]
    return signature, collections.namedtuple("Arguments", names, rename=True)


def extensible(func: Callable[..., Any]) -> _Extensible:
    """Lets a method `m` be called in batches, and `@m.batch` give it a form for those."""
    return _Extensible(func)
