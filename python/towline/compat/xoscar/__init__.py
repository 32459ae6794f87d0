"""xoscar 0.12, on `towline.actors`.

Each xoscar actor lives in a towline actor (_actor_host.py), and each group of pools is a towline
pool (backends/indigen/pool.py). Processes, restarts, connections and copies are towline's.
"""

from typing import TypeAlias, TypeVar

from . import debug, utils
from ._addresses import SCHEMES as _SCHEMES
from .api import (
    Actor,
    StatelessActor,
    actor_ref,
    buffer_ref,
    copy_to,
    create_actor,
    create_actor_pool,
    destroy_actor,
    file_object_ref,
    generator,
    get_pool_config,
    has_actor,
    kill_actor,
    wait_actor_pool_recovered,
    wait_for,
)
from .backends import allocate_strategy
from .backends.context import IndigenActorContext as _PoolContext
from .backends.pool import MainActorPoolType
from .batch import extensible
from .context import register_backend_context as _register
from .core import ActorRef, create_actor_ref, no_lock
from .debug import DebugOptions, get_debug_options, set_debug_options
from .errors import ActorAlreadyExist, ActorNotExist, Return, SendMessageFailed, ServerClosed

__version__ = "0.12.2"

_T = TypeVar("_T")
ActorRefType: TypeAlias = ActorRef | _T

for _scheme in _SCHEMES:
    _register(_scheme, _PoolContext)

__all__ = [
    "Actor",
    "ActorAlreadyExist",
    "ActorNotExist",
    "ActorRef",
    "ActorRefType",
    "DebugOptions",
    "MainActorPoolType",
    "Return",
    "SendMessageFailed",
    "ServerClosed",
    "StatelessActor",
    "actor_ref",
    "allocate_strategy",
    "buffer_ref",
    "copy_to",
    "create_actor",
    "create_actor_pool",
    "create_actor_ref",
    "debug",
    "destroy_actor",
    "extensible",
    "file_object_ref",
    "generator",
    "get_debug_options",
    "get_pool_config",
    "has_actor",
    "kill_actor",
    "no_lock",
    "set_debug_options",
    "utils",
    "wait_actor_pool_recovered",
    "wait_for",
]
