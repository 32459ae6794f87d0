"""Refs to actors, buffers and files."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from . import _addresses, context, debug
from .errors import ActorNotExist

CALL_METHOD_DEFAULT, CALL_METHOD_BATCH = 0, 1
NO_LOCK_ATTRIBUTE_HINT = "__XOSCAR_ACTOR_METHOD_NO_LOCK__"

_Method = TypeVar("_Method", bound=Callable[..., Any])

_delayed: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


def no_lock(func: _Method) -> _Method:
    """Lets a method run beside the actor's other calls."""
    setattr(func, NO_LOCK_ATTRIBUTE_HINT, True)
    return func


def _has_no_lock(method_or_actor: object) -> bool:
    return getattr(method_or_actor, NO_LOCK_ATTRIBUTE_HINT, False) is True


class _Delayed(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ActorRef:
    """Stands for the actor `uid` of the pool at `address`. Other attributes are its methods."""

    # A ref that no pool has checked may name the main pool while its actor is in a sub-pool.
    _unchecked = False

    def __init__(self, address: str, uid: Any) -> None:
        self.address, self.uid = address, uid.encode() if isinstance(uid, str) else uid

    def destroy(self) -> Any:
        """Like destroy_actor()."""
        return context.get_context().destroy_actor(self)

    @functools.cached_property
    def _actor_host(self) -> Any:
        return _addresses.native(self.address, _addresses.actor_name(self.address, self.uid))

    def __getattr__(self, name: str) -> "ActorRefMethod":
        if name.startswith("_") and not name.startswith("__xoscar_"):
            raise AttributeError(f"{name!r} is private: only public methods can be called")
        return ActorRefMethod(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _nearest_ref, (self.address, self.uid, self._unchecked)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorRef) and (self.address, self.uid) == (
            other.address,
            other.uid,
        )

    def __hash__(self) -> int:
        return hash((self.address, self.uid))

    def __repr__(self) -> str:
        return f"ActorRef(uid={self.uid!r}, address={self.address!r})"


class ActorRefMethod:
    """A method of an actor. Nothing is sent until what it gives is awaited."""

    def __init__(self, ref: ActorRef, name: str) -> None:
        self._ref, self._name = ref, name

    def _send(self, message: tuple[Any, ...], wait: bool) -> Any:
        return context.get_context().send(self._ref, message, wait_response=wait)

    def send(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method, and gives its result."""
        return self._send((self._name, CALL_METHOD_DEFAULT, args, kwargs), True)

    __call__ = send

    def tell(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the method, without waiting for it."""
        return self._send((self._name, CALL_METHOD_DEFAULT, args, kwargs), False)

    def tell_delay(
        self, /, *args: Any, delay: float = 0, ignore_conn_fail: bool = True, **kwargs: Any
    ) -> asyncio.Task[None]:
        """Gives a task that calls tell() after `delay` seconds."""

        async def later() -> None:
            await asyncio.sleep(delay)
            with contextlib.suppress(*[ConnectionRefusedError] if ignore_conn_fail else []):
                await self.tell(*args, **kwargs)

        task = asyncio.create_task(later())
        _delayed.add(task)
        task.add_done_callback(_delayed.discard)
        return task

    def delay(self, /, *args: Any, **kwargs: Any) -> _Delayed:
        """One call, for batch()."""
        return _Delayed(self._name, args, kwargs)

    def batch(self, *delays: _Delayed, send: bool = True) -> Any:
        """Sends calls of one @extensible method as one message; with `send=False`, as a tell."""
        names = {delay.method for delay in delays} or {self._name}
        if len(names) > 1:
            raise ValueError(f"a batch calls one method, not {sorted(names)}: send one for each")
        lists = [delay.args for delay in delays], [delay.kwargs for delay in delays]
        return self._send((names.pop(), CALL_METHOD_BATCH, lists, None), send)


class LocalActorRef(ActorRef):
    """A ref within the actor's own process. Its calls are plain calls, under the actor's lock."""

    def __init__(self, actor: Any) -> None:
        super().__init__(actor.address, actor.uid)
        self._first_actor = weakref.ref(actor)

    def _local_host(self) -> Any:
        if actor_host := _addresses.actor_hosts.get((self.address, self.uid)):
            return actor_host
        raise ActorNotExist(
            f"Actor {self.uid!r} does not exist at {self.address}: it was destroyed"
        )

    def __getattr__(self, name: str) -> ActorRefMethod:
        if name.startswith("__") and not name.startswith("__xoscar_"):
            raise AttributeError(name)
        getattr(self._local_host().actor, name)
        return _LocalMethod(self, name)

    def __repr__(self) -> str:
        return f"Local{super().__repr__()}, actor_weakref={self._first_actor!r}"


class _LocalMethod(ActorRefMethod):
    _ref: LocalActorRef

    def _send(self, message: tuple[Any, ...], wait: bool) -> Any:
        actor_host = self._ref._local_host()
        if wait:
            return actor_host.actor._xoscar_run(message)
        actor_host.tell(message)
        return asyncio.sleep(0)


def _nearest_ref(address: str, uid: Any, unchecked: bool = False) -> ActorRef:
    actor_host, options = _addresses.actor_hosts.get((address, uid)), debug.get_debug_options()
    if actor_host and not actor_host.loop.is_closed() and not (options and options.log_cycle_send):
        return LocalActorRef(actor_host.actor)
    ref = ActorRef(address, uid)
    ref._unchecked = unchecked
    return ref


def create_actor_ref(*args: Any, **kwargs: Any) -> ActorRef:
    """Takes `(address, uid)`, `(uid, address=)`, both keywords, or a ref, and checks no pool."""
    address, uid = kwargs.pop("address", None), kwargs.pop("uid", None)
    if kwargs or len(args) > 2 or (len(args) == 2 and address):
        raise ValueError("a ref is made from one `address` and one `uid`, and nothing else")
    if len(args) == 2:
        address, uid = args
    elif args and isinstance(args[0], ActorRef):
        address, uid = address or args[0].address, args[0].uid
    elif args:
        uid = args[0]
    if uid is None:
        raise ValueError("Actor uid should be provided")
    ref = ActorRef(address.decode() if isinstance(address, bytes) else address, uid)
    ref._unchecked = True
    return ref


class _TargetRef:
    _targets: ClassVar[weakref.WeakValueDictionary["_TargetRef", Any]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, address: str, uid: bytes) -> None:
        self.address, self.uid = address, uid

    @classmethod
    def create(cls, target: Any, address: str, uid: bytes) -> Self:
        """A ref to `target`, which it does not keep alive."""
        ref = cls(address, uid)
        cls._targets[ref] = target
        return ref

    def _target(self) -> Any:
        if (target := self._targets.get(self)) is None:
            raise KeyError(f"{self} is not of this process, or its owner did not keep its object")
        return target

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.address, self.uid))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(uid={self.uid.hex()}, address={self.address})"


class BufferRef(_TargetRef):
    """Where copy_to() can write, from buffer_ref()."""

    @classmethod
    def get_buffer(cls, ref: "BufferRef") -> Any:
        """The buffer, in the process that made the ref."""
        return ref._target()


class FileObjectRef(_TargetRef):
    """Where copy_to() can write, from file_object_ref()."""

    @classmethod
    def get_local_file_object(cls, ref: "FileObjectRef") -> Any:
        """The file, in the process that made the ref."""
        return ref._target()
