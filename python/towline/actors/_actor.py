"""What the author of an actor sees."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from towline.actors._ref import ActorRef
from towline.actors._slot import CONCURRENT, current

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Actor:
    """The base of every actor. Its public methods, plain or async, can be called through a ref.

    One call runs at a time, even across an `await`, in each caller's order. A plain method runs on
    its process's event loop, so the other actors of that process wait for it.
    """

    _copied_per_origin = True  # See towline._definitions.

    @functools.cached_property
    def ref(self) -> ActorRef:
        """The ref through which others call this actor."""
        if invocation := current.get(None):
            return invocation.slot.ref
        raise AttributeError("only an actor that a pool has made has a ref: use pool.spawn()")

    def on_start(self) -> Awaitable[None] | None:
        """Runs after `__init__` and before any call, also after a restart. May be async."""

    def on_stop(self) -> Awaitable[None] | None:
        """Runs when the actor is stopped, or its process or pool is closed. May be async."""


def concurrent(method: _Method) -> _Method:
    """Lets a method start at once, and lets other calls run while it awaits."""
    setattr(getattr(method, "__func__", method), CONCURRENT, True)
    return method
