"""Starway 0.6, on towline. Each `Server` and each `Client` is one node."""

from towline.compat.starway._bindings import ServerEndpoint
from towline.compat.starway._client import Client
from towline.compat.starway._server import Server
from towline.compat.starway._ucx import choose_ucx as _choose_ucx

__all__ = ["Client", "Server", "ServerEndpoint", "check_sys_libs", "list_benchmark_scenarios"]

_UCX = _choose_ucx()


def check_sys_libs() -> str:
    """Which UCX would carry RDMA: "system" or "wheel"."""
    return _UCX


def list_benchmark_scenarios() -> list[str]:
    return ["large-array", "small-messages", "pingpong-flag", "streaming-duplex"]
