"""What stands in for NIXL's UCX back end: a node, its memory and the agents that it knows."""

import secrets
import threading
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np

import towline
from towline.compat._losses import print_loss
from towline.compat._settings import node_options
from towline.compat.nixl import _notifications
from towline.compat.nixl._descriptors import Rows, nixlRegDList
from towline.compat.nixl._memory import Memory
from towline.compat.nixl._metadata import Metadata
from towline.compat.nixl._prepared import Prepared
from towline.compat.nixl._registrations import SIZE, START, Registrations
from towline.compat.nixl._remote import RegionConnection, RemoteAgent
from towline.compat.nixl._types import (
    NIXL_INIT_AGENT,
    nixl_mem_t,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNotAllowedError,
    nixlNotFoundError,
)
from towline.compat.nixl.logging import get_logger

_log = get_logger("agent")


def log_failure(what: str, job: Future[None] | None) -> None:
    """For work whose call has returned, so that nobody is left to raise to."""

    def look(ended: Future[None]) -> None:
        if ended.exception():
            _log.error("%s: %s", what, ended.exception())

    if job:
        job.add_done_callback(look)


class Backend:
    def __init__(self, name: str, parameters: Mapping[str, str]) -> None:
        self.name, self.parameters = name, dict(parameters)
        devices = self.parameters.get("ucx_devices", "").strip()
        try:
            self._node = towline.Node(**node_options({"NET_DEVICES": devices} if devices else None))
            self._address = self._node.address
        except (towline.Error, ValueError, OSError) as error:
            raise nixlBackendError(str(error)) from None
        self.memory = Memory(self._node)
        self.inbox = _notifications.Inbox(self._node)
        self._signature = _notifications.signature(name)
        self._instance = secrets.token_hex(8)
        self._agents: dict[str, RemoteAgent] = {}
        self._leaving: list[RegionConnection] = []  # Of removed agents, while they have a backlog.
        self._lock = threading.RLock()

    def metadata(self, descs: nixlRegDList | None = None, with_address: bool = True) -> bytes:
        """Of all registrations, or of those in `descs`."""
        with self.memory.lock:
            table, last_number = self.memory.table, self.memory.last_number
            rows = table.rows if descs is None else self.memory.rows_of(descs)
        low, high = 0, np.iinfo(np.int64).max
        if descs is not None:
            low = int(rows[:, START].min(initial=high))
            high = int((rows[:, START] + rows[:, SIZE]).max(initial=0))
        address = self._address if with_address or not len(rows) else b""
        alive = table.between(low, high)
        fields = self.name, self._instance, address, rows, low, high, last_number, alive
        return Metadata(*fields).to_bytes()

    def load(self, data: bytes) -> str:
        metadata = Metadata.from_bytes(data)
        name = metadata.name
        if name == self.name:
            raise nixlInvalidParamError(
                f"that is the metadata of an agent named {name!r}, as this one is: give each agent "
                "a name of its own"
            )
        with self._lock:
            agent = self._known(name)
            if agent and agent.instance != metadata.instance:
                if not agent.latest.lost:
                    raise nixlNotAllowedError(
                        f"the metadata of another agent named {name!r} is loaded: call "
                        "remove_remote_agent() first"
                    )
                agent = None
            if not agent and not metadata.address:
                raise nixlNotFoundError(
                    f"this partial metadata does not say how to reach {name!r}: first load some "
                    "that was made with inc_conn_info=True"
                )
            agent = agent or self._add(name, metadata.instance, metadata.address)
            agent.update(metadata.applied_to(agent.table))
        return name

    def _add(self, name: str, instance: str, address: bytes) -> RemoteAgent:
        try:
            agent = RemoteAgent(self._node, name, instance, address)
        except ValueError as error:
            raise nixlBackendError(f"cannot reach the agent {name!r}: {error}") from None
        self._forget(name)
        self._agents[name] = agent
        return agent

    def _forget(self, name: str) -> None:
        if agent := self._agents.pop(name, None):
            agent.remove()
            self._leaving = [one for one in [*self._leaving, agent.latest] if one.busy]

    def remove(self, name: str) -> None:
        with self._lock:
            if name != self.name:
                self._forget(name)

    def _known(self, name: str) -> RemoteAgent | None:
        agent = self._agents.get(name)
        return agent if agent and not agent.removed else None

    def agent(self, name: str) -> RemoteAgent:
        """An agent reaches itself as it does any other."""
        if agent := self._known(name):
            return agent
        if name != self.name:
            raise nixlNotFoundError(
                f"the agent {name!r} is unknown, or was removed or lost: load its metadata"
            )
        with self._lock:
            return self._known(name) or self._add(name, self._instance, self._address)

    def table(self, name: str) -> Registrations | None:
        if name == self.name:
            return self.memory.table
        agent = self._known(name)
        return agent.table if agent else None

    def prepare(self, name: str, memory: nixl_mem_t, descs: Rows) -> Prepared:
        if name == NIXL_INIT_AGENT:
            return Prepared(self.memory.table, None, memory, descs)
        agent = self.agent(name)
        if name == self.name and agent.table is not self.memory.table:
            agent.update(self.memory.table)
        return Prepared(agent.table, agent, memory, descs)

    def sign(self, text: bytes) -> bytes:
        return self._signature + text

    def notify(self, name: str, text: bytes) -> None:
        connection = self.agent(name).connection()
        signed = self.sign(text)
        job = connection.run(lambda: _notifications.send(connection.peer(), signed))
        log_failure(f"a notification did not reach the agent {name!r}", job)

    def close(self) -> None:
        for connection in [*self._leaving, *(agent.latest for agent in self._agents.values())]:
            connection.drain()
        try:
            self._node.close().wait()
        except towline.Closed:
            pass  # The agent came through a fork.
        except towline.Error as error:
            print_loss(error)
