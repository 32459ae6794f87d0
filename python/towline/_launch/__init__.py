"""Starting ranks, and meeting those that a launcher has started."""
