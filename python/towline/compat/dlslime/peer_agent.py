"""DLSlime's module for agents."""

from towline.compat.dlslime._agent import PeerAgent, start_peer_agent

__all__ = ["PeerAgent", "start_peer_agent"]
