"""An agent's link to one peer: a single towline connection, used in both directions."""

import contextlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import towline
from towline import Peer, RemoteRegion
from towline.compat.dlslime._endpoint import (
    CHUNKS,
    FORMAT,
    NOTIFICATIONS,
    Assign,
    Endpoint,
    Move,
    RDMAEndpoint,
    Stream,
)
from towline.compat.dlslime._futures import Future, ImmRecvFuture
from towline.compat.dlslime._nvlink import NVLinkEndpoint
from towline.compat.dlslime._pool import Registration, by_name, finish_closing, past_offset
from towline.compat.dlslime._tcp import TcpEndpoint

if TYPE_CHECKING:
    from towline.compat.dlslime._agent import PeerAgent


class AgentEndpoint(Endpoint):
    """Shares its agent's node and memory, and also takes assignments by name."""

    def __init__(self, agent: "PeerAgent", peer_alias: str) -> None:
        self._set_up(agent._pool, agent._host)
        self._agent, self._peer_alias = agent, peer_alias
        self._withdrawals = 0
        # The node counts a failed receive as a report of the peer's loss. imm_recv() hides that
        # failure from the program, so after it the link's own close must report the loss.
        self._may_hide_loss = False

    def shutdown(self) -> None:
        """Ends this link alone."""
        self._may_hide_loss = False
        self._queue.drain()
        try:
            if self._peer:
                finish_closing(self._peer)
        finally:
            self._down.set()

    def _source(self) -> Peer:
        return self._connected()

    def _withdrawn(self, name: str) -> None:
        with self._lock:
            self._withdrawals += 1
            self._found.pop(by_name(name), None)

    def _find(self, target: str) -> RemoteRegion:
        if (region := self._found.get(target)) is None:
            before = self._withdrawals
            region = self._look_up(target)
            with self._lock:
                if self._withdrawals == before:  # Otherwise it may be the withdrawn one.
                    self._found[target] = region
        return region

    def _published(self, name: str) -> RemoteRegion:
        try:
            return self._find(by_name(name))
        except towline.NotFound:
            raise RuntimeError(
                f"memory region {name!r} of peer {self._peer_alias!r} is not published yet: that "
                "agent must register it first"
            ) from None

    def _by_names(self, local: str, remote: str) -> tuple[Registration, RemoteRegion]:
        return self._agent._registered(local), self._published(remote)

    def _access(
        self,
        move: Move,
        assign: Assign,
        stream: Stream,
        notification: bytes | None = None,
    ) -> Future:
        self._agent._catch_up()
        rows: Sequence[Any] = list(assign)
        if rows and isinstance(rows[0], str):
            rows = [rows]
        if not rows or not len(rows[0]) or not isinstance(rows[0][0], str):
            return super()._access(move, rows, stream, notification)
        named = []
        for row in rows:
            if len(row) not in (4, 5) or not (isinstance(row[0], str) and isinstance(row[-4], str)):
                raise TypeError(
                    "an assignment by name is (name, local offset, remote offset, length), or the "
                    f"same with a local and a remote name, not {row!r}"
                )
            named.append(((row[0], row[-4]), (int(row[-3]), int(row[-2]), int(row[-1]))))
        return self._submit(move, named, self._by_names, stream, notification)


class AgentRdmaEndpoint(AgentEndpoint, RDMAEndpoint):
    def imm_recv(self, stream: Stream = None) -> ImmRecvFuture:
        self._may_hide_loss = True
        return super().imm_recv(stream)


class AgentTcpEndpoint(AgentEndpoint, TcpEndpoint):
    """DLSlime starts an agent's region at `ptr + offset` on TCP, but at `ptr` on the others."""

    def endpoint_info(self) -> dict[str, Any]:
        return Endpoint.endpoint_info(self)

    def _look_up(self, target: str) -> RemoteRegion:
        whole = super()._look_up(target)
        try:
            return super()._look_up(past_offset(target))
        except towline.NotFound:
            return whole

    def _by_handles(self, local: int, remote: int) -> tuple[Registration, RemoteRegion]:
        return _past_local_offset(*super()._by_handles(local, remote))

    def _by_names(self, local: str, remote: str) -> tuple[Registration, RemoteRegion]:
        return _past_local_offset(*super()._by_names(local, remote))


