"""DLSlime 0.1.23, on towline. Each agent, and each endpoint made without one, is a node."""

from towline.compat.dlslime import _slime_c
from towline.compat.dlslime._slime_c import *  # noqa: F403
from towline.compat.dlslime.ctrl import NanoCtrlClient
from towline.compat.dlslime.logging import get_logger, set_log_level
from towline.compat.dlslime.peer_agent import PeerAgent, start_peer_agent

__all__ = ["NanoCtrlClient", "PeerAgent", "get_logger", "set_log_level", "start_peer_agent"]
__all__ += _slime_c.__all__


def get_cmake_dir() -> str:
    """The CMake package of DLSlime's own C++ library, if that is installed beside the layer."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        return str(distribution("dlslime").locate_file("dlslime/share/cmake/dlslime"))
    except PackageNotFoundError:
        raise RuntimeError(
            "towline's layer has no C++ library: `pip install dlslime` to build against DLSlime's"
        ) from None
