"""DLSlime's client for listing services. Each one is a member of a directory in the registry."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import towline
from towline.compat.dlslime import _registry
from towline.compat.dlslime._agent import _tell
from towline.compat.dlslime._pool import Host
from towline.compat.dlslime._topology import record_of

__all__ = ["NanoCtrlClient"]

RECORD_SECONDS = 60.0  # How long a record lasts after register_peer() or heartbeat_peer().
_ALIAS_MAX = 255  # Bytes, as in the name of any member of a directory.


class NanoCtrlClient:
    """As in DLSlime, check_connection() and the calls for peers raise if the registry is away.

    The other calls for services log the error, and return False, None or an empty list.
    """

    def __init__(self, address: str, scope: str | None = None) -> None:
        self._place = _registry.locate(address)
        self._scope = f"dlslime-services:{scope}" if scope else "dlslime-services"
        self._given_scope = scope
        self._agents = _registry.scope_of_agents(scope)
        self._listing: tuple[towline.Directory, contextlib.ExitStack] | None = None

    @property
    def registered(self) -> bool:
        return self._listing is not None

    def check_connection(self) -> None:
        try:
            self._entities()
        except towline.Error as error:
            raise RuntimeError(f"Cannot reach NanoCtrl: {error}") from error

    def register(
        self,
        entity_id: str,
        kind: str,
        *,
        entity_type: str = "service",
        endpoint: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
        resource: dict[str, Any] | None = None,
    ) -> bool:
        """Lists a service, in place of the one that this client has listed before."""
        entity = {"entity_type": entity_type, "entity_id": entity_id, "id": entity_id, "kind": kind}
        details = {"endpoint": endpoint, "metadata": metadata or {}, "resource": resource}
        about = {"entity": json.dumps(entity | details)}
        self.unregister()
        with _logged(), contextlib.ExitStack() as stack:
            name = f"{entity_type}:{entity_id}"
            directory = self._join(stack, self._scope, name=name, metadata=about)
            self._listing = directory, stack.pop_all()
        return self.registered

    def unregister(self) -> bool:
        listing, self._listing = self._listing, None
        if listing:
            with _logged():
                listing[1].close()
                return True
        return False

    def heartbeat(self) -> str:
        """Gives "ok", "not_found" or "error". The node renews the listing without this call."""
        if self._listing:
            directory = self._listing[0]
            with _logged():
                return "ok" if directory.name in directory.members() else "not_found"
        return "error"

    def start_heartbeat(
        self,
        interval: float = 15.0,
        on_not_found: Callable[[], None] | None = None,
        name: str = "",
    ) -> None:
        """Does nothing: the node renews the listing, and restores it in a new registry."""

    def stop_heartbeat(self, timeout: float = 2.0) -> None:
        """Does nothing: the service stays listed until unregister() or the process's end."""

    def stop(self, timeout: float = 2.0) -> None:
        self.unregister()

    def get_redis_url(self) -> None:
        """The registry has no Redis server."""

    def get_entity_info(
        self, entity_id: str, *, entity_type: str = "service"
    ) -> dict[str, Any] | None:
        entities = self.list_entities(entity_type=entity_type)
        return next((each for each in entities if each["entity_id"] == entity_id), None)

    def list_entities(
        self, *, entity_type: str | None = "service", kind: str | None = None
    ) -> list[dict[str, Any]]:
        with _logged():
            return [
                each
                for each in self._entities()
                if entity_type in (None, each["entity_type"]) and kind in (None, each["kind"])
            ]
        return []

    def query_peers(self) -> list[dict[str, Any]]:
        """The agents of the scope, and the records of register_peer()."""
        with self._opened() as (node, store):
            agents = self._live_agents(node, store)
            found = _registry.records(store, self._given_scope)
        found |= {name: _agent_of(member) for name, member in agents.items()}
        return [found[name] for name in sorted(found)]

    def register_peer(
        self,
        *,
        alias: str | None,
        address: str,
        resource: dict[str, Any] | None = None,
        device: str | None = None,
        ib_port: int | None = None,
        link_type: str | None = None,
    ) -> dict[str, Any]:
        """Lists a record among the agents. As in DLSlime, no link to it comes about."""
        with self._opened() as (_, store):
            name = alias or _registry.new_alias(store, self._given_scope)
            record: dict[str, Any] = {
                "name": name,
                "address": address,
                "resource": resource,
                "memory_keys": [],
            }
            port = {"device": device or "", "ib_port": ib_port or 1, "link_type": link_type or ""}
            store.set(self._key(name), json.dumps(record | port).encode(), ttl=RECORD_SECONDS)
        return {"status": "ok", "name": name, "redis_address": "", "resource": resource}

    def heartbeat_peer(self, agent_name: str) -> dict[str, Any]:
        """Renews a record. An agent renews its listing by itself."""
        with self._opened() as (node, store):
            [record] = store.get_many([self._key(agent_name)])
            if record:
                store.set(self._key(agent_name), record, ttl=RECORD_SECONDS)
            found = record or agent_name in self._live_agents(node, store)
        return {"status": "ok" if found else "not_found"}

    def cleanup_peer(self, agent_name: str) -> dict[str, Any]:
        """Unlists a record or a dead agent. A live one stays listed, and closes its links."""
        with self._opened() as (node, store):
            store.delete(self._key(agent_name))
            try:
                node.join(store, scope=self._agents, name=agent_name).close().wait()
            except towline.AccessDenied:
                self._tell_agent(node, store, agent_name, unlink=True)
        return {"status": "ok", "message": f"{agent_name} is cleaned up"}

    def set_desired_topology(
        self,
        alias: str,
        *,
        target_peers: list[str],
        min_bw: str | None = None,
        symmetric: bool = False,
    ) -> dict[str, Any]:
        """Has that agent start a link to each target. Every link serves both of its ends."""
        targets = list(target_peers)
        if isinstance(target_peers, str) or not all(
            isinstance(each, str) and each for each in targets
        ):
            raise TypeError(f"target_peers must be a list of aliases, not {target_peers!r}")
        for each in targets:  # The agent could tell nobody that it refuses one.
            if "\0" in each or len(each.encode()) > _ALIAS_MAX:
                raise ValueError(
                    f"an alias has at most {_ALIAS_MAX} bytes and no null character, "
                    f"unlike {each!r:.80}"
                )
        with self._opened() as (node, store):
            self._tell_agent(node, store, alias, link_to=targets)
        return {"status": "ok"}

    def _key(self, alias: str) -> str:
        return _registry.record_key(self._given_scope, alias)

    def _live_agents(self, node: towline.Node, store: towline.Store) -> dict[str, towline.Member]:
        with _joined(node, store, self._agents) as directory:
            return {name: each for name, each in directory.members().items() if each.metadata}

    def _tell_agent(
        self, node: towline.Node, store: towline.Store, alias: str, **news: object
    ) -> None:
        with _joined(node, store, self._agents) as directory:
            agent = directory.connect(alias, timeout=_registry.REGISTRY_TIMEOUT).wait()
            _tell(agent, **news).wait()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[towline.Node, towline.Store]]:
        try:
            with contextlib.ExitStack() as stack:
                yield self._open(stack)
        except towline.Error as error:
            raise RuntimeError(f"NanoCtrlClient: {error}") from error

    def _entities(self) -> list[dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            directory = self._listing[0] if self._listing else self._join(stack, self._scope)
            members = directory.members()
        about = [members[name].metadata for name in sorted(members)]
        return [json.loads(each["entity"]) for each in about if "entity" in each]

    def _open(self, stack: contextlib.ExitStack) -> tuple[towline.Node, towline.Store]:
        host = Host()
        stack.callback(host.close)
        store = _registry.open_registry(host.node, *self._place, lambda: None)
        stack.callback(store.close)
        return host.node, store

    def _join(self, stack: contextlib.ExitStack, scope: str, **how: Any) -> towline.Directory:
        return stack.enter_context(_joined(*self._open(stack), scope, **how))


@contextlib.contextmanager
def _joined(
    node: towline.Node, store: towline.Store, scope: str, **how: Any
) -> Iterator[towline.Directory]:
    directory = node.join(store, scope=scope, **how)
    try:
        yield directory
    finally:
        directory.close().wait()


def _agent_of(member: towline.Member) -> dict[str, Any]:
    record = record_of(member.topology, member.metadata["device"], member.metadata["epoch"])
    nic = record["nics"][0]
    return {
        "name": member.name,
        "address": record["host"]["address"],
        "device": member.metadata["device"] or nic["name"],
        "ib_port": nic["ports"][0]["port"],
        "link_type": nic["ports"][0]["link_type"],
        "resource": record,
        "memory_keys": record["memory_keys"],
    }


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except towline.Error as error:
        _registry.logger.error("NanoCtrlClient: %s", error)
