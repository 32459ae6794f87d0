"""Moves memory between processes, over shared memory, TCP and RDMA.

    with towline.Node() as a, towline.Node() as b:
        to_a = b.connect(a.listen().address).wait()
        to_a.send(b"hello", tag=7).wait()
        message = a.recv(tag=7).wait()

Whatever can wait starts at once and returns an `Op`: call its `wait()`, or `await` it.
"""

# The extension logs from destructors, where it is too late to import.
from towline import _log as _log
from towline import ray as ray
from towline._core import (
    AccessDenied,
    AuthError,
    Cancelled,
    Closed,
    CompletionQueue,
    ConnectError,
    Error,
    LimitExceeded,
    Listener,
    Message,
    Mismatch,
    Node,
    NotFound,
    Op,
    OutOfBounds,
    Peer,
    PeerClosed,
    PeerLost,
    Region,
    RemoteError,
    RemoteRegion,
    Timeout,
    Truncated,
    Unsupported,
    buffer,
    first,
    gather,
)
from towline._core import __version__ as __version__
from towline._exit import register as _at_exit
from towline._exit import shut_down as _shut_down
from towline._groups import Group
from towline._paths import get_include, get_library_dir
from towline._stores import Directory, Member, Store, open_store, serve_store

__all__ = [
    "AccessDenied",
    "AuthError",
    "Cancelled",
    "Closed",
    "CompletionQueue",
    "ConnectError",
    "Directory",
    "Error",
    "Group",
    "LimitExceeded",
    "Listener",
    "Member",
    "Message",
    "Mismatch",
    "Node",
    "NotFound",
    "Op",
    "OutOfBounds",
    "Peer",
    "PeerClosed",
    "PeerLost",
    "Region",
    "RemoteError",
    "RemoteRegion",
    "Store",
    "Timeout",
    "Truncated",
    "Unsupported",
    "buffer",
    "first",
    "gather",
    "get_include",
    "get_library_dir",
    "open_store",
    "serve_store",
]

_at_exit(_shut_down)
