"""The context of the addresses of pools: the caller's side of the layer."""

import asyncio
import os
from typing import Any

import towline
from towline import actors

from .. import _addresses, _copies, core, debug
from .._failures import Failure, translate
from ..context import BaseActorContext
from ..core import ActorRef
from ..errors import ActorNotExist
from .allocate_strategy import AddressSpecified, AllocateStrategy


async def _ask(address: str, request: str, *args: Any) -> Any:
    """Asks the registry of the group that has a pool at `address`."""
    try:
        registry = _addresses.registries.get(address)
        if registry and _addresses.on_this_loop(registry):
            return await registry.answer(request, *args)
        pool = await actors.connect(_addresses.endpoint(address), token=_addresses.token())
        return await _addresses.native(pool.address, _addresses.REGISTRY).answer(request, *args)
    except Exception as error:
        problem = translate(error)
    raise problem


async def _locate(ref: ActorRef, anywhere: bool) -> ActorRef:
    """Finds the actor's pool. It asks the actor itself first, since the main pool may be busy."""
    actor_host = _addresses.actor_hosts.get((ref.address, ref.uid))
    if actor_host and not actor_host.loop.is_closed():
        return ActorRef(ref.address, ref.uid)
    try:
        address = await ref._actor_host.where()
    except towline.NotFound:
        address = None
    except towline.Error as error:
        raise translate(error) from None
    address = address or await _ask(ref.address, "find", ref.address, ref.uid, anywhere)
    return ActorRef(_addresses.seen_from(ref.address, address), ref.uid)


async def _call(ref: ActorRef, message: Any) -> Any:
    actor_host = _addresses.actor_hosts.get((ref.address, ref.uid))
    if actor_host and _addresses.on_this_loop(actor_host):
        return await actor_host.call_here(message)
    key = os.urandom(16)
    call = ref._actor_host.call(key, message)
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError as cancellation:
        # The method may catch the cancellation, and its answer then reaches the caller.
        try:
            if not await ref._actor_host.cancel(key):
                raise
            return await call
        except towline.Error:
            raise cancellation from None
        except Failure as failure:
            if isinstance(failure.args[0], asyncio.CancelledError):
                raise cancellation from None
            raise
        finally:
            call.cancel()


def _sent() -> asyncio.Future[None]:
    """What a tell gives in xoscar. Its failure is reported through the loop's handler instead."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(None)
    return future


async def _tell(ref: ActorRef, message: Any) -> asyncio.Future[None]:
    actor_host = _addresses.actor_hosts.get((ref.address, ref.uid))
    if actor_host and _addresses.on_this_loop(actor_host):
        actor_host.tell(message)
    else:
        await ref._actor_host.tell.tell(message)
    return _sent()


class IndigenActorContext(BaseActorContext):
    """Reaches the pools that create_actor_pool() starts."""

    support_allocate_strategy = True

    async def create_actor(
        self, actor_cls: Any, /, *args: Any, uid: Any = None, address: Any = None, **kwargs: Any
    ) -> ActorRef:
        address = address or self._address
        strategy: AllocateStrategy = AddressSpecified(address)
        if isinstance(kwargs.get("allocate_strategy"), AllocateStrategy):
            strategy = kwargs.pop("allocate_strategy")
        uid = ActorRef(address, uid).uid
        home = await _ask(address, "create", address, uid, (actor_cls, args, kwargs), strategy)
        return ActorRef(_addresses.seen_from(address, home), uid)

    async def actor_ref(self, *args: Any, **kwargs: Any) -> ActorRef:
        ref = await _locate(core.create_actor_ref(*args, **kwargs), anywhere=True)
        return core._nearest_ref(ref.address, ref.uid)

    async def has_actor(self, actor_ref: ActorRef) -> bool:
        try:
            await _locate(actor_ref, anywhere=False)
        except ActorNotExist:
            return False
        return True

    async def destroy_actor(self, actor_ref: ActorRef) -> Any:
        await _ask(actor_ref.address, "destroy", actor_ref.address, actor_ref.uid)
        return actor_ref.uid

    async def kill_actor(self, actor_ref: ActorRef) -> bool:
        await _ask(actor_ref.address, "kill", actor_ref.address, actor_ref.uid)
        return True

    async def send(
        self,
        actor_ref: ActorRef,
        message: Any,
        wait_response: bool = True,
        profiling_context: object = None,
    ) -> Any:
        # A tell has no reply that could say that the actor is elsewhere, so it is looked up first.
        if actor_ref._unchecked and not wait_response:
            try:
                home = await _locate(actor_ref, anywhere=False)
            except ActorNotExist as error:
                report = {"message": "a tell was dropped", "exception": error}
                asyncio.get_running_loop().call_exception_handler(report)
                return _sent()
            actor_ref._unchecked, actor_ref = home != actor_ref, home
        deliver = _call if wait_response else _tell
        try:
            try:
                with debug._watch("actor_call_timeout", message[0], actor_ref.uid):
                    return await deliver(actor_ref, message)
            except towline.NotFound:
                pass
            return await deliver(await _locate(actor_ref, anywhere=False), message)
        except towline.NotFound:
            raise ActorNotExist(f"Actor {actor_ref.uid!r} has just been destroyed") from None
        except (Failure, towline.Error) as error:
            problem = translate(error)
        raise problem

    async def wait_actor_pool_recovered(
        self, address: str, main_address: str | None = None
    ) -> None:
        await _ask(main_address or address, "recovered", address)

    async def get_pool_config(self, address: str) -> Any:
        return await _ask(address, "config")

    async def copy_to_buffers(
        self, local_buffers: list[Any], remote_buffer_refs: list[Any], block_size: int | None = None
    ) -> None:
        await _copy(local_buffers, remote_buffer_refs, block_size, files=False)

    async def copy_to_fileobjs(
        self,
        local_fileobjs: list[Any],
        remote_fileobj_refs: list[Any],
        block_size: int | None = None,
    ) -> None:
        await _copy(local_fileobjs, remote_fileobj_refs, block_size, files=True)


async def _copy(sources: list[Any], refs: list[Any], block_size: int | None, files: bool) -> None:
    try:
        await _copies.copy(sources, refs, block_size, files)
    except (Failure, towline.Error) as error:
        problem = translate(error)
    else:
        return
    raise problem
