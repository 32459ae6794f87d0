"""The one kind of device. Ranks on one host use shared memory all the same."""

import fcntl
import ipaddress
import socket
import struct

from .. import _context
from .._context import as_gloo
from . import _device

_SIOCGIFADDR = 0x8915


class attr:
    """Picks an interface: `iface` by its name, or else `hostname` by its address."""

    def __init__(self, host: str | None = None) -> None:
        self.hostname = host or ""
        self.iface = ""
        self.ai_family = self.ai_socktype = self.ai_protocol = self.ai_addrlen = 0
        self.ai_addr: object = None


class Device(_device.Device):
    """The interface that `attr` picks. If it picks none, towline's default: all of them."""

    @as_gloo
    def __init__(self, attr: attr) -> None:
        self._interface, self._address = None, "0.0.0.0"
        if attr.iface:
            socket.if_nametoindex(attr.iface)
            self._interface, self._address = attr.iface, _ipv4_of(attr.iface) or "::"
        elif attr.hostname:
            self._address = _own_address(attr.hostname, attr.ai_family)
            self._interface = _interface_of(self._address)


class Context(_context.Context):
    """Rank `rank` of `size` on a device. To connect, use `rendezvous.Context`."""

    def __init__(self, device: _device.Device, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._device = device


def CreateDevice(attr: attr) -> Device:
    """The same as `Device(attr)`."""
    return Device(attr)


def _own_address(host: str, family: int) -> str:
    for found, *_, address in socket.getaddrinfo(host, 0, family, socket.SOCK_STREAM):
        try:
            with socket.socket(found) as probe:
                probe.bind(address)
        except OSError:
            continue
        return str(address[0])
    raise ValueError(f"{host!r} is not this host: give one of its own addresses")


def _interface_of(address: str) -> str | None:
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    return next((name for _, name in socket.if_nameindex() if _ipv4_of(name) == address), None)


def _ipv4_of(interface: str) -> str | None:
    with socket.socket() as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(answer[20:24])
