"""UCX-Py 0.45, on towline."""

from towline.compat.ucp import core, exceptions, utils
from towline.compat.ucp._endpoint import Endpoint, Listener
from towline.compat.ucp._libs.exceptions import UCXCanceled, UCXCloseError, UCXError
from towline.compat.ucp._libs.ucx_api import get_ucx_version
from towline.compat.ucp.core import (
    continuous_ucx_progress,
    create_endpoint,
    create_endpoint_from_worker_address,
    create_listener,
    fence,
    flush,
    get_active_transports,
    get_config,
    get_ucp_context_info,
    get_ucp_worker,
    get_ucp_worker_info,
    get_ucx_address_from_buffer,
    get_worker_address,
    init,
    progress,
    recv,
    register_am_allocator,
    reset,
)
from towline.compat.ucp.utils import get_address

__version__ = "0.45.0"
__git_commit__ = ""

__all__ = [
    "Endpoint",
    "Listener",
    "UCXCanceled",
    "UCXCloseError",
    "UCXError",
    "continuous_ucx_progress",
    "core",
    "create_endpoint",
    "create_endpoint_from_worker_address",
    "create_listener",
    "exceptions",
    "fence",
    "flush",
    "get_active_transports",
    "get_address",
    "get_config",
    "get_ucp_context_info",
    "get_ucp_worker",
    "get_ucp_worker_info",
    "get_ucx_address_from_buffer",
    "get_ucx_version",
    "get_worker_address",
    "init",
    "progress",
    "recv",
    "register_am_allocator",
    "reset",
    "utils",
]


def __getattr__(name: str) -> str:
    if name == "__ucx_version__":
        return ".".join(map(str, get_ucx_version()))
    raise AttributeError(f"module 'ucp' has no attribute {name!r}")
