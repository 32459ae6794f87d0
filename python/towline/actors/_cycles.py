"""Finding calls that wait for each other.

Nothing is recorded while calls flow. An actor that has kept a call waiting for a while sends a
probe after each call that its running method waits for. Where that call itself waits, or runs, the
probe follows whatever holds it up. A probe that comes back to a call that waits for the first actor
has gone round a cycle, and fails that call.

A call that a method has started and does not wait for is not followed, since it blocks nothing.
"""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from towline._core import Error
from towline.actors._early import Call
from towline.actors._ref import ask_host
from towline.actors._slot import Invocation, Slot, current

if TYPE_CHECKING:
    from towline.actors._host import Host

FIRST_DELAY, LAST_DELAY = 0.05, 1.0

CallChain: TypeAlias = list[tuple[str, int, str]]  # Running calls: address, identity, description.


def watch(slot: Slot, delay: float = FIRST_DELAY) -> None:
    slot.watched = True
    asyncio.get_running_loop().call_later(delay, _look, slot, delay)


def _look(slot: Slot, delay: float) -> None:
    slot.watched = False
    if slot.queue and slot.holder:
        _follow(slot.holder, [])
        watch(slot, min(2 * delay, LAST_DELAY))


def on_probe(host: "Host", serial: int, chain: CallChain) -> None:
    peer = current.get().peer
    for context, _ in host.server.waiting.values():
        invocation = context.get(current)
        if invocation and invocation.serial == serial and invocation.peer is peer:
            _arrive(invocation, chain)
            return


def _step(invocation: Invocation) -> tuple[str, int, str]:
    slot = invocation.slot
    name = "the pool" if slot.name.startswith("\0") else slot.name
    return slot.host.address, id(invocation), f"{name}.{invocation.method}()"


def _arrive(invocation: Invocation, chain: CallChain) -> None:
    holder = invocation.slot.holder
    if not invocation.waiter or invocation.waiter.done() or not holder:
        _follow(invocation, chain)
    elif _step(holder) == chain[0]:
        cycle = " -> ".join(step[2] for step in [*chain, _step(invocation)])
        invocation.waiter.set_exception(
            Error(
                f"these calls form a cycle, and would wait for ever: {cycle}. An actor runs one "
                "call at a time: make one of the methods @concurrent, or use tell()"
            )
        )
    else:
        _follow(holder, chain)


def _follow(invocation: Invocation, chain: CallChain) -> None:
    if _step(invocation) in chain:
        return  # Another's cycle, which its own probe breaks.
    for task, (context, work) in invocation.slot.host.server.waiting.items():
        if context.get(current) is invocation:
            for call in _calls_behind(task, work, set()):
                ask_host(call._connection, "probe").tell(call._serial, [*chain, _step(invocation)])


def _calls_behind(future: Any, coroutine: Any, seen: set[Any]) -> Iterator[Call]:
    """asyncio has no public way to tell what a task waits for."""
    if future is None or future in seen:
        return
    seen.add(future)
    if isinstance(future, Call):
        yield future
        return
    parts = [getattr(future, "_fut_waiter", None), *getattr(future, "_children", ())]
    for part in [*parts, *_waited_for_by_asyncio(coroutine)]:
        yield from _calls_behind(part, isinstance(part, asyncio.Task) and part.get_coro(), seen)


def _waited_for_by_asyncio(coroutine: Any) -> Iterator[Any]:
    """The tasks of a wait_for(), a wait() or a TaskGroup in which a coroutine is suspended."""
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_globals.get("__name__") in ("asyncio.tasks", "asyncio.taskgroups"):
            names = frame.f_locals
            tasks = [names.get("fut"), *names.get("fs", ())]
            yield from filter(asyncio.isfuture, [*tasks, *getattr(names.get("self"), "_tasks", ())])
        coroutine = coroutine.cr_await
