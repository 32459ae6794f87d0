"""Virtual environments for sub-pools. They need `uv` and `packaging`, which Xinference installs."""

from pathlib import Path

from .uv import UVVirtualEnvManager

VirtualEnvManager = UVVirtualEnvManager


def get_virtual_env_manager(env_name: str, env_path: str | Path) -> UVVirtualEnvManager:
    """The manager of the environment at `env_path`. The only `env_name` is "uv"."""
    if env_name != "uv":
        raise ValueError(f'the only manager of virtual environments is "uv", not {env_name!r}')
    return UVVirtualEnvManager(Path(env_path))


__all__ = ["UVVirtualEnvManager", "VirtualEnvManager", "get_virtual_env_manager"]
