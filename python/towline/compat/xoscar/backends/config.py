"""The description of a group of pools."""

from typing import Any


class ActorPoolConfig:
    """A group's pools by process index, the main pool first, as they were when it was asked."""

    def __init__(self, conf: dict[str, Any]) -> None:
        self._conf = conf
        self._pools: dict[int, dict[str, Any]] = conf["pools"]

    @property
    def n_pool(self) -> int:
        """How many pools there are, with the main one."""
        return len(self._pools)

    def get_process_indexes(self) -> list[int]:
        """The indexes of the pools. They need not be consecutive."""
        return list(self._pools)

    def get_process_index(self, external_address: str) -> int:
        """The index of the pool at that address."""
        return self.get_process_indexes()[self.get_external_addresses().index(external_address)]

    def get_pool_config(self, process_index: int) -> dict[str, Any]:
        """A pool's "label", "env", "external_address" (a list) and other settings."""
        return self._pools[process_index]

    def get_external_address(self, process_index: int) -> str:
        """A pool's address."""
        return str(self._pools[process_index]["external_address"][0])

    def get_external_addresses(self, label: str | None = None) -> list[str]:
        """The addresses of the pools with that label, or of all."""
        chosen = [index for index, pool in self._pools.items() if label in (None, pool["label"])]
        return [self.get_external_address(index) for index in chosen]

    def as_dict(self) -> dict[str, Any]:
        """Has "pools", by index, and "mapping", from each address to that without its scheme."""
        return self._conf
