"""The names that DLSlime has in its extension."""

import enum

from towline.compat.dlslime._endpoint import RDMAEndpoint, RDMAWorker
from towline.compat.dlslime._futures import (
    ImmRecvFuture,
    MessageFuture,
    ReadWriteFuture,
    TcpFuture,
)
from towline.compat.dlslime._nvlink import NVLinkEndpoint
from towline.compat.dlslime._obs import (
    obs_enabled,
    obs_register_nic_for_test,
    obs_reset_for_test,
    obs_snapshot,
)
from towline.compat.dlslime._pool import RDMAContext, RDMAMemoryPool
from towline.compat.dlslime._tcp import TcpEndpoint, TcpMemoryPool
from towline.compat.dlslime._topology import available_nic, discover_topology, socket_id

__all__ = [
    "Assignment",
    "DeviceSignal",
    "NVLinkEndpoint",
    "OpCode",
    "RDMAContext",
    "RDMAEndpoint",
    "RDMAMemoryPool",
    "RDMAWorker",
    "SlimeImmRecvFuture",
    "SlimeNVLinkFuture",
    "SlimeReadWriteFuture",
    "SlimeRecvFuture",
    "SlimeSendFuture",
    "SlimeTcpReadWriteFuture",
    "SlimeTcpRecvFuture",
    "SlimeTcpSendFuture",
    "TcpEndpoint",
    "TcpMemoryPool",
    "available_nic",
    "discover_topology",
    "obs_enabled",
    "obs_register_nic_for_test",
    "obs_reset_for_test",
    "obs_snapshot",
    "socket_id",
]

_BUILD_NVLINK = _BUILD_RDMA = _BUILD_RPC = _BUILD_TCP = True
_BUILD_INTRA_OPS = _BUILD_INTER_OPS = False

SlimeImmRecvFuture = ImmRecvFuture
SlimeNVLinkFuture = SlimeReadWriteFuture = ReadWriteFuture
SlimeRecvFuture = SlimeSendFuture = MessageFuture
SlimeTcpReadWriteFuture = SlimeTcpRecvFuture = SlimeTcpSendFuture = TcpFuture


class OpCode(enum.IntEnum):
    READ = 0
    WRITE = 1
    SEND = 2
    RECV = 3
    WRITE_WITH_IMM_DATA = 5


class Assignment:
    """Made from (mr_key, [remote_mr_key,] target_offset, source_offset, length).

    As in DLSlime, endpoints take tuples and not these.
    """

    def __init__(self, *fields: int) -> None:
        if len(fields) not in (4, 5):
            raise TypeError(f"an Assignment has four or five fields, not {len(fields)}")
        self.mr_key, self.remote_mr_key = fields[0], fields[-4]
        self.target_offset, self.source_offset, self.length = fields[-3:]


class DeviceSignal:
    """A type for annotations. In DLSlime too, no call makes or returns one."""
