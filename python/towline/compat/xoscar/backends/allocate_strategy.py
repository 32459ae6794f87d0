"""Ways to choose the pool for a new actor. They run in the main pool."""

import abc
import secrets
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..core import ActorRef
from ..errors import NoIdleSlot
from .config import ActorPoolConfig

# For each address, its actors and the strategies that placed them.
Allocated: TypeAlias = dict[str, dict[ActorRef, tuple["AllocateStrategy", None]]]


class AllocateStrategy(abc.ABC):
    """The base of strategies."""

    @abc.abstractmethod
    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        """The address of the pool that gets the actor."""


@dataclass(unsafe_hash=True)
class AddressSpecified(AllocateStrategy):
    """The pool at that address."""

    address: str

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        return self.address


@dataclass(unsafe_hash=True)
class ProcessIndex(AllocateStrategy):
    """The pool at that place in the group. The main pool is 0."""

    process_index: int

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        if not -config.n_pool <= self.process_index < config.n_pool:
            raise IndexError(f"{self} is out of range: the group has {config.n_pool} pools, from 0")
        return config.get_external_addresses()[self.process_index]


class MainPool(AllocateStrategy):
    """The main pool."""

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        return config.get_external_addresses()[0]


class Random(AllocateStrategy):
    """Any pool, the main one included."""

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        return secrets.choice(config.get_external_addresses())


class RandomSubPool(AllocateStrategy):
    """Any sub-pool."""

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        return _one_of(config.get_external_addresses()[1:], "sub-pool")


@dataclass(unsafe_hash=True)
class RandomLabel(AllocateStrategy):
    """Any pool with that label."""

    label: str

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        return _one_of(config.get_external_addresses(self.label), f"pool labelled {self.label!r}")


@dataclass(unsafe_hash=True)
class IdleLabel(AllocateStrategy):
    """The first pool with that label that has no actor placed with the same label and mark."""

    label: str
    mark: Any

    def get_allocated_address(self, config: ActorPoolConfig, allocated: Allocated) -> str:
        for address in config.get_external_addresses(self.label):
            if not any(strategy == self for strategy, _ in allocated.get(address, {}).values()):
                return address
        raise NoIdleSlot(f"No idle slot for {self}: destroy such an actor, or append a sub-pool")


def _one_of(addresses: list[str], what: str) -> str:
    if not addresses:
        raise IndexError(f"the group has no {what}: append one, or use another strategy")
    return secrets.choice(addresses)
