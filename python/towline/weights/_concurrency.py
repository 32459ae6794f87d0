"""Threads and lanes for coroutines.

Work that touches tensors has ended by the time that a cancel or a failure is raised.
"""

import asyncio
import collections
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

THREADS_MAX = 8

# Work on fewer bytes is done sooner than a thread would start.
_INLINE_BYTES = 256 << 10


def thread_count() -> int:
    return min(len(os.sched_getaffinity(0)), THREADS_MAX)


def in_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """The thread runs on after a cancel. As a daemon, it does not delay the exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        try:
            result = function()
        except Exception as error:
            loop.call_soon_threadsafe(_settle, future, future.set_exception, error)
        else:
            loop.call_soon_threadsafe(_settle, future, future.set_result, result)

    threading.Thread(target=run, name="towline-weights-worker", daemon=True).start()
    return future


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], outcome: object) -> None:
    if not future.cancelled():
        setter(outcome)


async def _until_one_fails(futures: Sequence[asyncio.Future[Any]]) -> None:
    """A cancel leaves the futures running."""
    if futures:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_EXCEPTION)
        for future in done:
            future.result()


async def _wait_out(futures: Sequence[asyncio.Future[Any]]) -> None:
    """A cancel is raised only once all have ended."""
    cancel = None
    while pending := [future for future in futures if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancel = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # Or asyncio would log it.
    if cancel:
        raise cancel


async def compute(function: Callable[[], T], size: int) -> T:
    """Runs a loop over `size` bytes."""
    if size < _INLINE_BYTES:
        return function()
    future = in_thread(function)
    await _wait_out([future])
    return future.result()


async def compute_all(jobs: Iterable[Callable[[], object]]) -> None:
    """Shares jobs among threads."""
    queue = collections.deque(jobs)

    def work() -> None:
        while queue:
            try:
                job = queue.popleft()
            except IndexError:
                return
            job()

    futures: list[asyncio.Future[None]] = []
    try:
        for _ in range(min(thread_count(), len(queue))):
            futures.append(in_thread(work))
        await _until_one_fails(futures)
    finally:
        queue.clear()
        await _wait_out(futures)


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them side by side. The first failure cancels the others, and is raised as it is."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        await _until_one_fails(tasks)
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await _wait_out(tasks)


async def in_lanes(
    function: Callable[[T], Awaitable[None]], items: Sequence[T], lanes: int
) -> None:
    """Calls `function` for each item, up to `lanes` at a time."""
    queue = iter(items)

    async def lane() -> None:
        for item in queue:
            await function(item)

    await together(lane() for _ in range(min(lanes, len(items))))


def batches(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Groups items, in order, up to a size of `most`. A larger item is a batch by itself."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
