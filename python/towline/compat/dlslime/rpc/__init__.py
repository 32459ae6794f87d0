"""SlimeRPC: calls on a service object of a connected agent."""

from towline.compat.dlslime.rpc._calls import method, proxy, serve, serve_once, wait_all
from towline.compat.dlslime.rpc.channel import WIRE_VERSION as WIRE_VERSION
from towline.compat.dlslime.rpc.channel import Channel as Channel
from towline.compat.dlslime.rpc.errors import RemoteRpcError, RpcError, RpcTimeoutError
from towline.compat.dlslime.rpc.rnr import SoftRnrMonitor
from towline.compat.dlslime.rpc.rnr import read_rnr_counter as read_rnr_counter

__all__ = [
    "RemoteRpcError",
    "RpcError",
    "RpcTimeoutError",
    "SoftRnrMonitor",
    "method",
    "proxy",
    "serve",
    "serve_once",
    "wait_all",
]
