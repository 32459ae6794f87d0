"""NIXL 1.5's Python API, on regions. docs/nixl.md says what differs.

_api.py has the classes that programs use, and _bindings.py the interface below them. Each
registration is a region (_registrations.py), and a transfer is one access to a concatenation of the
regions that it touches (_transfer.py).
"""

from towline.compat.nixl import _api as _api
from towline.compat.nixl import _bindings as _bindings
from towline.compat.nixl import _utils as _utils
from towline.compat.nixl import logging as logging
from towline.compat.nixl._api import nixl_agent as nixl_agent
from towline.compat.nixl._api import nixl_agent_config as nixl_agent_config
from towline.compat.nixl._api import nixl_backend_handle as nixl_backend_handle
from towline.compat.nixl._api import nixl_prepped_dlist_handle as nixl_prepped_dlist_handle
from towline.compat.nixl._api import nixl_xfer_handle as nixl_xfer_handle
from towline.compat.nixl._bindings import *  # noqa: F403
from towline.compat.nixl._utils import *  # noqa: F403
from towline.compat.nixl.logging import get_logger as get_logger

# Both modules have an enum of this name, and programs mean that of _api.
globals()["nixl_thread_sync_t"] = _api.nixl_thread_sync_t
