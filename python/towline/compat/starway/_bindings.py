"""A server's handle on one client. Programs import it from a module of this name."""

from typing import Self

import towline

# towline's shared memory goes by the name of UCX's, which programs look for.
_UCX_NAMES = {"shm": "posix"}


def _split(address: str | None) -> tuple[str, int]:
    host, _, port = (address or ":0").rpartition(":")
    return host.strip("[]"), int(port)


class ServerEndpoint:
    __slots__ = ("_name", "_peer")
    _name: str
    _peer: towline.Peer

    def __init__(self) -> None:
        raise TypeError("a ServerEndpoint comes from Server.list_clients() or the accept callback")

    @classmethod
    def _of(cls, peer: towline.Peer, name: str) -> Self:
        self = object.__new__(cls)
        self._peer, self._name = peer, name
        return self

    def __repr__(self) -> str:
        return f"<starway.ServerEndpoint {self._name}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def local_addr(self) -> str:
        return _split(self._peer.local_address)[0]

    @property
    def local_port(self) -> int:
        return _split(self._peer.local_address)[1]

    @property
    def remote_addr(self) -> str:
        return _split(self._peer.remote_address)[0]

    @property
    def remote_port(self) -> int:
        return _split(self._peer.remote_address)[1]

    def view_transports(self) -> list[tuple[str, str]]:
        """(device, transport) pairs."""
        return [(device, _UCX_NAMES.get(name, name)) for name, device in self._peer.transports]
