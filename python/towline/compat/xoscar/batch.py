"""Methods that can take many calls at once."""

import asyncio
import collections
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from .core import NO_LOCK_ATTRIBUTE_HINT, _Delayed, _has_no_lock


class _Extensible:
    """The descriptor that @extensible puts in a class."""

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
        kind = _AsyncWrapper if inspect.iscoroutinefunction(self.single) else _ExtensibleWrapper
        bound = kind(self.single.__get__(instance), self.many and self.many.__get__(instance))
        if any(map(_has_no_lock, (self, self.single, self.many))):
            setattr(bound, NO_LOCK_ATTRIBUTE_HINT, True)
        return bound


class _ExtensibleWrapper:
    """An @extensible method of one object. Programs import this name, and read `func`."""

    is_async = False

    def __init__(self, single: Any, many: Any) -> None:
        self.func, self.batch_func, self.__self__ = single, many, single.__self__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._falling_back():
            return self.func(*args, **kwargs)
        return _only(self.batch_func([args], [kwargs]))

    def _falling_back(self) -> contextlib.suppress:
        return contextlib.suppress(*[NotImplementedError] if self.batch_func else [])

    def call_with_lists(self, args_list: list[Any], kwargs_list: list[Any]) -> Any:
        if self.batch_func and args_list:
            return self.batch_func(args_list, kwargs_list)
        return [self.func(*a, **k) for a, k in zip(args_list, kwargs_list, strict=True)]

    def delay(self, /, *args: Any, **kwargs: Any) -> _Delayed:
        return _Delayed(self.func.__name__, args, kwargs)

    def batch(self, *delays: _Delayed) -> Any:
        return self.call_with_lists([d.args for d in delays], [d.kwargs for d in delays])

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The arguments as a named tuple, in declared order and with their defaults."""
        signature, record = _shape(self.func.__func__)
        arguments = signature.bind(self.__self__, *args, **kwargs)
        arguments.apply_defaults()
        return record(*list(arguments.arguments.values())[1:])


class _AsyncWrapper(_ExtensibleWrapper):
    is_async = True

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._falling_back():
            return await self.func(*args, **kwargs)
        return _only(await self.batch_func([args], [kwargs]))

    async def call_with_lists(self, args_list: list[Any], kwargs_list: list[Any]) -> Any:
        if self.batch_func and len(args_list) > 1:
            return await self.batch_func(args_list, kwargs_list)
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
