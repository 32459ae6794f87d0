"""Finding this host's address."""

import fcntl
import os
import socket

_SIOCGIFADDR = 0x8915
_PREFERRED = ("ib", "eth", "en", "docker")


def get_address(ifname: str | None = None) -> str:
    """The IPv4 address of `ifname`, else of UCXPY_IFNAME, else of the likeliest interface."""
    ifname = (ifname or "").strip() or os.environ.get("UCXPY_IFNAME", "").strip()
    if ifname:
        return _address_of(ifname)
    names = sorted(name for _, name in socket.if_nameindex())
    for name in [name for prefix in _PREFERRED for name in names if name.startswith(prefix)]:
        try:
            return _address_of(name)
        except OSError:
            continue
    return "127.0.0.1"


def _address_of(ifname: str) -> str:
    request = ifname.encode()[:15].ljust(40, b"\0")  # A struct ifreq.
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        try:
            return socket.inet_ntoa(fcntl.ioctl(any_socket, _SIOCGIFADDR, request)[20:24])
        except OSError as error:
            text = f"{ifname!r} has no IPv4 address: choose an interface that `ip -4 address` lists"
            raise OSError(error.errno, text) from None
