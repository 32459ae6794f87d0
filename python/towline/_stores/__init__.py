"""Stores, and the directory that is kept in one."""

from towline._stores.directory import Directory, Member
from towline._stores.opening import open_store, serve_store
from towline._stores.store import Store

__all__ = ["Directory", "Member", "Store", "open_store", "serve_store"]
