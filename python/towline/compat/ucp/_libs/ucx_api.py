"""UCX-Py's interface of workers and callbacks."""

from towline.compat.ucp._libs._config import get_current_options
from towline.compat.ucp._libs._endpoint import (
    UCXEndpoint,
    am_recv_nb,
    am_send_nbx,
    stream_recv_nb,
    stream_send_nb,
    tag_recv_nb,
    tag_send_nb,
)
from towline.compat.ucp._libs._mapping import PackedRemoteKey, UCXMemoryHandle
from towline.compat.ucp._libs._remote import UCXIO, RemoteMemory, UCXRkey
from towline.compat.ucp._libs._request import UCXRequest
from towline.compat.ucp._libs._version import get_ucx_version
from towline.compat.ucp._libs._worker import (
    AllocatorType,
    Feature,
    UCXAddress,
    UCXContext,
    UCXListener,
    UCXWorker,
)

__all__ = [
    "UCXIO",
    "AllocatorType",
    "Feature",
    "PackedRemoteKey",
    "RemoteMemory",
    "UCXAddress",
    "UCXContext",
    "UCXEndpoint",
    "UCXListener",
    "UCXMemoryHandle",
    "UCXRequest",
    "UCXRkey",
    "UCXWorker",
    "am_recv_nb",
    "am_send_nbx",
    "get_current_options",
    "get_ucx_version",
    "stream_recv_nb",
    "stream_send_nb",
    "tag_recv_nb",
    "tag_send_nb",
]
