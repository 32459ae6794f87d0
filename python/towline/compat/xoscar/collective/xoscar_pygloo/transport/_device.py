"""The base of devices."""

import builtins
from pathlib import Path


class Device:
    """A network interface. Get one from `tcp.CreateDevice()`."""

    _address: builtins.str
    _interface: builtins.str | None  # None leaves the choice to towline.

    def str(self) -> builtins.str:
        """Describes it in one line."""
        return (
            f"tcp, pci={self.getPCIBusID()}, iface={self._interface or ''}, "
            f"speed={self.getInterfaceSpeed()}, addr=[{self._address}]"
        )

    __str__ = str

    def getPCIBusID(self) -> builtins.str:
        """As in "0000:3b:00.0". Empty for an interface that is on no PCI bus."""
        parts = Path(f"/sys/class/net/{self._interface}").resolve().parts
        return next((part for part in reversed(parts) if part.count(":") == 2), "")

    def getInterfaceSpeed(self) -> int:
        """In Mbit/s, or -1 if it is not known."""
        try:
            return int(Path(f"/sys/class/net/{self._interface}/speed").read_text())
        except OSError:
            return -1

    def hasGPUDirect(self) -> bool:
        """Always false."""
        return False

    def createContext(self, rank: int, size: int) -> object:
        """A `tcp.Context` on this device."""
        from .tcp import Context

        return Context(self, rank, size)
