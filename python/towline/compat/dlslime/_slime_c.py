"""The names that DLSlime has in its extension."""

from towline.compat.dlslime._endpoint import RDMAEndpoint
from towline.compat.dlslime._pool import RDMAContext, RDMAMemoryPool
from towline.compat.dlslime._topology import available_nic, discover_topology

__all__ = ["RDMAContext", "RDMAEndpoint", "RDMAMemoryPool", "available_nic", "discover_topology"]
