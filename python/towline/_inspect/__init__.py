"""`towline inspect`."""
