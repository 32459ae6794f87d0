"""The choice between the system's UCX and that of the `libucx` package."""

import ctypes.util
import importlib
import os
import warnings


def choose_ucx() -> str:
    """Without any UCX it gives "system", where a node would look for one. Only RDMA needs it."""
    finders = [("system", _system_has_it), ("wheel", _load_from_wheel)]
    if os.environ.get("STARWAY_USE_SYSTEM_UCX", "true").strip() != "true":
        finders.reverse()
    (preferred, find_preferred), (other, find_other) = finders
    if find_preferred():
        return preferred
    if not find_other():
        return "system"
    warnings.warn(f"the {preferred} UCX is missing, so the {other} UCX is used", stacklevel=3)
    return other


def _system_has_it() -> bool:
    """A node loads it when it first needs it, unless the process has another by then."""
    return ctypes.util.find_library("ucp") is not None


def _load_from_wheel() -> bool:
    """As a node would, it leaves out the cma module, which lets the user's processes trace ours."""
    chosen = "UCX_MODULES" in os.environ
    os.environ.setdefault("UCX_MODULES", "^cma")
    try:
        importlib.import_module("libucx").load_library()
    except (ImportError, OSError):
        return False
    finally:
        if not chosen:
            del os.environ["UCX_MODULES"]
    return True