def _past_local_offset(
    entry: Registration, region: RemoteRegion
) -> tuple[Registration, RemoteRegion]:
    address, length = entry.address + entry.offset, entry.length - entry.offset
    return entry._replace(address=address, length=length, offset=0), region


class AgentNvlinkEndpoint(AgentEndpoint, NVLinkEndpoint):
    def get_remote_mr_handle(self, name: str) -> int:
        if (handle := super().get_remote_mr_handle(name)) < 0:
            with contextlib.suppress(RuntimeError):
                return self._agent.get_handle(name, self._peer_alias)
        return handle


Link: TypeAlias = AgentRdmaEndpoint | AgentTcpEndpoint | AgentNvlinkEndpoint

TRANSPORTS: dict[str, type[Link]] = {
    "rdma": AgentRdmaEndpoint,
    "tcp": AgentTcpEndpoint,
    "nvlink": AgentNvlinkEndpoint,
}


class PeerConnection:
    """What connect_to() gives."""

    def __init__(self, agent: "PeerAgent", peer_alias: str, transport: str) -> None:
        self.peer_alias, self.transport = peer_alias, transport
        self.selection_reason = "peer_selected"
        self.conn_id = f"{agent.alias}->{peer_alias}"
        self.local_nic = self.remote_nic = agent._nic
        self.endpoint = TRANSPORTS[transport](agent, peer_alias)
        self._qp_num: int | None = None  # Until this side has asked for the link.
        self._settled = threading.Event()
        self._cause: object = "the link has ended"
        self._announced = False

    def __repr__(self) -> str:
        return f"<PeerConnection {self.conn_id} {self.state}>"

    @property
    def state(self) -> str:
        """One of "connecting", "connected" and "failed"."""
        if not self._settled.is_set():
            return "connecting"
        peer = self.endpoint._peer
        return "connected" if peer and peer.alive else "failed"

    @property
    def peer_endpoint_info(self) -> dict[str, Any] | None:
        """Has the peer's current regions under "mr_info". It is None until the link is made."""
        if not self.is_connected():
            return None
        regions = self.endpoint._agent._regions_of(self.peer_alias)
        for entry in regions.values() if self.transport == "tcp" else ():
            entry["length"] -= entry["offset"]
        return {"towline": FORMAT, "mr_info": regions}

    def sync_memory_regions(self, timeout: float = 60.0) -> Self:
        """Waits for the link. A peer can use a region as soon as it is registered."""
        return self.wait(timeout)

    def is_connected(self) -> bool:
        return self.state == "connected"

    def wait(self, timeout: float | None = 60.0) -> Self:
        """Gives the connection once both sides can use it. Otherwise raises TimeoutError."""
        if not self._settled.wait(timeout):
            raise TimeoutError(
                f"Timeout waiting {timeout} s for peer {self.peer_alias!r}: check that it runs, "
                "with the same ctrl_url and scope"
            )
        # A quick peer may have come, done its work and left before the first wait returns.
        if not self.is_connected() and (self._announced or self.endpoint._peer is None):
            raise TimeoutError(f"no link to peer {self.peer_alias!r}: {self._cause}")
        self._announced = True
        return self

    def _is_spent(self) -> bool:
        """Whether connect_to() should replace the link.

        A failed link is kept if its peer has left messages before this side asked for the link.
        """
        if self.state != "failed":
            return False
        peer = self.endpoint._peer
        if peer is None or self._qp_num is not None:
            return True
        return not (peer.probe(space=CHUNKS) or peer.probe(space=NOTIFICATIONS))

    def _settle(self, outcome: Peer | Exception) -> None:
        """Records how connecting has ended. Later calls do nothing."""
        if self._settled.is_set():
            return
        if isinstance(outcome, Peer):
            self.endpoint._peer = outcome
        else:
            self._cause = outcome
        self._settled.set()
