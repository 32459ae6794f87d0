"""DLSlime 0.1, on towline. Each agent, and each endpoint made without one, is a node."""

from towline.compat.dlslime._agent import PeerAgent, start_peer_agent
from towline.compat.dlslime._slime_c import (
    RDMAContext,
    RDMAEndpoint,
    RDMAMemoryPool,
    available_nic,
    discover_topology,
)

__all__ = [
    "PeerAgent",
    "RDMAContext",
    "RDMAEndpoint",
    "RDMAMemoryPool",
    "available_nic",
    "discover_topology",
    "start_peer_agent",
]
