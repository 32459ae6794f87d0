"""The `towline` backend of torch.distributed.

Every `import torch` calls register(), through an entry point, so the rest loads only when used.
"""

from typing import Any


class _Plugins(dict[str, Any]):
    """torch's table of added backends, with ours left out of its listing.

    For a backend such as "cpu:gloo", torch picks a group's default by what is first in that
    listing, and picks Gloo only if it is empty. Installing towline must not change that.
    """

    def keys(self) -> Any:
        return [name for name in self if name != "TOWLINE"]


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        dist.Backend.register_backend("towline", _make, extended_api=True, devices=["cpu", "cuda"])


def _make(settings: Any, _options: object) -> object:
    from towline._torch.process_group import ProcessGroup

    return ProcessGroup(settings)
