"""The pools of xoscar's own backend."""
