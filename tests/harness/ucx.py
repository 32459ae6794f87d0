"""The two copies of UCX that a machine may have, and RDMA ports that make a node load one."""

import ctypes.util
import importlib.metadata

from harness.network import require


def system_library():
    return ctypes.util.find_library("ucp")


def wheel_library():
    files = importlib.metadata.files("libucx-cu12")
    return str(min(file.locate() for file in files if file.name.startswith("libucp.so")))


def stand_in_ports(folder, states=("4: ACTIVE",)):
    """Options for a child whose sysfs shows a card, mlx5_0, with a port in each of the `states`.

    No device is behind it, so UCX loads, and then cannot start.
    """
    folder.chmod(0o755)
    (folder / "net").mkdir(exist_ok=True)
    for number, state in enumerate(states, 1):
        port = folder / f"infiniband/mlx5_0/ports/{number}"
        port.mkdir(parents=True, exist_ok=True)
        (port / "state").write_text(f"{state}\n")
    script = 'mount --bind /sys/class/net "$0/net" && mount --rbind "$0" /sys/class && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, str(folder)]
    require(*prefix, "true")
    env = {"TOWLINE_INTERFACES": "lo,mlx5_0", "TOWLINE_TRANSPORTS": "tcp,rdma"}
    return {"prefix": prefix, "env": env}
