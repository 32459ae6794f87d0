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

from towline._asyncio import completed_by
from towline._core import Error, _ActorCall, _watched
from towline.actors._ref import ask_host
from towline.actors._slot import Invocation, Slot, current

if TYPE_CHECKING:
    from towline.actors._host import Host

FIRST_DELAY, LAST_DELAY = 0.05, 1.0

CallChain: TypeAlias = list[tuple[str, int, str]]  # Running calls: address, identity, description.


def watch(slot: Slot, delay: float = FIRST_DELAY) -> None:
    slot.watched = True
    asyncio.get_running_loop().call_later(delay, _check_blocked, slot, delay)


def _check_blocked(slot: Slot, delay: float) -> None:
    slot.watched = False
    if slot.queue and slot.holder:
        _follow(slot.holder, [])
        watch(slot, min(2 * delay, LAST_DELAY))


def on_probe(host: "Host", serial: int, chain: CallChain) -> None:
    peer = current.get().peer
    for _, context in host.server.suspended():
        invocation = context.get(current)
        if invocation and invocation.serial == serial and invocation.peer is peer:
            _continue_probe(invocation, chain)
            return


def _step(invocation: Invocation) -> tuple[str, int, str]:
    slot = invocation.slot
    name = "the pool" if slot.name.startswith("\0") else slot.name
    return slot.host.address, id(invocation), f"{name}.{invocation.method}()"


def _continue_probe(invocation: Invocation, chain: CallChain) -> None:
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
        return  # The first actor is not part of this cycle. Another probe will break it.
    for task, context in invocation.slot.host.server.suspended():
        if context.get(current) is invocation:
            for call in _calls_awaited_by(task):
                ask_host(call._connection, "probe").tell(call._serial, [*chain, _step(invocation)])


def _calls_awaited_by(task: asyncio.Task[Any]) -> Iterator[_ActorCall]:
    for entries in _watched(task.get_loop()):
        calls = (
            op
            for callback, op, _ in entries
            if isinstance(op, _ActorCall) and _leads_to(callback, task)
        )
        yield from set(calls)


def _leads_to(callback: object, task: asyncio.Task[Any]) -> bool:
    """Whether `task` waits for the future that has this done-callback, directly or not."""
    callbacks, seen = [callback], set()
    while callbacks:
        future = completed_by(callbacks.pop())
        if future is task:
            return True
        if future is not None and future not in seen and not future.done():
            seen.add(future)
            callbacks += [each for each, _ in future._callbacks or ()]
    return False
