"""Importing this gives torch.distributed the backend "dlslime", which is towline's backend."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import torch.distributed as dist


def _without_tag(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """DLSlime pairs the nth send to a rank with that rank's nth receive, whatever their tags."""
    return lambda tensors, rank, tag=0: transfer(tensors, rank)


def _make(settings: Any, options: Any) -> Any:
    group = dist.Backend._plugins["TOWLINE"].creator_fn(settings, options)
    group.send, group.recv = _without_tag(group.send), _without_tag(group.recv)
    return group


if "TOWLINE" not in dist.Backend._plugins:  # TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
    entry_points(group="torch.backends")["towline"].load()()
dist.Backend.register_backend("dlslime", _make, extended_api=True, devices=["cuda", "cpu"])
