"""An agent's link to one peer: a single towline connection, used in both directions."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import towline
from towline import Op, Peer, RemoteRegion
from towline.compat.dlslime._endpoint import CHUNKS, NOTIFICATIONS, Assign, RDMAEndpoint, Stream
from towline.compat.dlslime._futures import ImmRecvFuture, ReadWriteFuture
from towline.compat.dlslime._pool import Registration, by_name, finish_closing

if TYPE_CHECKING:
    from towline.compat.dlslime._agent import PeerAgent


class AgentEndpoint(RDMAEndpoint):
    """Shares its agent's node and memory, and also takes assignments by name."""

    def __init__(self, agent: "PeerAgent", peer_alias: str) -> None:
        self._set_up(agent._pool, agent._host)
        self._agent, self._peer_alias = agent, peer_alias
        self._withdrawals = 0
        # The node takes a failed receive for a report of its peer's loss, and imm_recv gives none.
        self._may_hide_loss = False

    def imm_recv(self, stream: Stream = None) -> ImmRecvFuture:
        self._may_hide_loss = True
        return super().imm_recv(stream)

    def shutdown(self) -> None:
        """Ends this link alone."""
        self._may_hide_loss = False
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
            region = self._connected().region(target).wait()
            with self._lock:
                if self._withdrawals == before:  # Or it may be the region that was withdrawn.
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
        move: Callable[..., Op[None]],
        assign: Assign,
        stream: Stream,
        notification: bytes | None = None,
    ) -> ReadWriteFuture:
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
            named.append(((row[0], row[-4]), (row[-3], row[-2], row[-1])))
        return self._start(move, named, self._by_names, stream, notification)


class PeerConnection:
    """What connect_to() gives."""

    def __init__(self, agent: "PeerAgent", peer_alias: str) -> None:
        self.peer_alias = peer_alias
        self.conn_id = f"{agent.alias}->{peer_alias}"
        self.local_nic = self.remote_nic = agent._nic
        self.endpoint = AgentEndpoint(agent, peer_alias)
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

    def is_connected(self) -> bool:
        return self.state == "connected"

    def wait(self, timeout: float | None = 60.0) -> Self:
        """Gives the connection once both sides can use it. Otherwise raises TimeoutError."""
        if not self._settled.wait(timeout):
            raise TimeoutError(
                f"Timeout waiting {timeout} s for peer {self.peer_alias!r}: check that it runs, "
                "with the same nanoctrl_url and scope"
            )
        # A quick peer may have come, done its work and left before the first wait returns.
        if not self.is_connected() and (self._announced or self.endpoint._peer is None):
            raise TimeoutError(f"no link to peer {self.peer_alias!r}: {self._cause}")
        self._announced = True
        return self

    def _is_spent(self) -> bool:
        """A peer may have come, sent and left before this side asks for the link."""
        if self.state != "failed":
            return False
        peer = self.endpoint._peer
        if peer is None or self._qp_num is not None:
            return True
        return not (peer.probe(space=CHUNKS) or peer.probe(space=NOTIFICATIONS))

    def _settle(self, outcome: Peer | Exception) -> None:
        """Only the first outcome counts."""
        if self._settled.is_set():
            return
        if isinstance(outcome, Peer):
            self.endpoint._peer = outcome
        else:
            self._cause = outcome
        self._settled.set()
