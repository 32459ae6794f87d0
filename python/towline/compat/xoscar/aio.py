"""Files whose slow methods run in a thread."""

import asyncio
import functools
from concurrent.futures import Executor
from typing import Any, Self


def _in_thread(name: str) -> Any:
    async def method(self: "AioFileObject", *args: Any, **kwargs: Any) -> Any:
        work = functools.partial(getattr(self._file, name), *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)

    method.__name__, method.__doc__ = name, f"The file's {name}(), awaitable."
    return method


def _unchanged(name: str) -> Any:
    return property(lambda self: getattr(self._file, name), doc=f"The file's `{name}`.")


class AioFileObject:
    """Wraps an open file. `async with` closes it, and `async for` gives its lines."""

    def __init__(self, file: Any, loop: object = None, executor: Executor | None = None) -> None:
        self._file, self._executor = file, executor

    close, flush, isatty = map(_in_thread, ["close", "flush", "isatty"])
    read, read1, readinto = map(_in_thread, ["read", "read1", "readinto"])
    readline, readlines = map(_in_thread, ["readline", "readlines"])
    seek, seekable, tell, truncate = map(_in_thread, ["seek", "seekable", "tell", "truncate"])
    writable, write, writelines = map(_in_thread, ["writable", "write", "writelines"])
    fileno, readable = map(_unchanged, ["fileno", "readable"])
    closed, mode, name = map(_unchanged, ["closed", "mode", "name"])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
