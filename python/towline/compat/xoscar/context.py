"""Contexts: what carries out the functions of `xoscar.api` for the addresses of one scheme."""

from __future__ import annotations

import os
from typing import Any

from . import core
from ._addresses import scheme_of

_UID_SIZE = 32


class BaseActorContext:
    """The base of a backend. Each method stands for the function of its name in `xoscar.api`."""

    support_allocate_strategy = False

    def __init__(self, address: str | None = None) -> None:
        self._address = address

    async def create_actor(
        self, actor_cls: Any, /, *args: Any, uid: Any = None, address: Any = None, **kwargs: Any
    ) -> Any:
        """Makes an actor, and gives its ref."""
        raise NotImplementedError

    async def has_actor(self, actor_ref: core.ActorRef) -> Any:
        """Whether the actor exists."""
        raise NotImplementedError

    async def destroy_actor(self, actor_ref: core.ActorRef) -> Any:
        """Removes the actor."""
        raise NotImplementedError

    async def kill_actor(self, actor_ref: core.ActorRef) -> Any:
        """Kills the actor's process. By default it does nothing."""

    async def send(
        self,
        actor_ref: core.ActorRef,
        message: Any,
        wait_response: bool = True,
        profiling_context: object = None,
    ) -> Any:
        """Passes `message` to the actor's `__on_receive__`."""
        raise NotImplementedError

    async def actor_ref(self, *args: Any, **kwargs: Any) -> Any:
        """Finds an actor."""
        raise NotImplementedError

    async def wait_actor_pool_recovered(self, address: str, main_address: str | None = None) -> Any:
        """Waits until a sub-pool is back."""
        raise NotImplementedError

    async def get_pool_config(self, address: str) -> Any:
        """Describes the pool's group."""
        raise NotImplementedError

    def buffer_ref(self, address: str, buf: Any) -> core.BufferRef:
        """A ref through which others fill `buf`."""
        return core.BufferRef.create(buf, address, os.urandom(_UID_SIZE))

    def file_object_ref(self, address: str, file_object: Any) -> core.FileObjectRef:
        """A ref through which others write to `file_object`."""
        return core.FileObjectRef.create(file_object, address, os.urandom(_UID_SIZE))

    async def copy_to_buffers(
        self, local_buffers: list[Any], remote_buffer_refs: list[Any], block_size: int | None = None
    ) -> None:
        """copy_to(), for buffers."""
        raise NotImplementedError

    async def copy_to_fileobjs(
        self,
        local_fileobjs: list[Any],
        remote_fileobj_refs: list[Any],
        block_size: int | None = None,
    ) -> None:
        """copy_to(), for files."""
        raise NotImplementedError


_classes: dict[str | None, type[BaseActorContext]] = {}
_backends: dict[str | None, BaseActorContext] = {}


def _backend(address: str) -> BaseActorContext:
    scheme = scheme_of(address)
    if scheme not in _backends:
        if scheme not in _classes:
            raise KeyError(f"no context has the scheme {scheme!r}: see register_backend_context()")
        _backends[scheme] = _classes[scheme](address)
    return _backends[scheme]


class ClientActorContext(BaseActorContext):
    """Passes each request to the context of its address's scheme."""

    def create_actor(
        self, actor_cls: Any, /, *args: Any, uid: Any = None, address: Any = None, **kwargs: Any
    ) -> Any:
        uid = uid or os.urandom(_UID_SIZE)
        return _backend(address).create_actor(actor_cls, *args, uid=uid, address=address, **kwargs)

    def has_actor(self, actor_ref: core.ActorRef) -> Any:
        return _backend(actor_ref.address).has_actor(actor_ref)

    def destroy_actor(self, actor_ref: core.ActorRef) -> Any:
        return _backend(actor_ref.address).destroy_actor(actor_ref)

    def kill_actor(self, actor_ref: core.ActorRef) -> Any:
        return _backend(actor_ref.address).kill_actor(actor_ref)

    def send(
        self,
        actor_ref: core.ActorRef,
        message: Any,
        wait_response: bool = True,
        profiling_context: object = None,
    ) -> Any:
        return _backend(actor_ref.address).send(
            actor_ref, message, wait_response=wait_response, profiling_context=profiling_context
        )

    def actor_ref(self, *args: Any, **kwargs: Any) -> Any:
        ref = core.create_actor_ref(*args, **kwargs)
        return _backend(ref.address).actor_ref(ref)

    def wait_actor_pool_recovered(self, address: str, main_address: str | None = None) -> Any:
        return _backend(address).wait_actor_pool_recovered(address, main_address)

    def get_pool_config(self, address: str) -> Any:
        return _backend(address).get_pool_config(address)

    def buffer_ref(self, address: str, buf: Any) -> core.BufferRef:
        return _backend(address).buffer_ref(address, buf)

    def file_object_ref(self, address: str, file_object: Any) -> core.FileObjectRef:
        return _backend(address).file_object_ref(address, file_object)

    def copy_to(
        self,
        local_buffers_or_fileobjs: list[Any],
        remote_refs: list[Any],
        block_size: int | None = None,
    ) -> Any:
        """Checks the arguments, and calls copy_to_buffers() or copy_to_fileobjs() of a backend."""
        sources, refs = local_buffers_or_fileobjs, remote_refs
        if not (len(sources) and len(refs)):
            raise ValueError("Nothing to transfer: give at least one source, and a ref for each")
        if any(ref.address != refs[0].address for ref in refs):
            raise AssertionError("the refs have several addresses: call copy_to() once for each")
        if len(sources) != len(refs):
            raise AssertionError(f"{len(sources)} sources for {len(refs)} refs: give one for each")
        if block_size is not None and block_size < 1:
            raise AssertionError(f"block_size must be 1 or more, not {block_size}")
        backend = _backend(refs[0].address)
        if isinstance(refs[0], core.BufferRef):
            return backend.copy_to_buffers(sources, refs, block_size)
        return backend.copy_to_fileobjs(sources, refs, block_size)


_client = ClientActorContext()


def get_context() -> ClientActorContext:
    """The one context of this process."""
    return _client


def register_backend_context(scheme: str | None, cls: type[BaseActorContext]) -> None:
    """Gives addresses of a URL scheme, or with None those without one, to one `cls(address)`."""
    if not issubclass(cls, BaseActorContext):
        raise AssertionError(f"a context extends BaseActorContext, and {cls.__name__} does not")
    _classes[scheme] = cls
    _backends.pop(scheme, None)
