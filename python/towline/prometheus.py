"""The counters of `node.stats()`, for prometheus_client.

prometheus_client.REGISTRY.register(towline.prometheus.Collector(node))
"""

from collections.abc import Iterator, Mapping

from towline import Node

try:
    from prometheus_client import core, registry
except ImportError as error:
    raise ImportError(
        "towline.prometheus needs prometheus_client: pip install 'towline[prometheus]'"
    ) from error

__all__ = ["Collector"]

_COUNTERS = {
    "messages_sent": "Messages sent.",
    "bytes_sent": "Bytes of messages sent.",
    "messages_received": "Messages received.",
    "bytes_received": "Bytes of messages received.",
    "single_copy_bytes": "Bytes that this side copied across processes.",
    "region_bytes_read": "Bytes read from peers' regions.",
    "region_bytes_written": "Bytes written to peers' regions.",
    "region_bytes_served": "Bytes of this node's regions that it moved for peers.",
    "call_bytes_sent": "Bytes of requests and replies sent.",
    "call_bytes_received": "Bytes of requests and replies received.",
    "collective_bytes": "Bytes of the buffers of finished collectives.",
    "one_sided_bytes": "Bytes of peers' regions that moved without their owner.",
    "gpu_staged_bytes": "Bytes of GPU buffers that went through host memory.",
    "gpu_ipc_bytes": "Bytes of GPU buffers that stayed on this host's GPUs, as with CUDA IPC.",
    "gpu_direct_bytes": "Bytes of GPU buffers that went to or from another host by GPUDirect.",
    "peers_lost": "Peers that died or fell silent.",
    "refused_handshakes": "Callers that were refused.",
}
_GAUGES = {
    "peers": "Live peers.",
    "unaccepted_peers": "Peers that wait for accept().",
    "handshakes": "Callers whose handshake is under way.",
    "regions": "Exposed regions.",
    "unexpected_messages": "Messages that wait for a receive.",
    "unexpected_bytes": "Bytes held for messages that wait for a receive.",
    "posted_receives": "Receives that wait for a message.",
    "queued_sends": "Sends that wait for room at their receiver.",
    "pending_ops": "Ops that have not ended.",
}


class Collector(registry.Collector):
    """Reports a node, or each of a dict of nodes with its key as the label `node`.

    It reads the nodes at each scrape, from any thread, and keeps them alive.
    """

    def __init__(self, nodes: Node | Mapping[str, Node]) -> None:
        named = dict(nodes) if isinstance(nodes, Mapping) else {"": nodes}
        if not all(isinstance(k, str) and isinstance(v, Node) for k, v in named.items()):
            raise TypeError(f"give a towline.Node, or a dict from names to nodes, not {nodes!r}")
        self._nodes = named
        self._labels = ["node"] if isinstance(nodes, Mapping) else []

    def collect(self) -> Iterator[core.Metric]:
        """The metrics as they are now, each named `towline_` and its key in `node.stats()`."""
        stats = {name: node.stats() for name, node in self._nodes.items()}
        for kind, keys in (core.CounterMetricFamily, _COUNTERS), (core.GaugeMetricFamily, _GAUGES):
            for key, meaning in keys.items():
                family = kind(f"towline_{key}", meaning, labels=self._labels)
                for name, values in stats.items():
                    family.add_metric([name] if self._labels else [], values[key])
                yield family
