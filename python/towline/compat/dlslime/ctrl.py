"""DLSlime's client for listing services. Each one is a member of a directory in the registry."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import towline
from towline.compat.dlslime import _registry
from towline.compat.dlslime._pool import Host
from towline.compat.dlslime._topology import record_of

__all__ = ["NanoCtrlClient"]


class NanoCtrlClient:
    """As in DLSlime, only check_connection() raises if the registry cannot be reached.

    The other calls for services log the error, and return False, None or an empty list.
    """

    def __init__(self, address: str, scope: str | None = None) -> None:
        self._place = _registry.locate(address)
        self._scope = f"dlslime-services:{scope}" if scope else "dlslime-services"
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
        entity = {"entity_type": entity_type, "entity_id": entity_id, "kind": kind}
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
        """The agents of the scope. Raises RuntimeError if the registry cannot be reached."""
        try:
            with contextlib.ExitStack() as stack:
                members = self._join(stack, self._agents).members()
        except towline.Error as error:
            raise RuntimeError(f"Cannot reach NanoCtrl: {error}") from error
        return [_agent_of(members[name]) for name in sorted(members) if members[name].metadata]

    def register_peer(self, *args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            "on towline an agent lists and connects itself: use start_peer_agent(), and the "
            "agent's connect_to() and shutdown()"
        )

    cleanup_peer = heartbeat_peer = set_desired_topology = register_peer

    def _entities(self) -> list[dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            directory = self._listing[0] if self._listing else self._join(stack, self._scope)
            members = directory.members()
        about = [members[name].metadata for name in sorted(members)]
        return [json.loads(each["entity"]) for each in about if "entity" in each]

    def _join(self, stack: contextlib.ExitStack, scope: str, **how: Any) -> towline.Directory:
        host = Host()
        stack.callback(host.close)
        store = _registry.open_registry(host.node, *self._place, lambda: None)
        stack.callback(store.close)
        directory = host.node.join(store, scope=scope, **how)
        stack.callback(lambda: directory.close().wait())
        return directory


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
