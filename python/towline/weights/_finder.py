"""Waiting for a version."""

import asyncio
import logging
import time

from towline import _core, _log
from towline.weights._concurrency import in_thread
from towline.weights._connections import GONE, Connections
from towline.weights._listing import Absence, Listing, Scope, Version, marker_name, newest
from towline.weights._ranks import Unavailable

# Seconds between looks at the store: while a rank can wake us, and while none can.
_LONGEST_WAIT = 1.0
_PAUSE_MIN, _PAUSE_MAX = 0.01, 0.25

_LOOKS_AGAIN = 2  # For an op that does not wait.

_STORE_AWAY = (_core.ConnectError, _core.PeerLost, _core.Timeout)
_QUEUED = "it was waiting for an earlier op"


class Finder:
    """For one op. A rank that has died is listed until its lease ends, so trouble with a rank is
    reported only if the rank is still listed well after that."""

    def __init__(self, scope: Scope, connections: Connections, *, waits: bool) -> None:
        self._waits, self._looks_again = waits, _LOOKS_AGAIN
        self._scope, self._connections = scope, connections
        self._pause = _PAUSE_MIN
        self._trouble_since: dict[str, float] = {}
        self._woken_by: object = None  # A store may show a change later than its rank does.
        self._store_is_away = False
        self.status = _QUEUED
        self.broken_off: Unavailable | None = None  # What ended a transfer that had begun.

    async def find(self, after: int | None) -> Version:
        if self.status == _QUEUED:
            self.status = "the store had not answered yet"
        while isinstance(found := await self._look(after), Absence):
            self.status = found.reason
            if found.conflict and self._has_lasted(found.conflict):
                raise _core.Mismatch(f"the ranks of {self._scope.name!r} disagree: {found.reason}")
            await self._wait_for(found.laggard)
        self.status = f"version {found.number} was on its way"
        return found

    async def recover(self, failure: Unavailable) -> None:
        """Returns when it is worth looking again."""
        self.status = str(failure)
        if not isinstance(failure.error, _core.ConnectError | _core.Timeout):
            self._trouble_since.pop(failure.listing.id, None)
        elif self._has_lasted(failure.listing):
            raise _core.ConnectError(f"cannot get {self._scope.name!r}, since {failure}")
        # A rank that has withdrawn a version is about to have a newer one, or has it already.
        if not self._waits and isinstance(failure.error, _core.NotFound) and self._looks_again:
            self._looks_again -= 1
            return
        await self._wait_for(failure.listing)

    def give_up_unless_waiting(self) -> None:
        """For an op with a timeout of 0, which takes only a version that can be had now."""
        if self._waits:
            return
        if failure := self.broken_off:  # A Timeout would tell a poller that nothing has changed.
            kind = _core.NotFound if isinstance(failure.error, _core.NotFound) else _core.PeerLost
            raise kind(
                f"the pull of {self._scope.name!r} broke off, since {failure}. The tensors may be "
                "of several versions: pull with a longer timeout before you use them"
            )
        raise _core.Timeout(f"no version of {self._scope.name!r} can be had now: {self.status}")

    async def _look(self, after: int | None) -> Version | Absence:
        try:
            listings = await in_thread(self._scope.read)
        except _STORE_AWAY as error:
            if not self._store_is_away:
                _log.emit(logging.WARNING, f"{self._scope.name!r} waits for its store: {error}")
            self._store_is_away = True
            self._trouble_since.clear()
            return Absence(f"the store does not answer: {error}")
        self._store_is_away = False
        listed = {listing.id for listing in listings.values()}
        self._trouble_since = {i: t for i, t in self._trouble_since.items() if i in listed}
        return newest(listings, after)

    def _has_lasted(self, rank: Listing) -> bool:
        now = time.monotonic()
        grace = 1.5 * rank.lease + self._scope.node.peer_timeout
        return now - self._trouble_since.setdefault(rank.id, now) > grace

    async def _wait_for(self, rank: Listing | None) -> None:
        """Until the rank's listing has changed, or for a moment."""
        self.give_up_unless_waiting()
        if rank and (rank.id, rank.serial) != self._woken_by:
            try:
                async with asyncio.timeout(_LONGEST_WAIT):
                    peer = await self._connections.to(rank.address)
                    await peer.region(marker_name(rank.id, rank.serial + 1), wait=True)
                self._woken_by = rank.id, rank.serial
                return
            except (*GONE, TimeoutError):
                pass
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, _PAUSE_MAX)
