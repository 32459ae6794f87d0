"""Starting Ray so that it stays on this host."""

from pathlib import Path


def settings_for_ray(home):
    """The environment for it. `home` must be short, since Ray's sockets lie below it."""
    # Without this file Ray asks the clouds' metadata services, even with its statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return {
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, on Linux too.
        "OMP_NUM_THREADS": "1",
    }
