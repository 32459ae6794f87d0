"""Keeps a rank's listing up to date, and wakes the replicas that wait for it to change."""

import asyncio
import collections
import functools
import logging
import secrets
import time

from towline import _core, _log
from towline.weights._concurrency import in_thread
from towline.weights._listing import Listing, Publication, Scope, marker_name
from towline.weights._ops import ignore

STORE_PATIENCE = 2.0  # Seconds for which a publish waits for the store.
_MARKERS = 8  # A replica that has missed more reads the listing again after a moment.


class Announcer:
    def __init__(self, scope: Scope, rank: int, size: int) -> None:
        self.id = secrets.token_hex(12)
        self._scope = scope
        self._listing = Listing(self.id, scope.node.address.hex(), size, scope.lease, 0, [])
        self._member = scope.join(rank, self._listing)
        self._markers: collections.deque[_core.Region] = collections.deque()
        self._next: list[Publication] | None = None
        self._writer: asyncio.Task[None] | None = None
        self._deadline = 0.0
        self._closed_by: str | None = None

    def announce(self, publications: list[Publication]) -> None:
        self._next = publications
        if not self._writer or self._writer.done():
            self._writer = asyncio.ensure_future(self._write())
            self._deadline = time.monotonic() + STORE_PATIENCE

    async def flush(self) -> None:
        """Waits until replicas can see what was announced, unless the store seems to be away."""
        if self._writer and (left := self._deadline - time.monotonic()) > 0:
            await asyncio.wait([self._writer], timeout=left)
        if self._closed_by:
            raise _core.Closed(
                f"no replica can see this version of {self._scope.name!r}: keep the store open for "
                f"as long as the publisher ({self._closed_by})"
            )

    async def _write(self) -> None:
        while (publications := self._next) is not None:
            self._next = None
            serial = self._listing.serial + 1
            self._listing = self._listing._replace(serial=serial, publications=publications)
            try:
                await in_thread(functools.partial(self._member.update, self._listing))
                self._markers.append(self._scope.node.expose(marker_name(self.id, serial), b""))
            except _core.Closed as error:
                self._closed_by = str(error)
                return
            except Exception as error:  # The directory writes it once the store is back.
                _log.emit(
                    logging.WARNING,
                    f"replicas cannot see the newest version of {self._scope.name!r} yet: {error}",
                )
            if len(self._markers) > _MARKERS:
                ignore(self._markers.popleft().close())

    async def close(self) -> None:
        if self._writer:
            self._writer.cancel()
        while self._markers:
            ignore(self._markers.popleft().close())
        await self._member.close()
