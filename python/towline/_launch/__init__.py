"""Starting ranks, and finding one's place among those that a launcher has started."""

from towline._launch.meeting import group_from_env

__all__ = ["group_from_env"]
