"""xoscar's functions. Each goes to the context of its address: see `xoscar.context`."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from ._actor import Actor as Actor
from ._actor import StatelessActor as StatelessActor
from ._streams import IteratorWrapper as IteratorWrapper
from ._streams import generator as generator
from .backends import pool
from .context import get_context
from .core import ActorRef, BufferRef, FileObjectRef


async def create_actor(
    actor_cls: Any, *args: Any, uid: Any = None, address: str | None = None, **kwargs: Any
) -> Any:
    """Makes `actor_cls(*args, **kwargs)` in the pool at `address`, and gives its ref.

    If that is a main pool, a strategy in `allocate_strategy=` chooses among its group's pools.
    """
    return await get_context().create_actor(actor_cls, *args, uid=uid, address=address, **kwargs)


async def actor_ref(*args: Any, **kwargs: Any) -> Any:
    """Finds an actor by `(address, uid)`, `(uid, address=)`, both keywords, or a ref.

    Any pool of a group finds any of its actors. Raises ActorNotExist.
    """
    return await get_context().actor_ref(*args, **kwargs)


async def has_actor(actor_ref: ActorRef) -> Any:
    """Whether the actor exists."""
    return await get_context().has_actor(actor_ref)


async def destroy_actor(actor_ref: ActorRef) -> Any:
    """Runs the actor's `__pre_destroy__`, and removes it. Calls that it has go on."""
    return await get_context().destroy_actor(actor_ref)


async def kill_actor(actor_ref: ActorRef) -> Any:
    """Kills the process of the actor's sub-pool, with every actor in it."""
    return await get_context().kill_actor(actor_ref)


async def create_actor_pool(
    address: str, n_process: int | None = None, **kwargs: Any
) -> pool.MainActorPoolType:
    """Starts a main pool on this loop, and `n_process` sub-pools: by default one for each CPU.

    The keywords are those of `xoscar.backends.pool.create_actor_pool`.
    """
    return await pool.create_actor_pool(address, n_process=n_process, **kwargs)


async def wait_actor_pool_recovered(address: str, main_pool_address: str | None = None) -> Any:
    """Waits until the sub-pool is back with its actors, and `on_process_recover` has run."""
    return await get_context().wait_actor_pool_recovered(address, main_pool_address)


async def get_pool_config(address: str) -> Any:
    """Describes the group to which the pool belongs."""
    return await get_context().get_pool_config(address)


def buffer_ref(address: str, buffer: Any) -> BufferRef:
    """Lets others fill a buffer. `address` is this process's pool. Keep the buffer alive."""
    return get_context().buffer_ref(address, buffer)


def file_object_ref(address: str, fileobj: Any) -> FileObjectRef:
    """Lets others write to an AioFileObject. `address` is this process's pool. Keep it alive."""
    return get_context().file_object_ref(address, fileobj)


async def copy_to(
    local_buffers_or_fileobjs: list[Any], remote_refs: list[Any], block_size: int | None = None
) -> Any:
    """Copies each buffer or file into its ref. The refs have one address."""
    return await get_context().copy_to(local_buffers_or_fileobjs, remote_refs, block_size)


async def wait_for(fut: Awaitable[Any], timeout: float | None = None) -> Any:
    """Like asyncio's, but does not wait for the cancellation, which a busy pool would hold up."""
    task = asyncio.ensure_future(fut)
    try:
        return await asyncio.wait_for(asyncio.shield(task), timeout)
    finally:
        task.cancel()
