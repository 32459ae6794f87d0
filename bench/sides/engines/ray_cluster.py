"""A Ray cluster on this host alone."""

from pathlib import Path

import ray


def start_ray(home: Path) -> None:
    # Without this file Ray asks the clouds' metadata services, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    files = str(home / "r")  # Short, since sockets lie below it.
    ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=files)
