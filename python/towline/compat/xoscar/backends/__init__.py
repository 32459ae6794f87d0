"""Pools, and the context that reaches them."""
