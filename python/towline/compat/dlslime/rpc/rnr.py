"""The counters in which RDMA devices record that a receiver was not ready."""

from collections.abc import Iterable
from pathlib import Path

_DEVICES = Path("/sys/class/infiniband")


def read_rnr_counter(device: str, port: int = 1, name: str = "out_of_buffer") -> int:
    """Gives -1 if the device has no such counter."""
    try:
        return int((_DEVICES / device / "ports" / str(port) / "hw_counters" / name).read_text())
    except (OSError, ValueError):
        return -1


class SoftRnrMonitor:
    """Tells how far a counter has risen, on the given (device, port) pairs or on all."""

    def __init__(
        self, devices: Iterable[tuple[str, int]] | None = None, counter: str = "out_of_buffer"
    ) -> None:
        if devices is None:
            paths = sorted(_DEVICES.glob("*/ports/*/hw_counters/out_of_buffer"))
            devices = [(path.parts[-5], int(path.parts[-3])) for path in paths]
        self._ports, self._counter = list(devices), counter
        self.snapshot()

    def snapshot(self) -> None:
        """Counts from now on."""
        self._start = self._read()

    def delta(self) -> dict[str, int]:
        return {
            port: now - start if 0 <= (start := self._start[port]) <= now else 0
            for port, now in self._read().items()
        }

    def total_delta(self) -> int:
        return sum(self.delta().values())

    def _read(self) -> dict[str, int]:
        return {f"{d}:{port}": read_rnr_counter(d, port, self._counter) for d, port in self._ports}
