"""Starting ranks, and forming a group from those that a launcher has started."""
